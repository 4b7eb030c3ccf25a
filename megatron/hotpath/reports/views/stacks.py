"""Many ranks' stacks on one screen: each different stack once."""

from collections.abc import Mapping, Sequence

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats import frames
from megatron.hotpath.reports import Table
from megatron.hotpath.reports.document import Cell

type Alike = list[tuple[list[int], str, Sequence[str]]]  # ranks, their phase and their stack

_MOST = 6


def alike(stacks: Mapping[int, tuple[str, Sequence[str]]]) -> Alike:
    """From each rank's phase and stack. The rarest come first, since they say the most."""
    groups: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for rank, (phase, stack) in sorted(stacks.items()):
        groups.setdefault((phase, tuple(stack)), []).append(rank)
    return sorted(((ranks, *key) for key, ranks in groups.items()), key=lambda each: len(each[0]))


def shown(stack: Sequence[str], depth: int) -> str:
    """Down to the script's or Megatron's last line, and then only the innermost."""
    own = frames.own_line(stack)
    end = max((index + 1 for index, frame in enumerate(stack) if frame == own), default=0)
    return "\n".join(map(frames.short, [*stack[:end][-depth:], *stack[end:][-1:]]))


def table(groups: Alike, depth: int) -> Table:
    kept = groups if len(groups) <= _MOST else [*groups[: _MOST - 1], groups[-1]]
    rows: list[list[Cell]] = [
        [name_numbers("rank", ranks, limit=3), len(ranks), phase, shown(stack, depth)]
        for ranks, phase, stack in kept
    ]
    left = len(groups) - len(kept)
    note = f"And {left:,} more stacks, which --json lists." if left else ""
    return Table("Where the ranks are", ["Ranks", "Count", "Phase", "Innermost last"], rows, note)


def as_data(groups: Alike) -> list[dict[str, object]]:
    return [{"ranks": ranks, "phase": phase, "stack": stack} for ranks, phase, stack in groups]
