"""What `hotpath plan` concludes. Every size is in bytes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stage:
    stage: int
    rank: int
    fits: bool
    fits_if_balanced: bool  # with every expert's equal share of the tokens
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_phase: str
    parts: dict[str, int]  # they add up to the allocated peak
    phases: dict[str, int]  # the allocated peak of each
    allowance_bytes: int  # for the CUDA context and NCCL
    headroom_bytes: int  # the GPU's memory, less the allowance and the highest reserved peak
    imbalanced_allocated_bytes: int | None = None
    imbalanced_reserved_bytes: int | None = None
    activations: dict[str, int] = field(default_factory=dict)  # the largest, by module
    derived_from: int | None = None  # the stage that was run in this one's place


@dataclass(frozen=True)
class Counts:
    """What one GPU of a layout does in a step, by arithmetic."""

    bubble: float  # idle time over busy time
    recomputed_flops: float  # over the model's own
    bytes_within_nodes: int
    bytes_between_nodes: int
    cost: float  # their weighted sum, which orders the layouts


@dataclass(frozen=True)
class Candidate:
    name: str
    flags: list[str]  # the whole job's
    add: list[str]  # the same, as changes to the flags given
    remove: list[str]
    fits: bool
    tight: bool  # its headroom is less than the plan may be wrong by
    peak_reserved_bytes: int
    headroom_bytes: int
    counts: Counts


@dataclass(frozen=True)
class Search:
    layouts: list[Candidate]  # those that were run: first those that fit with room, cheapest first
    considered: int
    pruned: int


@dataclass(frozen=True)
class Plan:
    gpus: int
    gpu: str
    memory_bytes: int
    imbalance: float
    stages: list[Stage]  # in pipeline order
    warnings: list[str]
    search: Search | None = None

    @property
    def fits(self) -> bool:
        return all(stage.fits for stage in self.stages)

    @property
    def fits_if_balanced(self) -> bool:
        return all(stage.fits_if_balanced for stage in self.stages)

    @property
    def tightest(self) -> Stage:
        return min(self.stages, key=lambda stage: (stage.fits, stage.headroom_bytes))

    @property
    def layouts_that_fit(self) -> list[Candidate]:
        return [each for each in self.search.layouts if each.fits] if self.search else []
