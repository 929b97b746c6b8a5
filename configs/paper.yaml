# The Ada-Ranker paper's model: full tables of ids alone, an MLP head and binary cross-entropy.
embedding:
  kind: full
model:
  encoder: gru4rec
  features: false
  head: mlp
  loss: bce
