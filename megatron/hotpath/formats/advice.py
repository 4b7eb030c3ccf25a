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
FIND_GPU_LEAK = (
    "Find what keeps tensors from step to step, such as a list of losses or outputs that were not "
    "detached. While the job runs, `hotpath capture DIR memory` names the lines that made them."
)
FIND_HOST_LEAK = (
    "Find what the rank keeps from step to step, such as batches or logged values in a list, or a "
    "cache with no bound. More memory only delays the end."
)
FIND_WORKER_LEAK = (
    "Look in the dataset for a cache with no bound, or for a large list or dict of Python objects, "
    "which a forked worker copies page by page as it reads them. Keep those in numpy arrays. Fewer "
    "workers only delay the end."
)
MORE_HOST_MEMORY = "Ask the scheduler for more memory (--mem under Slurm)"
