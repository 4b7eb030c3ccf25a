"""Ranks that arrive late again and again, and why.

All ranks show the same step time, because the early ones wait. What differs is a rank's own time.
Lateness that moves between ranks is no rank's fault, and is left to `balance`.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from megatron.hotpath.analysis.diagnosis import host_trouble
from megatron.hotpath.analysis.diagnosis.floors import RECURRING, Floors
from megatron.hotpath.analysis.diagnosis.suspects import Suspect, phase_name, ranks_of, when, who
from megatron.hotpath.analysis.findings import Cause
from megatron.hotpath.analysis.model.replay import Model
from megatron.hotpath.analysis.model.work import PARTS, Cure, Work
from megatron.hotpath.analysis.steps import (
    Grid,
    Mask,
    mean,
    members_of,
    peer_baseline,
    quantile,
    rolling_sum,
)

_COMPUTE = ("forward", "backward", "optimizer")
_STRETCH = 11  # steps in a row
_NEARBY = 5  # steps over which counters are added up, since the kernel's clock ticks slowly


def its_own(behind: Grid, excuse: Grid | float, peers: Sequence[Hashable], floors: Floors) -> Grid:
    """The part of each rank's lateness that its peers do not have in their turn.

    Time covered by `excuse` does not count as proof, though it is part of the cost.
    """
    ranks, steps = behind.shape
    chance = 2 + math.sqrt(2 * math.log(ranks))  # in standard errors, for the worst of all ranks
    medians = quantile(behind, 0.5, axis=1)[:, None]
    usual = peer_baseline(medians, peers)
    scatter = peer_baseline(mean(abs(behind - medians), axis=1)[:, None], peers, 0.5)
    proof, behind = behind - excuse - usual, behind - usual
    least = np.maximum(floors.steady, chance * 2 * scatter / math.sqrt(steps))
    steady = (quantile(proof, 0.5, axis=1)[:, None] >= least) & (steps >= floors.recurring)
    steady &= quantile(behind, 0.25, axis=1)[:, None] > 0
    high = proof >= np.maximum(floors.burst / 2, 2 * scatter)
    amid_many = rolling_sum(high.astype(np.float32), _STRETCH) >= _STRETCH - 2
    stretches = high & (rolling_sum(amid_many.astype(np.float32), _STRETCH) > 0)
    # If most ranks have such a stretch in their turn, the work moves. Otherwise it is theirs.
    steady = steady | stretches & (stretches.any(axis=1).sum() <= max(2, ranks / 2))

    bursts = (proof >= floors.burst) & ~steady
    counts, totals = bursts.sum(axis=1), np.where(bursts, proof, 0).sum(axis=1)
    for rows in map(np.array, members_of(peers)):
        for row in rows[counts[rows] >= RECURRING]:
            size = totals[row] / counts[row]
            others = totals[rows[rows != row]] / size  # in bursts like this rank's
            expected = np.minimum(others, np.median(others) + 1).mean() if len(others) else 0
            bursts[row] &= counts[row] > expected + chance * math.sqrt(expected) + 1
    bursts &= (counts >= RECURRING)[:, None]
    kept = np.where(steady | bursts, behind, 0).clip(0)
    costly = mean(kept, axis=1) >= floors.cost
    if steps < RECURRING:  # then most ranks are behind some other by chance
        beyond = (medians - peer_baseline(medians, peers, 0.5))[:, 0]
        costly &= beyond >= 0.75 * beyond.max()
    return np.where(costly[:, None], kept, 0)


class Lateness:
    def __init__(self, model: Model, work: Work, floors: Floors) -> None:
        self.model, self.run, self.work, self.floors = model, model.run, work, floors
        self.stages, self.everyone = model.layout.stages, [0] * len(model.run.ranks)
        self.queued = self._beyond_peers(self.run.counts["cpu_wait_us"] / 1000)
        counts, roles, sizes = self.run.counts, self.run.roles, Counter(self.run.roles)
        self.alone = np.array([sizes[role] == 1 for role in roles])[:, None]
        self.extra = {
            name: counts[name] - np.where(self.alone, 0, peer_baseline(counts[name], roles))
            for name in (*host_trouble.ORDINARY, "major_faults")
        }

    def suspects(self) -> Iterator[Suspect]:
        ms, run, floors = self.work.ms, self.run, self.floors
        computing = np.asarray(sum(ms[part] for part in _COMPUTE))
        behind = computing - peer_baseline(computing, self.stages)
        behind += ms["loop"] - peer_baseline(ms["loop"], self.everyone)
        late = its_own(behind, 0.0, self.stages, floors)
        # A delay with a plain cause is not that rank's turn at work that moves.
        retried = run.counts["allocator_retries"] > 0
        plain = (behind >= floors.burst) & (retried | host_trouble.in_bulk(run, self.extra))
        if plain.any():
            late, behind = np.where(plain, behind, late), np.where(plain, 0, behind)
            late = np.fmax(late, its_own(behind, 0.0, self.stages, floors))
        if not late.any():
            return
        beyond_queueing = its_own(behind, self.queued, self.stages, floors)
        signs: dict[Cause, Mask] = {
            "allocator": retried,
            "file_io": self._makes_file_calls(late),
            "cpu_contention": self._queues(late),
        }
        for cause, marked in signs.items():
            # On a GPU, the other members of its group may look late with it.
            spread = self.model.layout.group_max(marked * 1.0) > 0 if run.on_device else marked
            lost = np.where(spread, late, 0)
            if (rows := self._costly(np.where(marked, late, 0))).any():
                late = late - lost
                yield self._suspect(cause, rows, lost)
        late = np.where(beyond_queueing > 0, late, 0)
        if (rows := self._costly(late)).any():
            yield self._suspect("straggler", rows, np.where(rows[:, None], late, 0))

    def _beyond_peers(self, grid: Grid) -> Grid:
        return np.nan_to_num(grid - peer_baseline(grid, self.stages)).clip(0)

    def _costly(self, lost: Grid) -> Mask:
        return (lost.mean(axis=1) >= self.floors.cost) & (
            (lost > 0).sum(axis=1) >= self.floors.recurring
        )

    def _explains(self, ms: Grid, share: float, late: Grid) -> Mask:
        nearby = rolling_sum(np.where(late > 0, ms, 0), _NEARBY)
        return (nearby >= share * rolling_sum(late, _NEARBY)) & (late > 0)

    def _queues(self, late: Grid) -> Mask:
        """Ranks that share a few cores all queue, and some a little more than others."""
        all_of_it = self.run.counts["cpu_wait_us"] / 1000
        marked = self._explains(self.queued, 0.5, late) & (2 * self.queued >= all_of_it)
        return marked & self._explains(self.queued, 1.5, np.where(late > 0, self.floors.steady, 0))

    def _makes_file_calls(self, late: Grid) -> Mask:
        run, extra, alone = self.run, self.extra, self.alone
        # On a network file system one small call can take any time: it counts if it comes with
        # nearly every delay. A line in the log does that too, but seldom begins a new page.
        faithful = [
            quantile(np.where(late > 0, extra[name], np.nan), 0.2, axis=1) >= 1
            for name in ("read_calls", "major_faults", "dirtied_bytes")
        ]
        in_the_kernel = self._beyond_peers(host_trouble.system_call_ms(run))
        return np.asarray(
            host_trouble.in_bulk(run, extra)
            | np.any(faithful, axis=0)[:, None] & ~alone
            | self._explains(in_the_kernel, 0.2, late)
        )

    def _suspect(self, cause: Cause, rows: Mask, lost: Grid) -> Suspect:
        run, ms = self.run, self.work.ms
        over = {p: (ms[p] - self._healthy(p, ms[p])).clip(0) for p in (*_COMPUTE, "loop")}
        share = lost / np.fmax(sum(over.values()), 1e-6)
        cure = Cure({part: grid * share for part, grid in over.items()}, evens=lost > 0)

        top = int(np.where(rows, lost.sum(axis=1), -1).argmax())
        # A rank that is late in most steps is charged for its jitter in the others too.
        steps = lost[top] > np.median(lost[top]) / 5
        part = max(over, key=lambda name: over[name][top, steps].sum())
        phase = max(PARTS[part], key=lambda name: np.nansum(run.own_ms(name)[top, steps]))
        evidence = (
            f"{who(run, top)} arrived {lost[top, steps].mean():,.1f} ms after its peers "
            f"{when(run, steps)}, losing most of it in {phase_name(run, phase)}. "
        )
        more, advice = self._why(cause, rows, top, steps)
        return Suspect(cause, ranks_of(run, rows), (evidence + more).strip(), advice, cure)

    def _healthy(self, part: str, grid: Grid) -> Grid:
        return peer_baseline(grid, self.stages if part in _COMPUTE else self.everyone)

    def _why(self, cause: Cause, rows: Mask, top: int, steps: Mask) -> tuple[str, str]:
        run, layout = self.run, self.model.layout
        if cause == "allocator":
            retries = np.nansum(run.counts["allocator_retries"][top])
            said = f"Its CUDA allocator ran out of memory and tried again {retries:,.0f} times."
            return said, host_trouble.MORE_MEMORY
        if cause == "file_io":
            said = f"Its training threads {host_trouble.file_calls(run, top, steps)} in each."
            return said, host_trouble.find_the_call(run, steps)
        if cause == "cpu_contention":
            cores = f" It may run on cores {cpus}." if (cpus := run.starts[top].cpus) else ""
            return (
                f"It queued for a CPU core {self.queued[top, steps].mean():,.1f} ms longer than "
                f"they did.{cores}",
                "Look for other processes on its node, give each rank more cores "
                "(--cpus-per-task), or lower --num-workers.",
            )
        if run.traced:
            return (
                "With one step to go by, a profiler that started late looks the same: record four "
                "steps or more to be sure." * (len(run.steps) + len(run.warm_up) == 1),
                "Look at the late rank, not at those that wait: its GPU gaps, and its busy time "
                "against its peers'. Gaps with work queued point to another process on its GPU. "
                "If it is only slower, check its GPU's clocks and its host.",
            )
        group = [row for row, its in enumerate(layout.groups) if its == layout.groups[top]]
        said = ""
        if run.on_device and len(group) > 1 and rows[group].all():
            said = "Its tensor or expert group is late together: a profile tells them apart."
        experts = " its experts get more tokens, or" * (run.starts[top].expert_group is not None)
        return said, (
            "Look at what only this rank does: `hotpath capture DIR audit` lists its file calls "
            f"and host waits, and `modules` its layers. If the code is the same, see whether"
            f"{experts} its GPU is throttled. If nothing else shows, swap the node."
        )
