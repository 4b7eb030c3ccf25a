"""Splits a run's mean step into a budget, by removing one cause after another in a replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megatron.hotpath.analysis.diagnosis import (
    balance,
    between,
    experts,
    host_counters,
    leaks,
    recompiles,
    saves,
    setup_costs,
    spare_memory,
    stalls,
    trends,
)
from megatron.hotpath.analysis.diagnosis.candidates import Candidate
from megatron.hotpath.analysis.diagnosis.job_wide import JobWideCauses
from megatron.hotpath.analysis.diagnosis.lateness import LateRanks
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.diagnosis.unexplained import one_slow_step, unexplained_finding
from megatron.hotpath.analysis.findings import Finding, costliest_first
from megatron.hotpath.analysis.grids import Series, max_over_ranks, mean
from megatron.hotpath.analysis.model.predictions import (
    PipelineAnalysis,
    PipelineSummary,
    Prediction,
)
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import Fix
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base import numa
from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.phases import OCCASIONAL

# The parts of the budget that are work which the user asked for, and no cause of lost time.
ASKED_FOR = tuple(phase for phase in OCCASIONAL if phase != "checkpoint")


@dataclass(frozen=True)
class Budget:
    """The mean step, split into parts that add up to it."""

    ms: dict[str, float]  # `ideal` first, then each cause and ASKED_FOR, and `unexplained` last
    ideal_parts: dict[str, float]  # `work`, `pipeline_bubble` and `exposed_comm`: the ideal step

    @property
    def mean_step_ms(self) -> float:
        return sum(self.ms.values())

    @property
    def percent(self) -> dict[str, int]:
        """Each part's share of the mean step. Every table, chart and sentence uses this figure."""
        return {name: self.percent_of_step(ms) for name, ms in self.ms.items()}

    def percent_of_step(self, ms: float) -> int:
        return round(100 * ms / (self.mean_step_ms or 1))


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # leaks first, since they end a job, and then the costliest
    warnings: list[str]
    budget: Budget
    pipeline: PipelineSummary | None  # None if the job has no pipeline that can be replayed
    leaks: list[leaks.Leak]


class _Ledger:
    """Tracks the replay as causes are removed, and collects the budget and the findings."""

    def __init__(self, model: StepModel, thresholds: Thresholds) -> None:
        self.model, self.run, self.thresholds = model, model.run, thresholds
        self.work, self.step_ms = model.work, model.replayed  # after the fixes made so far
        self.budget: dict[str, float] = {}
        self.findings: dict[tuple[str, str], Finding] = {}

    def remove(self, candidate: Candidate) -> Series:
        """Apply a candidate's fix after the earlier ones, and return what each step gains by it."""
        assert isinstance(candidate.fix, Fix)
        work = self.work.after(candidate.fix)
        gained = self.step_ms - self.model.replay(work)
        if self.run.per_step(gained) > 0 or candidate.cause != "stage_imbalance":
            self.work, self.step_ms = work, self.step_ms - gained
        return gained

    def charge(self, candidate: Candidate, gained: Series, *, finding: bool = True) -> None:
        """Add a candidate's gain to the budget and, if `finding` is true, report it.

        The budget gets the gain after the earlier fixes. The finding gets the gain from this fix
        alone, which is less where another cause hides this one.
        """
        ms = self.run.per_step(gained)
        measurable = ms >= self.thresholds.cost or not candidate.certain
        if measurable:
            self.budget[candidate.cause] = self.budget.get(candidate.cause, 0.0) + ms
        if not finding:
            return
        evidence, alone = candidate.evidence, ms
        if isinstance(candidate.fix, Fix):
            evidence += self._describe_growth(gained)
            if len(self.budget) > 1:
                fixed = self.model.replay(self.model.work.after(candidate.fix))
                alone = max(0.0, self.run.per_step(self.model.replayed - fixed))
        if ms - alone > self.thresholds.cost:
            evidence += f" Other causes hide it: without them, it would cost {ms:,.1f} ms."
        new = Finding(
            candidate.cause,
            candidate.ranks,
            alone if measurable else None,
            evidence,
            candidate.advice,
        )
        # In a trace, each kind of call has its own advice, and so its own finding.
        key = new.cause, new.advice if self.model.run.traced else ""
        if (old := self.findings.get(key)) and new.ms_per_step is not None:
            # The cause was found twice: on its worst ranks, and then on the whole job.
            ranks, both = sorted({*old.ranks, *new.ranks}), (old.ms_per_step or 0) + alone
            new = Finding(new.cause, ranks, both, f"{old.evidence} {evidence}", old.advice)
        elif old:
            return
        self.findings[key] = new

    def _describe_growth(self, gained: Series) -> str:
        if (found := trends.growth(self.run.in_each_step(gained), self.thresholds)) is None:
            return ""
        steps = self.run.all_steps
        if found.gradual:
            return (
                f" It grows: from {found.before_ms:,.0f} ms before step {steps[found.column]}, to "
                f"{found.now_ms:,.0f} ms by step {steps[-1]}."
            )
        return f" It began at step {steps[found.column]}, and now costs {found.now_ms:,.0f} ms."


