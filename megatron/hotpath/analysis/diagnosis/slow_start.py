"""Finds a part of start-up that is slow, and the ranks that the others waited for in it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.figures.parts import Parts
from megatron.hotpath.analysis.findings import Finding
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import sentences

_LEAST_SHARE = 0.05  # of the attempt's time. A long run need not care about its start


class _Part(NamedTuple):
    doing: str
    # It is slow if a rank works this many seconds longer than its peers, or this many in all.
    beyond_peers: float = 15
    in_all: float = 120


# Pipeline stages compile different code, so they may differ more in `kernels` and `first_step`.
_PARTS = {
    "launch": _Part("before its process was launched", 30),
    "imports": _Part("on imports and the script's own set-up"),
    "rendezvous": _Part("setting up the process groups"),
    "kernels": _Part("building kernels", 30, 180),
    "model": _Part("building the model and the optimizer"),
    "checkpoint": _Part("loading the checkpoint"),
    "dataset_index": _Part("building the datasets and their indices", 15, 30),
    "other": _Part("in the script's and Megatron's other start-up code"),
    "first_step": _Part("more than usual in the first step", 60, 180),
}


def find(run: Run, start_up: Parts, window: range) -> Iterator[Finding]:
    """Yield a finding for the longest part of the latest start-up that is slow."""
    attempt = run.shown[-1]
    if not (start_up.own and attempt.start.start_up_us) or attempt.start.first_step not in window:
        return
    before_training = sum(attempt.start.start_up_us.values()) / 1e6
    elapsed = before_training + attempt.parts[0].last_time - attempt.start.time
    slow = [
        part
        for part, own in start_up.own.items()
        if own.max() >= _LEAST_SHARE * elapsed and _is_slow(_PARTS[part], own)
    ]
    if not slow:
        return
    slow.sort(key=lambda part: -start_up.own[part].max())
    own = start_up.own[slow[0]]
    rows, top = own >= (own.max() + own.min()) / 2, start_up.starts[int(own.argmax())]
    rows |= own.min() >= own.max() / 2 and np.ptp(own) < _PARTS[slow[0]].beyond_peers
    ranks = np.array([start.rank for start in start_up.starts])
    whole = sum(part.seconds for part in start_up.summary().values())
    host = f" ({top.hostname})" if top.hostname else ""
    evidence = (
        f"Start-up took {whole:,.0f} s. Rank {top.rank}{host} spent {own.max():,.0f} s "
        f"{_PARTS[slow[0]].doing}"
    )
    if not rows.all():
        evidence += f", and {name_numbers('rank', ranks[~rows])} waited for it."
    else:
        evidence += ", and the others about as long." if len(rows) > 1 else "."
    for part in slow[1:]:
        evidence += f" Also slow: `{part}`, with {start_up.own[part].max():,.0f} s."
    yield Finding("slow_start", ranks[rows].tolist(), None, evidence, _advice(run, slow[0]))


def _is_slow(part: _Part, own: np.ndarray) -> bool:
    usual = np.quantile(own, 0.25, method="lower")
    stands_out = own.max() - usual >= part.beyond_peers and own.max() >= 2 * usual
    return bool(stands_out or own.max() >= part.in_all)


def _advice(run: Run, part: str) -> str:
    setup = setup_of(run)
    look = "While the job starts, `hotpath capture DIR stacks` shows the line that each rank is at."
    if part == "launch":
        return (
            "Look at what that node does before Python starts, such as pulling a container image."
        )
    if part == "imports":
        return (
            "Keep Python's packages, with their compiled bytecode, on each node's own disk or in "
            "the container. `python -X importtime` times each import."
        )
    if part == "dataset_index":
        return sentences(
            setup,
            "Megatron builds the indices on rank 0, and reuses them while the data, the seed, the "
            "sequence length and the number of samples stay the same. Check that its cache "
            "outlasts the job, and fill it beforehand with a small job.",
            table.BUILDER_THREADS,
            look,
        )
    if part in ("kernels", "first_step"):
        return f"Check that the caches of torch.compile and Triton outlast the job. {look}"
    if part == "model":
        return sentences(setup, table.GPU_INITIALIZATION, look)
    if part == "checkpoint":
        return f"Check how fast that rank reads the checkpoint's storage. {look}"
    if part == "rendezvous":
        return f"Check that the nodes' names resolve quickly, and the network between them. {look}"
    return look
