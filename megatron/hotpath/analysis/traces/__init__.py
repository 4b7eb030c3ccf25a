"""PyTorch profiler traces, read without torch.

source -> reader -> table: a file's events as arrays.
timeline, device, host -> summary: one rank's figures, small enough to leave its process.
job -> arrivals, diagnose -> present: all ranks, their findings, and the document to show.
"""

from megatron.hotpath.analysis.traces.job import load_steps

__all__ = ["load_steps"]
