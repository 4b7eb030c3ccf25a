"""PyTorch profiler traces, read without torch.

source -> reader -> table: a file's events as arrays.
timeline, device, host -> summary: one rank's figures, small enough to leave its process.
job: all ranks.
"""
