"""`hotpath plan`: runs a job's ranks on the simulated GPU, and says whether its memory fits.

`rank/` runs in each of those child processes. Nothing else here imports torch.
"""
