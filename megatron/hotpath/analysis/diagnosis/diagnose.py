"""Accounts for a run's mean step: cures one cause after another, and replays what is left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron.hotpath.analysis.diagnosis import balance, built_in, left_over, stalls, trends
from megatron.hotpath.analysis.diagnosis.floors import RECURRING, Floors
from megatron.hotpath.analysis.diagnosis.lateness import Lateness
from megatron.hotpath.analysis.diagnosis.shared_waste import SharedWaste
from megatron.hotpath.analysis.diagnosis.suspects import Suspect
from megatron.hotpath.analysis.findings import Finding, costliest_first
from megatron.hotpath.analysis.model.changes import Pipelines, Prediction
from megatron.hotpath.analysis.model.replay import Model
from megatron.hotpath.analysis.model.work import Cure
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import Series, mean, worst
from megatron.hotpath.base import numa
from megatron.hotpath.base.text import name_numbers


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # costliest first
    warnings: list[str]
    budget: dict[str, float]  # `ideal`, causes, `evaluation` and `unexplained`: the mean step
    ideal_parts: dict[str, float]
    pipelines: Pipelines | None
    predictions: list[Prediction]


class _Accounts:
    def __init__(self, model: Model, floors: Floors) -> None:
        self.model, self.floors = model, floors
        self.work, self.step_ms = model.work, model.replayed  # with the cures so far
        self.budget: dict[str, float] = {}
        self.findings: dict[str, Finding] = {}

    def cure(self, suspect: Suspect) -> Series:
        """Returns what each step gains by that, after the cures before."""
        assert isinstance(suspect.cure, Cure)
        work = self.work.after(suspect.cure)
        gained = self.step_ms - self.model.replay(work)
        if gained.mean() > 0 or suspect.cause != "stage_imbalance":
            self.work, self.step_ms = work, self.step_ms - gained
        return gained

    def book(self, suspect: Suspect, gained: Series, *, finding: bool = True) -> None:
        ms = float(gained.mean())
        seen = ms >= self.floors.cost or not suspect.sure
        if seen:
            self.budget[suspect.cause] = self.budget.get(suspect.cause, 0.0) + ms
        if not finding:
            return
        evidence, alone = suspect.evidence, ms
        if isinstance(suspect.cure, Cure):
            evidence += self._growth(gained)
            if len(self.budget) > 1:
                cured = self.model.replay(self.model.work.after(suspect.cure))
                alone = max(0.0, float((self.model.replayed - cured).mean()))
        if ms - alone > self.floors.cost:
            evidence += f" Other causes hide it: without them, it would cost {ms:,.1f} ms."
        new = Finding(
            suspect.cause, suspect.ranks, alone if seen else None, evidence, suspect.advice
        )
        # In a trace, each kind of call has its own advice, and so its own finding.
        key = new.cause + new.advice * bool(self.model.run.traced)
        if (old := self.findings.get(key)) and new.ms_per_step is not None:
            # Some ranks have it worse than the rest, which have it too.
            ranks, both = sorted({*old.ranks, *new.ranks}), (old.ms_per_step or 0) + alone
            new = Finding(new.cause, ranks, both, f"{old.evidence} {evidence}", old.advice)
        elif old:
            return
        self.findings[key] = new

    def _growth(self, gained: Series) -> str:
        if (found := trends.growth(gained, self.floors)) is None:
            return ""
        steps = self.model.run.steps
        if found.gradual:
            return (
                f" It grows: from {found.before_ms:,.0f} ms before step {steps[found.column]}, to "
                f"{found.now_ms:,.0f} ms by step {steps[-1]}."
            )
        return f" It began at step {steps[found.column]}, and now costs {found.now_ms:,.0f} ms."


def diagnose(run: Run, calls: Sequence[Suspect] = ()) -> Diagnosis:
    """`calls` are those that only a trace shows. They explain a rank's lateness, so come first."""
    model, floors = Model(run), Floors.of(run)
    accounts = _Accounts(model, floors)
    pipelines = Pipelines(model) if model.pipelined else None
    predictions = pipelines.predictions() if pipelines else []
    for suspect in calls:
        accounts.book(suspect, accounts.cure(suspect))
    on_calls_ms = sum(accounts.budget.values())
    _cure_ranks(accounts, run.coupled)
    # Before the work is evened out, which takes one rank's hiccup away with it.
    once = left_over.one_slow_step(model, accounts.work, accounts.step_ms, floors)
    noise_ms = _cure_balance(accounts, predictions) if run.coupled else 0.0

    if "uneven_work" in accounts.budget:  # then whole steps differ in their work too
        change_ms = float(np.quantile(abs(np.diff(accounts.step_ms)), 0.25))
        floors = replace(floors, burst=max(floors.burst, 10 * change_ms))
    shared = SharedWaste(model, accounts.work, accounts.step_ms, floors)
    for suspect in (*shared.suspects(), stalls.saves(run, floors)):
        assert isinstance(suspect.cure, np.ndarray)
        costly = float(suspect.cure.mean()) >= floors.cost
        accounts.book(suspect, suspect.cure, finding=suspect.sure or costly)
    accounts.budget["evaluation"] = float(mean(run.phase_ms["evaluation"], axis=0).mean())
    ideal_ms = shared.ideal_ms() + noise_ms + _usual_miss_ms(model, floors)
    budget = {"ideal": ideal_ms} | {cause: ms for cause, ms in accounts.budget.items() if ms}
    budget["unexplained"] = float(mean(run.total_ms, axis=0).mean()) - sum(budget.values())

    findings = [*accounts.findings.values(), *built_in.exposed_comm(model)]
    if pipelines:
        findings += built_in.pipeline_bubble(model, pipelines, predictions)
    findings += built_in.launch_bound(run, on_calls_ms)
    warnings, left_ms = [*run.warnings, *_warnings(model)], budget["unexplained"]
    if once and "uneven_work" not in budget:
        warnings, left_ms = [*warnings, once.warning], left_ms - once.ms / len(run.steps)
    # In a single step, ranks differ by chance. What it does show is the better lead.
    chance = run.traced and len(run.steps) == 1 and findings
    if left_ms - _busy_machine_ms(run) >= floors.left_over and not chance:
        findings.append(left_over.unexplained(shared, budget["unexplained"]))
    return Diagnosis(
        costliest_first(findings),
        warnings,
        budget,
        _ideal_parts(accounts, budget["ideal"]),
        pipelines,
        predictions,
    )


