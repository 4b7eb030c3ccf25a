"""Gathers the timers' figures from all ranks, and formats them for the log and TensorBoard.

The figures are those since the table was last printed. Gathering them takes collectives, so every
rank must take part, whatever timers it has.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron.hotpath.base.text import one_line
from megatron.hotpath.job.monitors.timers.timer import Timer, Totals
from megatron.hotpath.job.step import lazy
from megatron.hotpath.job.step.device import device_scalar, training_device

_NONE = Totals()


@dataclass(frozen=True)
class Row:
    """One timer on the ranks that used it. Times are seconds per step."""

    name: str
    ranks: list[int]
    calls: list[float]
    time: list[float]
    host: list[float]
    device: list[float]

    def scalars(self) -> Iterator[tuple[str, float]]:
        """Yield TensorBoard's tags and values as Megatron does: the slowest rank, in seconds."""
        yield f"{self.name}-time", max(self.time)
        if any(self.device):
            yield f"{self.name}-host-time", max(self.host)
            yield f"{self.name}-device-time", max(self.device)


class TimerTable:
    def __init__(self) -> None:
        self.steps = 0  # since the last `collect`
        self._printed: dict[Timer, Totals] = {}
        self._names: list[str] = []  # equal on all ranks, so names travel only when one is new

    def has_news_on_any_rank(self, timers: Iterable[Timer]) -> bool | lazy.LazyScalar:
        """Return whether `collect` would find anything. Every rank must call this.

        The answer is lazy, so that a job with no timer to print pays no wait for asking.
        """
        here = any(timer.calls > self._printed.get(timer, _NONE).calls for timer in timers)
        if _is_alone():
            return here
        votes = device_scalar(here, torch.float64)
        dist.all_reduce(votes)
        return lazy.LazyScalar(votes, copy=False)

    def collect(self, timers: Iterable[Timer], wanted: bool) -> list[Row]:
        """Gather the figures since the previous call. Every rank must call this.

        Only a rank where the rows are `wanted` builds them. The other ranks get an empty list.
        """
        own: dict[str, list[float]] = {}
        for timer in timers:
            before, now = self._printed.get(timer, _NONE), timer.totals()
            if now.calls > before.calls:
                self._printed[timer] = now
                parts = zip(own.get(timer.name, _NONE), now, before, strict=True)
                own[timer.name] = [so_far + new - old for so_far, new, old in parts]
        steps, self.steps = max(self.steps, 1), 0
        if not (names := names_on_any_rank(dict.fromkeys([*self._names, *own]))):
            return []
        figures = _gather([own.get(name, _NONE) for name in names])
        used = figures[:, :, 0].any(dim=0).tolist()
        columns = [column for column in range(len(names)) if used[column]]
        self._names = [names[column] for column in columns]
        return [_row(names[column], figures[:, column], steps) for column in columns if wanted]


def _is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1


def names_on_any_rank(names: Iterable[str]) -> list[str]:
    """Return every timer name that any rank has. Every rank must call this.

    If all ranks have the same names, it costs only an all-reduce of two numbers.
    """
    own = list(names)
    if _is_alone():
        return own
    digest = int.from_bytes(hashlib.blake2b(ascii(own).encode(), digest_size=7).digest())
    extremes = torch.tensor([digest, -digest], device=training_device())
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    highest, minus_lowest = extremes.tolist()
    if highest == -minus_lowest:
        return own
    lists: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(lists, own)
    return list(dict.fromkeys(name for theirs in lists for name in theirs))


def _gather(figures: list[Any]) -> torch.Tensor:
    """Return every rank's figures on the host, with the rank as a new first dimension."""
    own = torch.tensor(figures, dtype=torch.float32, device="cpu")
    if _is_alone():
        return own[None]
    everyone = torch.zeros((dist.get_world_size(), *own.shape), device=training_device())
    everyone[dist.get_rank()] = own
    dist.all_reduce(everyone)  # the flat all-gather has a different name in each torch
    return everyone.cpu()


def _row(name: str, figures: torch.Tensor, steps: int) -> Row:
    users = figures[:, 0].nonzero()[:, 0]
    calls, *times = figures[users].T
    return Row(str(name), users.tolist(), calls.tolist(), *((t / steps).tolist() for t in times))


def lines(rows: list[Row], first: int, last: int, option: str, world_size: int) -> Iterator[str]:
    """Yield the table's lines. `option` is the value of --timing-log-option.

    Each line begins as Megatron's timer lines do, for scripts that parse the log.
    """
    steps = f"step {last}" if first == last else f"steps {first}-{last}"
    across = {"max": "max across ranks", "minmax": "(min, max) across ranks", "all": "by rank"}
    yield f"timers, {steps}, ms per step, {across[option]}:"
    for row in rows:
        name = one_line(row.name)
        label = f"  {name + ' ':.<40}:"
        if option == "all":
            for index, rank in enumerate(row.ranks):
                yield f"{label} {_figures(row, slice(index, index + 1), option)} | rank {rank}"
            continue
        line = f"{label} {_figures(row, slice(None), option)}"
        if world_size > 1:
            line += f" | longest on rank {row.ranks[row.time.index(max(row.time))]}"
        if len(row.ranks) < world_size:
            line += f" | used on {len(row.ranks)} of {world_size} ranks"
        yield line


def _figures(row: Row, part: slice, option: str) -> str:
    def ms(seconds: list[float]) -> str:
        low, high = min(seconds[part]) * 1000, max(seconds[part]) * 1000
        return f"({low:.2f}, {high:.2f})" if option == "minmax" else f"{high:.2f}"

    both = f" | host {ms(row.host)} | device {ms(row.device)}" if any(row.device) else ""
    return f"{ms(row.time)}{both} | calls {max(row.calls[part]):.0f}"
