"""The order in which a pipeline stage runs its passes, in Megatron's two 1F1B schedules."""

from typing import NamedTuple


class ScheduledPass(NamedTuple):
    backward: bool
    place: int


class Schedule(NamedTuple):
    """A pipeline's shape. A pass is identified by its place: chunk * microbatches + microbatch."""

    stages: int
    microbatches: int
    chunks: int = 1
    chunk_group: int | None = None

    @property
    def passes(self) -> int:
        """How many forward passes each stage runs in a step. It runs as many backward ones."""
        return self.microbatches * self.chunks

    def places(self, *, backward: bool) -> list[int]:
        """Return one direction's places in running order. Backward takes the last chunk first."""
        count, group = self.microbatches, self.chunk_group or self.stages
        chunks = range(self.chunks)[:: -1 if backward else 1]
        return [
            chunk * count + microbatch
            for first in range(0, count, group)
            for chunk in chunks
            for microbatch in range(first, min(first + group, count))
        ]

    def order(self, stage: int) -> list[ScheduledPass]:
        """Return all of a stage's passes in running order."""
        ahead = self.stages - 1 - stage
        if self.chunks > 1:
            ahead = 2 * ahead + (self.chunks - 1) * (self.chunk_group or self.stages)
        # A backward pass follows the forward one that is `ahead` further on.
        turns = [
            ((index + ahead * backward, backward), place)
            for backward in (False, True)
            for index, place in enumerate(self.places(backward=backward))
        ]
        return [ScheduledPass(backward, place) for (_, backward), place in sorted(turns)]
