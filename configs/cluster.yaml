# A cluster profile for `quorank submit`. Any of its options may stand here, and flags override them.
partition: gpu
gpus-per-node: 8
time: 4:00:00
sbatch:
  - --exclusive
setup:
  - export NCCL_DEBUG=WARN
