"""Finds the cheapest layouts that fit: arithmetic prunes and orders them, and dry runs decide."""

import dataclasses
import shlex
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import msgspec

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.planner import gpus, layouts, stages
from megatron.hotpath.planner.arithmetic import Arithmetic, Cluster, Estimate
from megatron.hotpath.planner.dry_runs import Runner
from megatron.hotpath.planner.messages import Layout
from megatron.hotpath.planner.results import Candidate, Counts, Plan, Search

_MARGIN = 1.02  # a layout is run if the arithmetic puts it within this much of the GPU's memory
_LEAST_ROOM = 0.03  # of the GPU. A layout with less is listed last, and the search goes on
_TRIES_FOR_EACH = 5  # layouts to run, at most, for each one that is wanted
_UNMEASURED = 0.8  # times the activations by arithmetic, until a dry run has said more
_WITHOUT_ACTIVATIONS = ("loading", "saving", "update")
_STATE = ("parameters", "gradients", "optimizer")


class _Option(NamedTuple):
    layout: Layout
    counts: Counts
    memory: list[Estimate]  # by stage

    @property
    def family(self) -> tuple[int, ...]:
        return self.layout.tensor, self.layout.pipeline, self.layout.context, self.layout.expert


class _Measured(NamedTuple):
    """One stage's dry run, against the arithmetic."""

    option: _Option
    state: float  # as a ratio
    activations: float  # likewise
    at_rest: float  # the peak of a load, a save or an update, over the state by arithmetic
    allowance: int


class _Corrections:
    """Scales the arithmetic by the most similar dry runs so far, and of those by the lowest."""

    def __init__(self, job: stages.Job) -> None:
        given = job.allowance_bytes
        self._least_allowance = gpus.allowance(0, 1) if given is None else given
        self._measured: list[_Measured] = []

    def learn(self, option: _Option, plan: Plan) -> None:
        for stage in plan.stages:
            estimate = option.memory[stage.stage]
            state = sum(stage.parts[name] for name in _STATE)
            step = (stage.imbalanced_allocated_bytes or stage.phases.get("step", 0)) - state
            if stage.derived_from is None and step > 0 and estimate.state:
                at_rest = max(stage.phases.get(phase, 0) for phase in _WITHOUT_ACTIVATIONS)
                ratios = (
                    state / estimate.state,
                    step / estimate.activations,
                    at_rest / estimate.state,
                )
                self._measured.append(_Measured(option, *ratios, stage.allowance_bytes))

    def need(self, option: _Option) -> float:
        recompute = option.layout.recompute
        similar = [each for each in self._measured if each.option.layout.recompute == recompute]
        similar = [each for each in similar if each.option.family == option.family] or similar
        state = min([1, *(each.state for each in self._measured)])
        activations = min((each.activations for each in similar), default=_UNMEASURED)
        allowance = min((each.allowance for each in similar), default=self._least_allowance)
        step = max(state * each.state + activations * each.activations for each in option.memory)
        relatives = [each.at_rest for each in self._measured if each.option.family == option.family]
        at_rest = min(relatives, default=0) * max(each.state for each in option.memory)
        return allowance + max(step, at_rest)