def diagnose(run: Run, calls: Sequence[Candidate] = ()) -> Diagnosis:
    """Return a run's budget and findings.

    `calls` are the candidates that only a trace shows. They are removed first, because they explain
    why a rank is late.
    """
    leaking, leak_findings = leaks.find(run)
    run = replace(
        run, short_of={*run.short_of, *(each.memory for each in leaking if each.ends_the_job)}
    )
    run = host_counters.without_side_effects(run)
    model, thresholds = StepModel(run), Thresholds.of(run)
    ledger = _Ledger(model, thresholds)
    pipeline = PipelineAnalysis(model) if model.pipelined else None
    predictions = spare_memory.that_fit(run, pipeline.predictions()) if pipeline else []
    for candidate in calls:
        ledger.charge(candidate, ledger.remove(candidate))
    on_calls_ms = sum(ledger.budget.values())
    _fix_counted_causes(ledger)
    _fix_rank_causes(ledger, run.coupled)
    # Look for a single slow step now: evening out the work would also remove one rank's outlier.
    once = one_slow_step(model, ledger.work, ledger.step_ms, thresholds)
    noise_ms = _fix_imbalance(ledger, predictions) if run.coupled else 0.0

    if "uneven_work" in ledger.budget:  # then the steps also differ from each other in their work
        change_ms = float(np.quantile(abs(np.diff(run.in_each_step(ledger.step_ms))), 0.25))
        thresholds = replace(thresholds, burst=max(thresholds.burst, 10 * change_ms))
    job_wide = JobWideCauses(model, ledger.work, ledger.step_ms, thresholds)
    for candidate in (*job_wide.candidates(), saves.candidate(run, thresholds)):
        assert isinstance(candidate.fix, np.ndarray)
        costly = run.per_step(candidate.fix) >= thresholds.cost
        ledger.charge(candidate, candidate.fix, finding=candidate.certain or costly)
    for phase in ASKED_FOR:
        ledger.budget[phase] = run.per_step(mean(run.phase_ms[phase], axis=0))
    ideal_ms = job_wide.ideal_ms() + noise_ms + _replay_bias_ms(model, thresholds)
    budget = {"ideal": ideal_ms} | {cause: ms for cause, ms in ledger.budget.items() if ms}
    budget["unexplained"] = run.per_step(mean(run.total_ms, axis=0)) - sum(budget.values())

    findings = [*ledger.findings.values(), *setup_costs.exposed_comm(model)]
    findings += between.find(run, thresholds)
    if pipeline:
        findings += setup_costs.pipeline_bubble(model, pipeline, predictions)
    findings += setup_costs.launch_bound(run, on_calls_ms)
    warnings, left_ms = [*run.warnings, *_warnings(model)], budget["unexplained"]
    if once and "uneven_work" not in budget:
        warnings, left_ms = [*warnings, once.warning], left_ms - once.ms / len(run.steps)
    # In a trace of one step, ranks differ by chance. If it has other findings, they are the better
    # lead, so the rest is not reported as unexplained.
    by_chance = run.traced and len(run.steps) == 1 and findings
    if left_ms - _extra_cpu_wait_ms(run) >= thresholds.unexplained and not by_chance:
        findings.append(unexplained_finding(job_wide, budget["unexplained"]))
    return Diagnosis(
        [*leak_findings, *costliest_first(findings)],
        warnings,
        Budget(budget, _ideal_parts(ledger, budget["ideal"])),
        pipeline.summary(predictions) if pipeline else None,
        leaking,
    )


def _fix_counted_causes(ledger: _Ledger) -> None:
    """Remove compiles and the experts' uneven load, which explain why a rank is late."""
    if compiles := recompiles.find(ledger.model, ledger.thresholds):
        ledger.charge(
            compiles.candidate, ledger.remove(compiles.candidate), finding=compiles.recurs
        )
    if load := experts.imbalance(ledger.model, ledger.work, ledger.thresholds):
        ledger.charge(load, ledger.remove(load))


