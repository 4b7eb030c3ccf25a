"""Advice that several findings give. Each names everything that Megatron needs to accept it."""

ASYNC_SAVE = (
    "--async-save --use-persistent-ckpt-worker --async-strategy mcore "
    "(Core 0.16 lacks the last flag, and nvidia-resiliency-ext 0.6 makes it needless)"
)
EXPANDABLE_SEGMENTS = (
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True "
    "(and NCCL_GRAPH_REGISTER=0 if you use Transformer Engine's CUDA graphs)"
)
