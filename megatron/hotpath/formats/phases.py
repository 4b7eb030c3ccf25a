"""The parts of a training step. Every other list of them is derived from this one."""

import enum


class Phase(enum.Enum):
    """In the order of the step record's columns. A dotted value names an NVTX range."""

    ITERATION = "megatron.training.training.train.iteration"
    TRAIN_STEP = "megatron.training.training.train_step"
    DATA = "megatron.training.training.batch_fetch"  # inside FORWARD
    FORWARD = "megatron.core.pipeline_parallel.schedules.forward_step"
    BACKWARD = "megatron.core.pipeline_parallel.schedules.backward_step"
    PIPELINE = "pipeline"
    GRAD_SYNC = "megatron.training.training.train_step.grad_sync"
    GATE = "megatron.training.training.train_step.gate"
    OPTIMIZER = "megatron.training.training.train_step.optimizer_step"
    LOGGING = "megatron.training.training.training_log"
    CHECKPOINT = "megatron.training.training.save_checkpoint"
    EVALUATION = "megatron.training.training.evaluate"  # holds FORWARD and DATA of its own
    GC = "gc"
    OTHER = "other"

    __hash__ = object.__hash__  # Enum's is written in Python, and phases are hot dictionary keys

    @property
    def key(self) -> str:
        """Its name in records, reports and JSON."""
        return self.name.lower()


# Those that a job enters and leaves. The step record works out the others' time.
MARKED = tuple(phase for phase in Phase if "." in phase.value)
# Those that add up to a step. The other two only enclose them.
PHASES = tuple(phase.key for phase in Phase if phase not in (Phase.ITERATION, Phase.TRAIN_STEP))
# Done now and then, on purpose, and so no part of an ordinary step.
OCCASIONAL = (Phase.CHECKPOINT.key, Phase.EVALUATION.key)