class _Search:
    def __init__(self, job: stages.Job, given: stages.Planned, gpus_per_node: int) -> None:
        if given.shape.global_batch is None:
            raise UsageError("--search keeps the global batch, so give one in place of a schedule")
        self._job, self._shape = job, given.shape
        self._cluster = Cluster(job.gpus, gpus_per_node, given.shape.global_batch)
        self._corrections = _Corrections(job)
        # Only its state counts, since it may recompute its activations as no layout does.
        own = self._option(given.shape.layout)
        unlike_any = msgspec.structs.replace(own.layout, recompute="its own")
        self._corrections.learn(own._replace(layout=unlike_any), given.plan)
        options = map(self._option, layouts.candidates(given.shape, self._cluster))
        self.waiting = sorted(
            options, key=lambda o: (round(o.counts.cost, 3), -o.layout.micro_batch)
        )
        self.considered, self.pruned = len(self.waiting), 0
        self.tried: list[Candidate] = []
        self.warnings: dict[str, list[str]] = {}  # each with the layouts that it is about
        self._settled: set[tuple[int, ...]] = set()  # families that need no further run

    def _option(self, layout: Layout) -> _Option:
        arithmetic = Arithmetic(self._shape.model, layout, self._cluster)
        memory = [arithmetic.memory(stage) for stage in range(layout.pipeline)]
        return _Option(layout, arithmetic.counts(), memory)

    def take(self, running: list[_Option]) -> _Option | None:
        """Return the cheapest layout that may fit, of a family that is not being run."""
        most = self._job.memory_bytes * _MARGIN
        hopeful = [each for each in self.waiting if self._corrections.need(each) <= most]
        self.pruned = len(self.waiting) - len(hopeful)
        skipped = self._settled | {each.family for each in running}
        option = next((each for each in hopeful if each.family not in skipped), None)
        if option:
            self.waiting.remove(option)
        return option

    def _changes(self, option: _Option) -> layouts.Changes:
        given, batch = self._job.request.flags, self._cluster.global_batch
        return layouts.as_flags(given, option.layout, self._shape, batch)

    def job(self, option: _Option) -> stages.Job:
        flags = self._changes(option).flags
        request = msgspec.structs.replace(self._job.request, flags=flags, by_module=False)
        return dataclasses.replace(self._job, request=request)

    def note(self, option: _Option, done: Future[stages.Planned]) -> str:
        """Take in a finished dry run, and return a line about it."""
        name = layouts.name(option.layout)
        try:
            plan = done.result().plan
        except HotpathError as error:
            # Its relatives would most likely meet the same objection.
            kin = (option.layout.recompute, option.layout.chunks > 1, bool(option.layout.ends))
            self.waiting = [
                each
                for each in self.waiting
                if each.family != option.family
                or kin != (each.layout.recompute, each.layout.chunks > 1, bool(each.layout.ends))
            ]
            self.warnings.setdefault(f"left out: {error}", []).append(name)
            return f"{name}: left out: {error}"
        self._corrections.learn(option, plan)
        stage, changes = plan.tightest, self._changes(option)
        reserved = stage.imbalanced_reserved_bytes or stage.peak_reserved_bytes
        room = stage.headroom_bytes
        tight = room < _LEAST_ROOM * self._job.memory_bytes
        self.tried.append(
            Candidate(name, *changes, plan.fits, tight, reserved, room, option.counts)
        )
        if not plan.fits:
            return f"{name}: {-room / gpus.GIB:.1f} GiB too large"
        if not tight:
            self._settled.add(option.family)
        for text in plan.warnings:
            self.warnings.setdefault(text, []).append(name)
        return f"{name}: fits, with {room / gpus.GIB:.1f} GiB to spare: {shlex.join(changes.add)}"


def search(
    job: stages.Job,
    given: stages.Planned,
    runner: Runner,
    *,
    wanted: int,
    gpus_per_node: int,
    progress: Callable[[str], None],
) -> Plan:
    """Return the given job's plan, with up to `wanted` layouts that differ in their parallelism."""
    state = _Search(job, given, gpus_per_node)
    progress(f"{state.considered:,} layouts divide evenly; running the cheapest that may fit")
    running: dict[Future[stages.Planned], _Option] = {}
    most = tries_left = wanted * _TRIES_FOR_EACH
    with stages.threads(runner) as pool:
        while True:
            missing = wanted - sum(not each.tight for each in state.tried)
            has_room = len(running) < min(runner.jobs, missing) and tries_left
            if has_room and (option := state.take(list(running.values()))):
                running[pool.submit(stages.plan_until_it_fails, state.job(option), runner)] = option
                tries_left -= 1
            elif running:
                for done in wait(running, return_when=FIRST_COMPLETED).done:
                    progress(state.note(running.pop(done), done))
            else:
                break
    warnings = list(given.plan.warnings)
    warnings += [
        f"{', '.join(names)}: {t}" for t, names in state.warnings.items() if t not in warnings
    ]
    if given.shape.resumes and any(each.fits for each in state.tried):
        warnings.append(
            "with another tensor or pipeline size, a job cannot load the optimizer's state from a "
            "checkpoint that was saved without --dist-ckpt-optim-fully-reshardable. Save one with "
            "that flag first, or resume with --no-load-optim"
        )
    if missing and not tries_left:
        warnings.append(f"the search stopped after {most} layouts. A higher --layouts runs more")
    tried = sorted(state.tried, key=lambda each: (not each.fits, each.tight, each.counts.cost))
    found = Search(tried, state.considered, state.pruned)
    return dataclasses.replace(given.plan, search=found, warnings=warnings)
