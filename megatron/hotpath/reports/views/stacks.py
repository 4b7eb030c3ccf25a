"""Fits many ranks' stacks on one screen, by showing each different stack once."""

from collections.abc import Sequence

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import frames
from megatron.hotpath.liveness.culprits import StackGroup
from megatron.hotpath.reports import Table
from megatron.hotpath.reports.document import Cell

_MOST_ROWS = 6


def shown(stack: Sequence[str], depth: int) -> str:
    """Return the lines to show of a stack, without our wrappers.

    They are `depth` frames that end at the user's or Megatron's last line, and then the innermost
    frame.
    """
    stack = frames.without_our_wrappers(stack)
    own = frames.own_line(stack)
    end = max((index + 1 for index, frame in enumerate(stack) if frame == own), default=0)
    return "\n".join(map(frames.short, [*stack[:end][-depth:], *stack[end:][-1:]]))


def table(groups: Sequence[StackGroup], depth: int) -> Table:
    """Return a table of the smallest groups and the largest one."""
    kept = groups if len(groups) <= _MOST_ROWS else [*groups[: _MOST_ROWS - 1], groups[-1]]
    rows: list[list[Cell]] = [
        [name_numbers("rank", g.ranks, limit=3), len(g.ranks), g.phase, shown(g.stack, depth)]
        for g in kept
    ]
    left = len(groups) - len(kept)
    note = f"--json lists {left:,} more stacks." if left else ""
    columns = ["Ranks", "Count", "Phase", "Stack, innermost last"]
    return Table("Where the ranks are", columns, rows, note)
