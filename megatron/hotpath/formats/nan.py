"""What the ranks found out about a NaN or an Inf. An `Origin` is a part of the heartbeat.

The field names are the stored format, and a new field needs a default.
"""

import msgspec

# The places that are not modules. A module's name never has a space.
LOSS_FUNCTION, MODEL_INPUT = "the loss function", "the model's input"
# Megatron's exit codes after a failed check: with a checkpoint to resume from, and without one.
EXIT_CODES = CAME_BACK_CODE, STOP_CODE = 16, 17


class Birth(msgspec.Struct, omit_defaults=True):
    """The first value of a rerun that was not finite on one rank, and that spread."""

    module: str  # with layers numbered from 0 over the whole model
    # "output", "inside" (the module's own code), "gradient", "weight" or "weight_gradient".
    what: str
    value: str  # "NaN" or "Inf"
    backward: bool = False
    microbatch: int = 1  # from 1
    parameter: str = ""  # for "weight" and "weight_gradient"
    after: str = ""  # for "inside": the last module that had returned
    local_name: str = ""  # the module's name on its own rank, if that differs
    # A NaN that has spread to another rank always has a higher `order` there.
    order: tuple[int, ...] = ()


class Parameters(msgspec.Struct, omit_defaults=True):
    """A rank's parameters whose weights, or whose gradients, were not finite."""

    count: int = 0
    total: int = 0
    names: list[str] = []  # a few: the first weights, or the last gradients, in forward order
    order: tuple[int, int] = (0, 0)  # the virtual stage and the index of `names[0]`


class Sighting(msgspec.Struct, omit_defaults=True):
    """What one rank saw. The ranks exchange these, and store only the `Origin`."""

    rank: int
    stage: int = 0
    replica: int = 0  # its data-parallel rank
    shares_experts: bool = False
    check: str = ""  # the message of the check that failed on this rank
    check_number: int | None = None  # how many checks with that message the step had made by then
    repeated: bool = False  # a check failed on this rank in the rerun
    weights: Parameters = msgspec.field(default_factory=Parameters)
    gradients: Parameters = msgspec.field(default_factory=Parameters)  # of the first run
    largest_gradient: tuple[float, str] | None = None  # its size and its parameter, if finite
    samples: list[list[int]] = []  # by microbatch, on a rank that reads data
    birth: Birth | None = None
    untraced: str = ""  # why the hooks did not see all of the rerun


class LoggedStep(msgspec.Struct):
    """The numbers that the loop logged for one step. None is unknown, or not finite."""

    step: int
    loss: float | None
    grad_norm: float | None
    loss_scale: float | None


class Origin(msgspec.Struct, omit_defaults=True):
    """The ranks' joint answer. Every rank stores it, since the launcher may kill all but one."""

    step: int  # 0 if it is not known
    # What shows the place: "rerun", "weights", "gradients", "norm" (which overflowed), "loss" or
    # "check". It is "log" if nothing was checked, and the job trained on to its end.
    shown_by: str
    ranks: list[int] = []  # where it was born; or the suspects, if the evidence does not decide
    check: str = ""
    came_back: bool | None = None  # None if there was no rerun
    exact: bool = True  # the rerun had the first run's random numbers
    resumed: bool = False  # the rerun was from a checkpoint, in a later attempt
    birth: Birth | None = None
    parameters: Parameters = msgspec.field(default_factory=Parameters)
    microbatch: int | None = None
    samples: list[int] = []
    untraced: str = ""
    history: list[LoggedStep] = []
