"""Takes torch's memory snapshot, for `hotpath capture DIR memory`.

torch notes who allocates a block only while its history is on, which slows every allocation. So the
history is on only in the captured steps, and older blocks have no line.
"""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from megatron.hotpath.formats import frames
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.formats.request import Holder, MemoryUse
from megatron.hotpath.job.step import phases

_MOST_EVENTS = 200_000  # torch keeps the latest
_MOST_HOLDERS = 40
_COMPILED = re.compile(
    r"/c[a-z0-9]{51}\.py$"
)  # a file that torch.compile wrote; its caller says more

type Snapshot = dict[str, Any]
type Block = dict[str, Any]  # a block of a segment, or an event: either has `size` and `frames`


def obstacle() -> str:
    """Return why this job has no snapshot to give, or "" if it has."""
    if not torch.cuda.is_initialized():
        return "it uses no GPU; `hotpath report` shows its host memory"
    if torch.cuda.get_allocator_backend() != "native":
        return "it does not use torch's own allocator"
    if not hasattr(torch._C, "_cuda_isHistoryEnabled"):
        return "its torch does not say whether the job records a memory history itself"
    return ""


class MemoryWindow(phases.Listener):
    def __init__(self, steps: range, deliver: Callable[[Snapshot, MemoryUse], None]) -> None:
        self._steps, self._deliver = steps, deliver
        self._began = self._history_is_ours = False
        self.lost = ""  # why there is no snapshot

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and phases.step in self._steps:
            phases.watched[phases.step] = "memory"
            if not self._began:
                self._began = True
                with self._harmlessly():
                    self._turn_history_on()

    def close(self) -> None:
        if self._began and not self.lost:
            with self._harmlessly():
                snapshot = torch.cuda.memory._snapshot()
                self._deliver(snapshot, summarize(snapshot, torch.cuda.current_device()))
        if self._history_is_ours:
            with contextlib.suppress(RuntimeError):
                torch.cuda.memory._record_memory_history(None)

    def _turn_history_on(self) -> None:
        if not torch._C._cuda_isHistoryEnabled():  # as it is with --record-memory-history
            torch.cuda.memory._record_memory_history(
                context="alloc", stacks="python", max_entries=_MOST_EVENTS
            )
            self._history_is_ours = True

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the error, training goes on
            self.lost = f"torch gave no snapshot: {error!r}"


def summarize(snapshot: Snapshot, device: int) -> MemoryUse:
    """Return the lines that hold most, at the peak of the snapshot's history and at its end."""
    segments = [each for each in snapshot["segments"] if each["device"] == device]
    blocks = [b for each in segments for b in each["blocks"] if b["state"] == "active_allocated"]
    # The history has the sizes that were asked for, so use those for the blocks too.
    live = [block | {"size": block["requested_size"]} for block in blocks]
    held = sum(block["size"] for block in live)

    history = snapshot["device_traces"][device]
    events = [each for each in history if each["action"] in ("alloc", "free_requested")]
    changes = (each["size"] if each["action"] == "alloc" else -each["size"] for each in events)
    levels = list(itertools.accumulate(changes, initial=0))
    top = levels.index(max(levels))
    at_top: dict[int, Block] = {}
    for event in events[:top]:
        if event["action"] == "alloc":
            at_top[event["addr"]] = event
        else:
            at_top.pop(event["addr"], None)

    peak = held + levels[top] - levels[-1]
    allocated_in_history = {each["addr"] for each in events if each["action"] == "alloc"}
    named = [b for b in live if b.get("frames") or b["address"] in allocated_in_history]
    # A block that is older than the history has a line if the job itself keeps a history.
    older = [block for block in named if block["address"] not in allocated_in_history]
    at_peak, at_end = _by_line([*at_top.values(), *older]), _by_line(named)
    most = dict.fromkeys(
        line for sizes in (at_peak, at_end) for line, _ in sizes.most_common(_MOST_HOLDERS // 2)
    )
    return MemoryUse(
        peak_bytes=peak,
        held_bytes=held,
        reserved_bytes=sum(each["total_size"] for each in segments),
        older_peak_bytes=max(0, peak - at_peak.total()),
        older_held_bytes=held - at_end.total(),
        holders=[Holder(line, at_peak[line], at_end[line]) for line in most],
    )


def _by_line(blocks: Iterable[Block]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for block in blocks:
        innermost_first = (
            f for f in block.get("frames", ()) if not _COMPILED.search(f["filename"])
        )
        stack = [frames.frame(f["filename"], f["line"], f["name"]) for f in innermost_first][::-1]
        sizes[frames.own_line(stack)] += block["size"]
    return sizes
