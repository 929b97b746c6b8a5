"""The parts that settings and reports name, each with its import path. Imports no torch."""

ENCODERS = {
    "residual": "quorank.modules.encoders.residual:Residual",
    "hybrid": "quorank.modules.encoders.residual:Hybrid",
    "gru4rec": "quorank.modules.encoders.gru4rec:GRU4Rec",
    "sasrec": "quorank.modules.encoders.sasrec:SASRec",
    "hstu": "quorank.modules.encoders.hstu:HSTU",
    "narm": "quorank.modules.encoders.narm:NARM",
    "nextitnet": "quorank.modules.encoders.nextitnet:NextItNet",
    "srgnn": "quorank.modules.encoders.srgnn:SRGNN",
    "shan": "quorank.modules.encoders.shan:SHAN",
    "mf": "quorank.modules.encoders.mf:MF",
}
ENCODERS_WITH_USER_ID = ("mf", "shan")
ENCODERS_NOT_CAUSAL = ("srgnn",)

INTERACTIONS = {
    "attention": "quorank.modules.interactions.attention:Attention",
    "mlp_dot": "quorank.modules.interactions.mlp:MlpDot",
    "mlp": "quorank.modules.interactions.mlp:Mlp",
    "dot": "quorank.modules.interactions.dot:Dot",
    "dsn": "quorank.modules.interactions.dsn:DeepSparseNetwork",
    "linear": "quorank.modules.interactions.linear:Linear",
}
SPARSE_INTERACTIONS = ("dsn", "linear")
"""Those that read each feature apart, and take the settings `table.*`."""

LISTWISE_LOSSES = {
    "softmax": "quorank.modules.objectives:softmax",
    "bce": "quorank.modules.objectives:mean_bce",
}
"""The choices of `model.loss`."""
LOSSES = LISTWISE_LOSSES | {
    "binary": "quorank.modules.objectives:log_loss",
    "numeric": "quorank.modules.objectives:squared_error",
}

REQUEST_METRICS = {
    "gauc": "quorank.modules.metrics:gauc",
    "ndcg": "quorank.modules.metrics:ndcg",
    "mrr": "quorank.modules.metrics:mrr",
    "hit@1": "quorank.modules.metrics:hit_at_1",
    "hit@5": "quorank.modules.metrics:hit_at_5",
    "hit@10": "quorank.modules.metrics:hit_at_10",
    "ndcg@5": "quorank.modules.metrics:ndcg_at_5",
    "ndcg@10": "quorank.modules.metrics:ndcg_at_10",
}
"""Means over requests. Training stops by the first."""
ROW_METRICS = {
    "binary": {
        "auc": "quorank.modules.metrics:area_under_curve",
        "log_loss": "quorank.modules.metrics:log_loss",
        "mse": "quorank.modules.metrics:mse",
        "mae": "quorank.modules.metrics:mae",
        "calibration": "quorank.modules.metrics:calibration",
    },
    "numeric": {
        "r2": "quorank.modules.metrics:r2",
        "mse": "quorank.modules.metrics:mse",
        "mae": "quorank.modules.metrics:mae",
        "calibration": "quorank.modules.metrics:calibration",
    },
}
"""Over all candidates, by the kind of label. Where requests have no metrics, training stops by the first of these."""
