"""Advice that several findings give. Each text names every setting that Megatron needs with it."""

ASYNC_SAVE = (
    "--async-save --use-persistent-ckpt-worker (from Core 0.17 that needs "
    "nvidia-resiliency-ext 0.6; up to Core 0.19, adding --async-strategy mcore does without)"
)
EXPANDABLE_SEGMENTS = (
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True "
    "(and NCCL_GRAPH_REGISTER=0 if you use Transformer Engine's CUDA graphs)"
)
