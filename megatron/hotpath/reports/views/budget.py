"""The budget and the replayed pipeline, which `hotpath report` and `hotpath trace` both show."""

from typing import Any

from megatron.hotpath.analysis.diagnosis.diagnose import Budget
from megatron.hotpath.analysis.model.predictions import PipelineSummary
from megatron.hotpath.reports import Shares, Table, Tracks
from megatron.hotpath.reports.document import Cell, TrackSpan

_IDEAL_PARTS = {"pipeline_bubble": "pipeline bubble", "exposed_comm": "transfers"}
# A part of the ideal step, or a cause, gets a row if it is more than this share of the step.
_SMALLEST_PART, _SMALLEST_CAUSE = 0.005, 0.0005


def table(budget: Budget) -> Table:
    step_ms = budget.mean_step_ms
    rows: list[list[Cell]] = [["ideal step", budget.ms["ideal"], budget.percent["ideal"]]]
    for key, name in _IDEAL_PARTS.items():
        if (ms := budget.ideal_parts[key]) > _SMALLEST_PART * step_ms:
            rows.append([f"  of which {name}", ms, budget.percent_of_step(ms)])
    for name, ms in budget.ms.items():
        if name == "unexplained" or (name != "ideal" and ms > _SMALLEST_CAUSE * step_ms):
            rows.append([name, ms, budget.percent[name]])
    rows.append(["step", step_ms, budget.percent_of_step(step_ms)])
    return Table("Where the mean step goes", ["", "ms", "%"], rows)


def bar(budget: Budget) -> Shares:
    return Shares("The budget of the mean step", budget.ms, budget.percent)


def pipeline_tables(pipeline: PipelineSummary | None) -> list[Table]:
    if pipeline is None:
        return []
    return [
        Table(
            "Pipeline stages, in the latest steps",
            ["Stage", "Layers", "Busy ms", "Idle ms"],
            [[s.stage, s.layers, s.busy_ms, s.idle_ms] for s in pipeline.stages],
        ),
        Table(
            "What the replay predicts",
            ["With", "ms less for the same tokens"],
            [[each.how, each.gain_ms] for each in pipeline.predictions],
        ),
    ]


def pipeline_tracks(pipeline: PipelineSummary | None) -> Tracks | None:
    if pipeline is None:
        return None
    schedule = pipeline.schedule
    rows: dict[str, list[TrackSpan]] = {f"stage {stage}": [] for stage in range(schedule.stages)}
    for each in pipeline.median_passes:
        kind = "backward" if each.backward else "forward"
        label = f"{kind} of microbatch {each.microbatch}"
        if schedule.chunks > 1:
            label += f", chunk {each.chunk}"
        rows[f"stage {each.stage}"].append(TrackSpan(each.begin_ms, each.end_ms, kind, label))
    title = f"The pipeline in step {pipeline.median_step}, replayed"
    return Tracks(title, rows, "The gaps are the bubble.")


def pipeline_json(pipeline: PipelineSummary | None) -> dict[str, Any]:
    if pipeline is None:
        return {"stages": [], "predictions": []}
    return {"stages": pipeline.stages, "predictions": pipeline.predictions}