def _fix_rank_causes(ledger: _Ledger, coupled: bool) -> None:
    """Remove the causes that single ranks have, the largest first, because it hides the others."""
    model, thresholds = ledger.model, ledger.thresholds
    collections, recurs = stalls.gc_pauses(model, thresholds)
    candidates = [collections, *stalls.data_waits(model, thresholds)]
    if coupled:
        candidates += LateRanks(model, ledger.work, thresholds).candidates()

    def size(candidate: Candidate) -> float:
        assert isinstance(candidate.fix, Fix)
        return model.run.per_step(max_over_ranks(np.asarray(sum(candidate.fix.saved_ms.values()))))

    for candidate in sorted(filter(size, candidates), key=size, reverse=True):
        ledger.charge(
            candidate, ledger.remove(candidate), finding=recurs or candidate is not collections
        )


def _fix_imbalance(ledger: _Ledger, predictions: list[Prediction]) -> float:
    """Even out the ranks' and the stages' work, and return the gain that is below its threshold.

    Every job has that much unevenness, so it counts as part of the ideal step.
    """
    model, thresholds = ledger.model, ledger.thresholds
    run = model.run
    gained = ledger.remove(uneven := balance.uneven_work(model, ledger.work))
    # On CPUs, a rank that queues for a core is late by chance.
    queued = run.counts["cpu_wait_us"] / 1000
    gained_anyway = gained - (0 if run.on_device else max_over_ranks(queued) - mean(queued, axis=0))
    noise_ms = 0.0
    without_outliers = np.sort(run.in_each_step(gained_anyway))[: 1 - max(2, thresholds.min_steps)]
    if len(without_outliers) and without_outliers.mean() >= thresholds.uneven:
        ledger.charge(uneven, gained)
    else:
        noise_ms = float(np.clip(np.median(gained), 0, thresholds.uneven))
    if len(set(model.layout.stages)) > 1:
        gained = ledger.remove(stages := balance.stage_imbalance(model, ledger.work, predictions))
        if len(gained) >= thresholds.min_steps and run.per_step(gained) >= thresholds.steady / 2:
            ledger.charge(stages, gained)
        else:
            noise_ms += float(np.clip(np.median(gained), 0, thresholds.steady / 2))
    return noise_ms


def _replay_bias_ms(model: StepModel, thresholds: Thresholds) -> float:
    """Return the median of the real step less the replayed step, or 0 if that is large.

    The ideal step is replayed too, so this is added to it. A large gap stays unexplained.
    """
    miss = float(np.median(mean(model.run.ordinary_ms, axis=0) - model.replayed))
    return miss if miss < thresholds.unexplained else 0.0


def _extra_cpu_wait_ms(run: Run) -> float:
    """Return how much longer a CPU job queued for cores in its mean step than in a good step."""
    queued = run.in_each_step(max_over_ranks(run.counts["cpu_wait_us"])) / 1000
    return 0.0 if run.on_device else float(queued.mean() - np.quantile(queued, 0.25))


def _ideal_parts(ledger: _Ledger, ideal_ms: float) -> dict[str, float]:
    """Split the ideal step into work, the pipeline's bubble and transfers."""
    model, work = ledger.model, ledger.work
    piped = model.replay(work, bubble=False) if model.pipelined else ledger.step_ms
    bubble = float(np.median(model.run.in_each_step(ledger.step_ms - piped)))
    transfers = float(np.median(piped - model.replay(work, bubble=False, transfers=False)))
    # The bubble and the transfers grow with the work. A cause that all ranks share is still in this
    # replay, so scale both down to the ideal step.
    scale = min(1.0, ideal_ms / max(float(np.median(ledger.step_ms)), 1e-9))
    parts = {"pipeline_bubble": bubble * scale, "exposed_comm": transfers * scale}
    return {"work": ideal_ms - sum(parts.values()), **parts}


def _warnings(model: StepModel) -> Iterator[str]:
    run = model.run
    if ranks := [s.rank for s in run.starts if numa.is_unbound(s.gpu_node, s.cpu_nodes)]:
        advice = "Bind each rank to its GPU's node." if run.starts[0].loop else numa.ADVICE
        yield (
            f"Not bound to the GPU's NUMA node: {name_numbers('rank', ranks)}. Launches and copies "
            f"from another node are slower, and vary more. {advice}"
        )
    yield from setup_costs.blind_spots(model)
    if len(run.steps) < MIN_RECURRENCES and not run.traced:
        yield f"With fewer than {MIN_RECURRENCES} steps, a slow rank cannot be told from noise."
