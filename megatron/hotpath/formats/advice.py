"""Advice that several findings give. Each text names every setting that Megatron needs with it."""

ASYNC_SAVE = (
    "--async-save --use-persistent-ckpt-worker (from Core 0.17 that needs "
    "nvidia-resiliency-ext 0.6; up to Core 0.19, adding --async-strategy mcore does without)"
)
EXPANDABLE_SEGMENTS = (
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True "
    "(and NCCL_GRAPH_REGISTER=0 if you use Transformer Engine's CUDA graphs)"
)
PADDED_EXPERTS = (
    "--moe-token-dispatcher-type alltoall --moe-expert-capacity-factor 1.0 "
    "--moe-pad-expert-input-to-capacity"
)
RANK_CAPACITY = (
    "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep --moe-grouped-gemm "
    "--use-transformer-engine-op-fuser --moe-expert-rank-capacity-factor 1.5"
)
