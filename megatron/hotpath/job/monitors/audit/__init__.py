"""Finds the file calls and host waits of chosen steps."""

from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.HIDDEN)
