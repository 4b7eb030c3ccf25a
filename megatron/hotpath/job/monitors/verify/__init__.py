"""The side of `hotpath verify` that runs inside the job. Other jobs never import it."""

from megatron.hotpath.job.step import stacks

stacks.declare(__file__, stacks.Role.HIDDEN)