def _cure_ranks(accounts: _Accounts, coupled: bool) -> None:
    """The worst first, since it hides the others."""
    model, floors = accounts.model, accounts.floors
    collections, recurring = stalls.gc_pauses(model, floors)
    suspects = [collections, *stalls.data_waits(model, floors)]
    if coupled:
        suspects += Lateness(model, accounts.work, floors).suspects()

    def size(suspect: Suspect) -> float:
        assert isinstance(suspect.cure, Cure)
        return float(worst(np.asarray(sum(suspect.cure.saved_ms.values()))).mean())

    for suspect in sorted(filter(size, suspects), key=size, reverse=True):
        accounts.book(
            suspect, accounts.cure(suspect), finding=recurring or suspect is not collections
        )


def _cure_balance(accounts: _Accounts, predictions: list[Prediction]) -> float:
    """Returns the unevenness that is below its floor. Any job has some, so the ideal step does."""
    model, floors = accounts.model, accounts.floors
    run = model.run
    gained = accounts.cure(uneven := balance.uneven_work(model, accounts.work))
    # On CPUs, a rank that queues for a core is late by chance.
    queued = run.counts["cpu_wait_us"] / 1000
    gained_anyway = gained - (0 if run.on_device else worst(queued) - mean(queued, axis=0))
    noise_ms = 0.0
    without_hiccups = np.sort(gained_anyway)[: 1 - max(2, floors.recurring)]
    if len(without_hiccups) and without_hiccups.mean() >= floors.uneven:
        accounts.book(uneven, gained)
    else:
        noise_ms = float(np.clip(np.median(gained), 0, floors.uneven))
    if len(set(model.layout.stages)) > 1:
        gained = accounts.cure(stages := balance.stage_imbalance(model, accounts.work, predictions))
        if len(gained) >= floors.recurring and gained.mean() >= floors.steady / 2:
            accounts.book(stages, gained)
        else:
            noise_ms += float(np.clip(np.median(gained), 0, floors.steady / 2))
    return noise_ms


def _usual_miss_ms(model: Model, floors: Floors) -> float:
    """By how much the replay falls short of a real step. It would miss the ideal one alike."""
    miss = float(np.median(mean(model.run.ordinary_ms, axis=0) - model.replayed))
    return miss if miss < floors.left_over else 0.0


def _busy_machine_ms(run: Run) -> float:
    """On CPUs, how much more than in its good steps a job queued for cores."""
    queued = worst(run.counts["cpu_wait_us"]) / 1000
    return 0.0 if run.on_device else float(queued.mean() - np.quantile(queued, 0.25))


def _ideal_parts(accounts: _Accounts, ideal_ms: float) -> dict[str, float]:
    model, work = accounts.model, accounts.work
    piped = model.replay(work, bubble=False) if model.pipelined else accounts.step_ms
    bubble = float(np.median(accounts.step_ms - piped))
    transfers = float(np.median(piped - model.replay(work, bubble=False, transfers=False)))
    # Both grow with the work, so a cause that all ranks share has a share of them.
    scale = min(1.0, ideal_ms / max(float(np.median(accounts.step_ms)), 1e-9))
    parts = {"pipeline_bubble": bubble * scale, "exposed_comm": transfers * scale}
    return {"work": ideal_ms - sum(parts.values()), **parts}


def _warnings(model: Model) -> Iterator[str]:
    run = model.run
    if ranks := [s.rank for s in run.starts if numa.is_unbound(s.gpu_node, s.cpu_nodes)]:
        yield (
            f"Not bound to the GPU's NUMA node: {name_numbers('rank', ranks)}. Launches and copies "
            f"from another node are slower, and vary more. {numa.ADVICE}"
        )
    yield from built_in.blind_spots(model)
    if len(run.steps) < RECURRING and not run.traced:
        yield f"With fewer than {RECURRING} steps, a slow rank cannot be told from noise."
