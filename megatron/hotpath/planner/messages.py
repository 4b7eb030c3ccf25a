"""What the planner and a dry run tell each other, through files in a temporary folder."""

from pathlib import Path

import msgspec

REQUEST, SHAPE, OUTCOME = "request.json", "shape.json", "outcome.json"


class Request(msgspec.Struct, frozen=True):
    script: str | None  # None for ours
    flags: list[str]
    imbalance: float  # a rank's experts get this many times their share, in one more step
    by_module: bool  # find which modules hold the activations, which takes time


class Model(msgspec.Struct, frozen=True):
    """A model's sizes, as far as the search's arithmetic needs them."""

    layers: int
    hidden: int
    heads: int
    query_groups: int
    query_width: int  # of all heads together
    key_value_width: int  # of keys and values together
    attention_parameters: int  # in one layer
    ffn: int
    gated: bool
    vocabulary: int
    tied: bool  # the output layer shares the embedding's weights
    sequence: int
    experts: int = 0
    expert_layers: int = 0
    experts_per_token: int = 0
    expert_ffn: int = 0
    shared_expert_ffn: int = 0
    mtp_layers: int = 0


class Layout(msgspec.Struct, frozen=True):
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    micro_batch: int = 1
    recompute: str = "none"  # or "selective" or "full"
    chunks: int = 1  # virtual stages on each rank
    ends: tuple[int, int] | None = None  # layers on the first and last stage, if not an equal share


class Shape(msgspec.Struct, frozen=True):
    """A job as Megatron understood its flags."""

    model: Model
    layout: Layout
    global_batch: int | None  # None if it follows a schedule
    microbatches: int
    ranks: list[int]  # the first of each pipeline stage
    alike: list[int]  # for each stage, the first that has the same layers
    in_flight: list[int]  # the most forward passes whose activations each stage holds
    has_engine: bool  # it uses Transformer Engine's layers
    shards_optimizer: bool  # it has the distributed optimizer, or could have
    recomputable: list[str]  # the modules whose recomputation would save memory
    fsdp: bool = False
    packed: bool = False
    resumes: bool = False  # it loads its optimizer's state


class Parts(msgspec.Struct, frozen=True):
    parameters: int
    gradients: int
    optimizer: int
    activations: int
    other: int


class Peak(msgspec.Struct, frozen=True):
    phase: str
    allocated: int
    parts: Parts


class Outcome(msgspec.Struct):
    """What one dry run measured, in bytes."""

    finished: bool = False
    out_of_memory: bool = False
    refusal: str = ""  # the flags are at fault
    error: str = ""  # anything else is
    peaks: dict[str, Peak] = {}  # by phase
    reserved: int = 0
    imbalanced_allocated: int | None = None
    imbalanced_reserved: int | None = None
    kept_by_a_pass: int = 0  # the least that a forward pass left for its backward pass
    by_module: dict[str, int] = {}
    retries_in_a_step: int = 0
    communicators: int = 0
    overlap_buffers: int = 0  # Transformer Engine allocates these behind torch's back
    warnings: list[str] = []


def write(path: Path, message: msgspec.Struct) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(message))
    draft.replace(path)


def read[T](path: Path, kind: type[T]) -> T | None:
    return msgspec.json.decode(path.read_bytes(), type=kind) if path.exists() else None
