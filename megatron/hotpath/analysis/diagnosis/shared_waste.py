"""Waste that all ranks share. No peer shows it up, so it is told from other steps, or by counters.

It takes each cause off the replayed step in which every rank's own troubles are cured.
"""

from collections.abc import Iterator

import numpy as np

from megatron.hotpath.analysis.diagnosis import host_trouble, trends
from megatron.hotpath.analysis.diagnosis.floors import RECURRING, Floors
from megatron.hotpath.analysis.diagnosis.suspects import Suspect, phase_name, ranks_of, when, who
from megatron.hotpath.analysis.model.replay import Model
from megatron.hotpath.analysis.model.work import PARTS, Work
from megatron.hotpath.analysis.steps import Grid, Mask, Series, mean, quantile, rolling_sum, worst

_NEARBY = 5
_TICK_MS = 10  # of the kernel's clock. One or two fall to the kernel by chance


class SharedWaste:
    def __init__(self, model: Model, work: Work, step_ms: Series, floors: Floors) -> None:
        self.model, self.run, self.work, self.floors = model, model.run, work, floors
        self.step_ms = step_ms  # less the causes found so far
        self.loop_ms = _typical(work.ms["loop"])
        self.queued_ms = _typical(self.run.counts["cpu_wait_us"]) / 1000
        self._taken = np.zeros_like(step_ms)

    def suspects(self) -> Iterator[Suspect]:
        for find in (self._allocator, self._file_io, self._periodic_stall, self._slowdown):
            if found := find():
                assert isinstance(found.cure, np.ndarray)
                if found.cure.mean() >= self.floors.cost:
                    self.step_ms, self._taken = self.step_ms - found.cure, self._taken + found.cure
                    yield found
                elif found.sure:
                    yield found

    def spare_ms(self) -> Series:
        """The loop's own code should take next to no time."""
        loop_ms = self.loop_ms - self._taken
        if np.median(loop_ms) < self.floors.left_over or self.run.traced:  # a profiler slows it
            return np.zeros_like(loop_ms)
        return np.asarray(loop_ms - self.floors.cost).clip(0)

    def ideal_ms(self) -> float:
        """What is left, in the steps of each batch size that nothing else slowed."""
        left, total = self.step_ms - self.spare_ms(), 0.0
        for batch in self.run.batches:
            ms = left[batch.columns]
            total += len(ms) * ms[ms <= np.quantile(ms, 0.25) + self.floors.burst].mean()
        return float(total / len(left))

    def _beyond_other_steps(self, marked: Mask) -> Series | None:
        """None if there are too few others."""
        lost, known = np.zeros_like(self.step_ms), False
        for batch in self.run.batches:
            ms, here = self.step_ms[batch.columns], marked[batch.columns]
            if (~here).sum() >= max(RECURRING, len(ms) / 10):
                lost[batch.columns], known = (ms - np.median(ms[~here])).clip(0) * here, True
        return lost if known else None

    def _allocator(self) -> Suspect | None:
        run, retries = self.run, np.nan_to_num(self.run.counts["allocator_retries"])
        if (steps := retries.any(axis=0)).sum() < 2:
            return None
        top, lost = int(retries.sum(axis=1).argmax()), self._beyond_other_steps(steps)
        return Suspect(
            "allocator",
            ranks_of(run, retries.any(axis=1)),
            f"The CUDA allocator ran out of memory, emptied its cache and tried again "
            f"{when(run, steps)}; each retry waits for the GPU. {who(run, top)} had the most: "
            f"{retries[top].sum():,.0f}.",
            host_trouble.MORE_MEMORY,
            self.step_ms * 0 if lost is None else lost,
            sure=True,
        )

    def _file_io(self) -> Suspect | None:
        run, floors = self.run, self.floors
        kernel_ms, in_bulk = _typical(host_trouble.system_call_ms(run)), host_trouble.in_bulk(run)
        # A host that is ahead of its GPU spends time in the driver, and nothing is lost by that.
        felt = _typical(host_trouble.starved(run)) > 0.5 if run.on_device else True
        kernel, step, loop = (
            rolling_sum(ms, _NEARBY) for ms in (kernel_ms, self.step_ms, self.loop_ms)
        )
        kernel = np.where(kernel > 2 * _TICK_MS, kernel, 0)
        writing = _typical(run.counts["dirtied_bytes"]) > 0
        in_the_loop = (self.loop_ms >= floors.left_over) & (writing | (kernel >= 0.1 * loop))
        if in_the_loop.mean() > 0.5:  # the kernel's clock is too coarse to clear the other steps
            in_the_loop = self.loop_ms >= floors.cost
        asleep_ms = _typical(self._asleep()) * (writing & felt)
        bulk = _typical(in_bulk.astype(np.float32)) > 0
        anywhere = bulk | felt & (kernel >= 0.1 * step) | (asleep_ms >= floors.left_over)
        # With one rank in each stage, none has a peer to be late against.
        anywhere |= in_bulk.any(axis=0) & (len(run.ranks) == self.model.layout.stage_count)
        if (steps := anywhere | in_the_loop).sum() < 2:
            return None
        lost = np.fmax(kernel_ms + asleep_ms, (self.loop_ms - floors.cost) * in_the_loop) * steps
        basis = " With no other steps to compare, the cost is a lower bound."
        if (compared := self._beyond_other_steps(steps)) is not None:
            compared = np.where(anywhere, compared, np.minimum(compared, self.loop_ms))
            lost, basis = np.fmax(compared, lost * felt), ""
        rows = in_bulk.any(axis=1) if in_bulk.any() else np.ones(len(run.ranks), bool)
        top = int(rows.argmax())
        where = f" Most of it is in {phase_name(self.run, self._loop_phase())}." * bool(
            in_the_loop.any()
        )
        return Suspect(
            "file_io",
            ranks_of(run, rows),
            f"{who(run, top)} {host_trouble.file_calls(run, top, steps)} on its training threads "
            f"{when(run, steps)}{', and so did the others' * bool(rows.sum() > 1)}.{where}{basis}",
            host_trouble.find_the_call(run, steps),
            np.minimum(lost, 0.95 * self.step_ms),
            sure=bool(bulk.mean() >= 0.9),
        )

    def _asleep(self) -> Grid:
        """At least this much of its own time, a rank neither ran nor queued for a core."""
        awake = (self.run.counts["cpu_us"] + self.run.counts["cpu_wait_us"]) / 1000
        own = np.asarray(sum(ms for part, ms in self.work.ms.items() if part != "data"))
        return np.where(self.run.counts["cpu_us"] > 0, own - awake, 0).clip(0)

    def _loop_phase(self) -> str:
        return max(PARTS["loop"], key=lambda name: np.nansum(self.run.own_ms(name)))

    def _periodic_stall(self) -> Suspect | None:
        stalls = np.zeros_like(self.step_ms)
        for batch in self.run.batches:
            stalls[batch.columns] = trends.spikes(self.step_ms[batch.columns], self.floors)
        if (found := trends.period(stalls, self.run.steps)) is None:
            return None
        every, steps = found
        phase, ranks = self.what_grew(steps, ~steps)
        return Suspect(
            "periodic_stall",
            ranks,
            f"Every {every} steps the job stalls for {stalls[steps].mean():,.0f} ms, in "
            f"{phase_name(self.run, phase)}: {when(self.run, steps)}.",
            f"Look for what is done every {every} steps: --log-interval, "
            "--tensorboard-log-interval, a callback, or a monitor on the node. `hotpath capture "
            f"DIR audit --steps {min(every, 100)}` lists the file calls and host waits.",
            stalls * steps,
        )

    def _slowdown(self) -> Suspect | None:
        # While the batch size ramps up, steps are meant to grow.
        columns = self.run.batches[-1].columns
        ms, excuse = self.step_ms[columns], self.queued_ms[columns] * (not self.run.on_device)
        found = trends.growth(ms, self.floors)
        if found is None or trends.growth(ms - excuse, self.floors) is None:
            return None
        since, before = (
            np.isin(range(len(self.step_ms)), some)
            for some in (columns[found.column :], columns[: found.column])
        )
        phase, ranks = self.what_grew(since, before)
        return Suspect(
            "slowdown",
            ranks,
            f"It began at step {self.run.steps[columns[found.column]]}: a step, less the other "
            f"causes, took {found.before_ms:,.1f} ms until then, and "
            f"{'has grown to' if found.gradual else 'now takes'} {found.now_ms:,.1f} ms. What grew "
            f"most is {phase_name(self.run, phase)}.",
            "Look for something that grows with each step, such as a list, a cache or a hook added "
            "again and again; then for GPUs that throttle as they warm."
            if found.gradual
            else "Look for what changed at that step: the data, a schedule, a restart on other "
            "nodes, or the network. `hotpath capture DIR profile` shows a step as it is now.",
            (self.step_ms - found.before_ms) * since,
        )

    def what_grew(self, slow: Mask, usual: Mask) -> tuple[str, list[int]]:
        """The phase that is longer in the slow steps, and the ranks on which it is."""
        run = self.run
        waits = self.model.transfer_ms + worst(self.model.in_pass_ms.sum(axis=0))
        everyone = np.broadcast_to(waits, run.total_ms.shape)
        parts = {**self.work.ms, "waiting for other ranks": everyone}
        grown = {name: mean(ms[:, slow], 1) - mean(ms[:, usual], 1) for name, ms in parts.items()}
        part = max(grown, key=lambda name: grown[name].max())
        ranks = ranks_of(run, grown[part] >= grown[part].max() / 2)
        if part == "loop":
            by_phase = {name: mean(run.own_ms(name), axis=0) for name in PARTS[part]}
            part = max(by_phase, key=lambda p: by_phase[p][slow].mean() - by_phase[p][usual].mean())
        return part, ranks


def _typical(grid: Grid) -> Series:
    return np.nan_to_num(quantile(grid, 0.5, axis=0))
