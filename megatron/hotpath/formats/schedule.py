"""The order in which a pipeline stage runs its passes, in Megatron's two 1F1B schedules."""

from typing import NamedTuple


class Schedule(NamedTuple):
    """A pass is known by its place: chunk * microbatches + microbatch."""

    stages: int
    microbatches: int
    chunks: int = 1
    chunk_group: int | None = None

    @property
    def passes(self) -> int:
        """In each direction, on each stage."""
        return self.microbatches * self.chunks

    def places(self, *, backward: bool) -> list[int]:
        """In the order in which they run. Backward takes the chunks from last to first."""
        count, group = self.microbatches, self.chunk_group or self.stages
        chunks = range(self.chunks)[:: -1 if backward else 1]
        return [
            chunk * count + microbatch
            for first in range(0, count, group)
            for chunk in chunks
            for microbatch in range(first, min(first + group, count))
        ]

    def order(self, stage: int) -> list[tuple[bool, int]]:
        """Whether each of the stage's passes is a backward one, and its place."""
        ahead = self.stages - 1 - stage
        if self.chunks > 1:
            ahead = 2 * ahead + (self.chunks - 1) * (self.chunk_group or self.stages)
        # A backward pass follows the forward one that is `ahead` further on.
        turns = [
            ((index + ahead * backward, backward), place)
            for backward in (False, True)
            for index, place in enumerate(self.places(backward=backward))
        ]
        return [(backward, place) for (_, backward), place in sorted(turns)]
