"""Who arrives late, and why.

All ranks show the same step time, because the early ones wait. What differs is a rank's own time:
the step less its waits. Batch fetches and garbage collection have detectors of their own.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from megatron.hotpath.analysis.records.measures import (
    RECURRING,
    Floors,
    LostTime,
    Mask,
    beyond_noise,
    lost_time,
    mean,
    peer_baseline,
    quantile,
    ranks_of,
    when,
    who,
)
from megatron.hotpath.analysis.sources.records.run import Run
from megatron.hotpath.analysis.steps import Grid
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.advice import EXPANDABLE_SEGMENTS

WORK = ("forward", "backward", "pipeline", "grad_sync", "optimizer", "logging", "other")

# Per microbatch. A DataLoader's pipes count as reads too, and stay well below these.
LOADER_READS = {"read_bytes": 256 * 1024, "read_calls": 250}

_FIND_THE_CALL = (
    "List each file call with its path and stack: `hotpath capture DIR audit` while the job runs, "
    "or else --hotpath-audit-steps {0}-{1}. Then read the file once, outside the step."
)


class Lateness:
    def __init__(self, run: Run, floors: Floors) -> None:
        self.run, self.floors = run, floors
        self.stages = np.array([start.stage for start in run.starts])
        self.work = run.own_ms(*WORK)
        # A rank that stood in the queue for a CPU core is late through no fault of its own.
        self.in_bulk = self._beyond_the_loader(run.counts)
        self.cpu_wait = np.where(self.in_bulk, 0, run.counts["cpu_wait_us"] / 1000)
        healthy = peer_baseline(self.work, self.stages.tolist())
        self.behind_peers = self.work - healthy
        _, self.one_per_stage = np.unique(self.stages, return_index=True)
        self.behind_stages = healthy - quantile(healthy[self.one_per_stage], 0.5, axis=0)

    def losses(self) -> Iterator[LostTime]:
        in_stage = beyond_noise(self.behind_peers, self.cpu_wait, self.floors)
        of_stage = beyond_noise(self.behind_stages, self.cpu_wait, self.floors)
        late = in_stage + of_stage
        retrying = self.run.counts["allocator_retries"] > 0
        reading = self._reads_more_than_peers(late > 0) & ~retrying
        unexplained = ~retrying & ~reading
        if self.run.on_device:
            # A GPU's waits inside a tensor-parallel group are not timed, so the whole group looks
            # late when one of its ranks has a cause.
            cause = np.where(unexplained, self.run.phase_ms["gc"], late)
            groups = [s.rank if s.tensor_group is None else s.tensor_group for s in self.run.starts]
            unexplained &= peer_baseline(cause, groups, share=1.0) - cause < late / 2
        yield from self._allocator(retrying, late)
        yield from self._file_io(reading, late)
        yield from self._straggler(np.where(unexplained, in_stage, 0))
        yield from self._stage_imbalance(np.where(unexplained, of_stage, 0))

    def starved_ranks(self) -> Iterator[str]:
        late, blamed = (
            beyond_noise(self.behind_peers, excuse, self.floors).any(axis=1)
            for excuse in (0.0, self.cpu_wait)
        )
        if (rows := late & ~blamed).any():
            yield (
                f"Waiting for a free CPU core, up to {mean(self.cpu_wait[rows], 1).max():,.1f} ms "
                f"per step, made {name_numbers('rank', ranks_of(self.run, rows))} late. Give each "
                "rank more cores, or look for other processes on its node."
            )

    def _straggler(self, late: Grid) -> Iterator[LostTime]:
        if not (rows := self._costly(late)).any():
            return
        run, top = self.run, int(late.sum(axis=1).argmax())
        steps = late[top] > 0
        phase = self._phase_at_fault(top, steps, self.stages == self.stages[top])
        waits = (run.ordinary_ms - run.own_ms())[:, steps]
        yield lost_time(
            run,
            "straggler",
            rows,
            late,
            f"{who(run, top)} arrived {late[top, steps].mean():,.1f} ms after its peers "
            f"{when(run, steps)}, losing most of it in {phase}. It waited "
            f"{np.nanmean(waits[top]):,.1f} ms per step, and the ranks on time "
            f"{np.median(mean(waits[~rows], axis=1)) if not rows.all() else 0:,.1f} ms.",
            f"Look at what only this rank does in {phase}: `hotpath capture DIR audit` lists its "
            "file calls and host waits. If the code is the same, check its GPU's clocks and "
            "temperature, or swap the node.",
        )

    def _stage_imbalance(self, late: Grid) -> Iterator[LostTime]:
        if not (rows := self._costly(late)).any():
            return
        top = int(late.sum(axis=1).argmax())
        steps = late[top] > 0
        phase = self._phase_at_fault(top, steps, self.stages != self.stages[top])
        stage, last = int(self.stages[top]), self.run.starts[top].stages - 1
        flag = {
            0: "--decoder-first-pipeline-num-layers",
            last: "--decoder-last-pipeline-num-layers",
        }.get(stage, "--pipeline-model-parallel-layout")
        yield lost_time(
            self.run,
            "stage_imbalance",
            rows,
            late,
            f"Pipeline stage {stage} (of 0-{last}) worked {late[top, steps].mean():,.1f} ms longer "
            f"than a typical stage {when(self.run, steps)}, most of it in {phase}. The other "
            "stages wait for it.",
            f"Give that stage fewer layers with {flag}, or take other work off it.",
        )

    def _file_io(self, reading: Mask, late: Grid) -> Iterator[LostTime]:
        run, in_bulk = self.run, self.in_bulk
        lost = np.where(reading, late, self._against_other_steps(in_bulk))
        always = in_bulk.sum(axis=1) >= np.maximum(0.9 * np.isfinite(self.work).sum(axis=1), 2)
        estimated = always.all() and not self._costly(lost).any()
        if estimated:  # no rank and no step to compare with
            lost = np.nan_to_num(run.counts["kernel_us"]) / 1000
        rows = always if estimated else self._costly(lost)
        if not rows.any():
            return
        top = int(np.where(rows, lost.sum(axis=1), -1).argmax())
        steps = in_bulk[top] if estimated else lost[top] > 0
        size, calls, faults = (
            run.counts[name][top, steps].mean()
            for name in ("read_bytes", "read_calls", "major_faults")
        )
        evidence = (
            f"{who(run, top)} read {size / 1024:,.0f} KiB in {calls:,.0f} calls, with "
            f"{faults:,.0f} major page faults, on its training threads {when(run, steps)}"
        )
        if estimated:
            evidence += ". All ranks read, so any cost shown is their time in the kernel."
        else:
            evidence += f", and lost {lost[top, steps].mean():,.1f} ms in each."
        step = run.steps[int(steps.argmax())]
        found = lost_time(
            run, "file_io", rows, lost, evidence, _FIND_THE_CALL.format(step, step + 1)
        )
        yield self._unless_negligible(found)

    def _allocator(self, retrying: Mask, late: Grid) -> Iterator[LostTime]:
        if retrying.any(axis=0).sum() < 2:
            return
        run, rows = self.run, retrying.any(axis=1)
        retries = np.nansum(run.counts["allocator_retries"], axis=1)
        top = int(retries.argmax())
        found = lost_time(
            run,
            "allocator",
            rows,
            np.where(retrying, np.maximum(late, self._against_other_steps(retrying)), 0),
            f"The CUDA allocator ran out of memory, emptied its cache and tried again "
            f"{when(run, retrying.any(axis=0))}; each retry waits for the GPU. "
            f"{who(run, top)} had the most: {retries[top]:,.0f}.",
            f"Set {EXPANDABLE_SEGMENTS}, or free some memory: a smaller --micro-batch-size, or "
            "more recomputation.",
        )
        yield self._unless_negligible(found)

    def _reads_more_than_peers(self, late: Mask) -> Mask:
        roles = self.run.roles
        sizes = Counter(roles)
        alone = np.array([sizes[role] == 1 for role in roles])[:, None]
        extra = {
            name: grid - np.where(alone, 0, peer_baseline(grid, roles))
            for name, grid in self.run.counts.items()
            if name in (*LOADER_READS, "major_faults")
        }
        # On a network file system one small read can take any time: it counts if it comes
        # with nearly every delay.
        faithful = [
            quantile(np.where(late, extra[name], np.nan), 0.2, axis=1) >= 1
            for name in ("read_calls", "major_faults")
        ]
        return late & (self._beyond_the_loader(extra) | np.any(faithful, axis=0)[:, None] & ~alone)

    def _beyond_the_loader(self, reads: Mapping[str, Grid]) -> Mask:
        microbatches = np.fmax(self.run.counts["microbatches"], 1)
        over = [reads[name] > limit * microbatches for name, limit in LOADER_READS.items()]
        return np.asarray(np.any(over, axis=0))

    def _against_other_steps(self, marked: Mask) -> Grid:
        """What each marked step took beyond that rank's median unmarked step."""
        others = np.where(marked, np.nan, self.work)
        enough = np.isfinite(others).sum(axis=1) >= RECURRING
        extra = self.work - quantile(others, 0.5, axis=1)[:, None]
        return np.where(marked & enough[:, None], extra, 0).clip(0)

    def _costly(self, lost: Grid) -> Mask:
        return (lost.mean(axis=1) >= self.floors.cost) & ((lost > 0).sum(axis=1) >= RECURRING)

    def _phase_at_fault(self, row: int, steps: Mask, peers: Mask) -> str:
        def excess(phase: str) -> float:
            own = self.run.own_ms(phase)[:, steps]
            return float(np.nansum(own[row] - quantile(own[peers], 0.25, axis=0)))

        phase = max(WORK, key=excess)
        return "code between the phases" if phase == "other" else phase

    def _unless_negligible(self, found: LostTime) -> LostTime:
        """The cause is certain, but a cost this small may only mean that we could not see it."""
        if found.by_step.mean() >= self.floors.cost:
            return found
        return LostTime(replace(found.finding, ms_per_step=None), np.zeros_like(found.by_step))
