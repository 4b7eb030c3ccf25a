"""Works out which ranks wait for which."""

from collections.abc import Hashable, Sequence

import numpy as np

from megatron.hotpath.analysis.grids import Grid, rows_by_group
from megatron.hotpath.formats.record import Start


class Layout:
    """Arranges the ranks in lanes, stages and groups.

    A lane is one copy of the pipeline. A group is a lane's ranks in one stage, which tensor,
    context or expert parallelism keeps in lockstep. Lanes wait for each other only to reduce their
    gradients.
    """

    def __init__(self, starts: Sequence[Start]) -> None:
        self.stage_count = max(start.stages for start in starts)
        self.stages = [start.stage for start in starts]
        self.lanes = _lanes(starts)
        self.groups = list(zip(self.stages, self.lanes, strict=True))
        found = {self.groups[rows[0]]: rows for rows in rows_by_group(self.groups)}
        self.group_size = max(map(len, found.values()))
        # Another lane's group stands in for a group whose records are missing.
        stand_in = {stage: rows for (stage, _), rows in found.items()}
        table = [
            [
                np.resize(found.get((stage, lane)) or stand_in.get(stage, [0]), self.group_size)
                for lane in range(max(self.lanes) + 1)
            ]
            for stage in range(self.stage_count)
        ]
        self.rows = np.array(table)  # by stage, lane and member

    def by_group(self, grid: Grid) -> Grid:
        """Return each group's maximum.

        The axis of ranks, which is the second last, becomes two axes: stages and lanes.
        """
        greatest = grid[..., self.rows[..., 0], :]
        for member in range(1, self.group_size):
            np.fmax(greatest, grid[..., self.rows[..., member], :], out=greatest)
        return greatest

    def group_max(self, grid: Grid) -> Grid:
        """Return, for each rank, the maximum in its group."""
        return self.by_group(grid)[self.stages, self.lanes]


def _lanes(starts: Sequence[Start]) -> list[int]:
    """Return each rank's lane, by joining the ranks that share any group but data parallelism."""
    leader: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (above := leader.setdefault(key, key)) != key:
            leader[key], key = leader[above], above
        return key

    for start in starts:
        # Format 1 does not name the pipeline's group. By default, stages are blocks of ranks.
        in_order = start.rank % (start.world_size // start.stages)
        pipeline = in_order if start.pipeline_group is None else start.pipeline_group
        for first in (pipeline, start.tensor_group, start.context_group, start.expert_group):
            if first is not None:
                leader[root(first)] = root(start.rank)
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(root(start.rank), len(numbers)) for start in starts]
