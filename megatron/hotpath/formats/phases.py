"""The phases of a training step, with their NVTX names and their keys in records and reports."""

import enum


class Phase(enum.Enum):
    """A part of a step. The members are in the order of the step record's columns.

    A value with dots in it is the name of the phase's NVTX range.
    """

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
    # The rest is the time between two updates, in a loop that is found from Core's calls.
    OUTSIDE = "outside"  # rollouts, and whatever else the loop does outside the step
    OFFLOAD = "megatron.hotpath.offload"  # moving the model or the optimizer off the GPU, or back
    OTHER_MODELS = "other_models"  # the steps of the other models that this process trains

    __hash__ = object.__hash__  # Enum's is written in Python, and phases are hot dictionary keys

    @property
    def key(self) -> str:
        """The phase's name in records, reports and JSON."""
        return self.name.lower()


# The phases that a job enters and leaves. The step record computes the time of the other phases.
MARKED = tuple(phase for phase in Phase if "." in phase.value)
# The keys of the phases that add up to a step. ITERATION and TRAIN_STEP only enclose these.
PHASES = tuple(phase.key for phase in Phase if phase not in (Phase.ITERATION, Phase.TRAIN_STEP))
# The phases that Megatron-LM's and Bridge's loops have.
PHASES_OF_KNOWN_LOOPS = PHASES[: PHASES.index(Phase.OUTSIDE.key)]
# The keys of the phases that are no part of an ordinary step.
OCCASIONAL = (Phase.CHECKPOINT.key, Phase.EVALUATION.key, *PHASES[len(PHASES_OF_KNOWN_LOOPS) :])
# A process's first step compiles and starts the loader; its second turns on the overlaps.
WARM_UP_STEPS = 2
# Less checkpoint time than this is no save: each step asks whether an asynchronous one is done.
LEAST_SAVE_MS = 20
