"""Finds the file calls and host waits of chosen steps. Imported only if steps were chosen."""

from megatron.hotpath.job.step import stacks

stacks.leave_out(__file__)
