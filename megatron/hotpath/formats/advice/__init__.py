"""What we tell people to change. Advice that names a flag or a variable is a `Remedy` in `table`.

A remedy is worded for one job's `Setup`, and only if it fits that job. This package is beside the
known sites because the audit, which runs inside the job, words its advice from the table too.
The texts below name no setting, so they fit any job.
"""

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
