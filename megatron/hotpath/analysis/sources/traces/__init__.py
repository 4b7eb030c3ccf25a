"""Profiler traces, read without torch.

source -> reader -> table, or `nsight`: a file's events as arrays.
timeline, device, host, communication, step_work -> summary: one rank's figures, small enough to
leave its process.
job: all ranks. places, arrivals -> as_run: the same run that a step record gives.
"""
