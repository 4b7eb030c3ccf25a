"""Predicts what a pipeline would gain from more microbatches, virtual stages or a moved layer."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from megatron.hotpath.analysis.grids import Grid
from megatron.hotpath.analysis.model import pipeline
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.schedule import Schedule

_LATEST_STEPS = 50


@dataclass(frozen=True)
class Prediction:
    change: Literal["microbatches", "virtual_stages", "move_layer"]
    gain_ms: float  # for the number of tokens that a step has now
    how: str
    to_stage: int | None = None  # the stage that would get a layer


@dataclass(frozen=True)
class Stage:
    stage: int
    layers: int | None
    busy_ms: float
    idle_ms: float  # waiting for other stages, from the first pass to the last


class TimedPass(NamedTuple):
    stage: int
    chunk: int
    microbatch: int
    backward: bool
    begin_ms: float
    end_ms: float


@dataclass(frozen=True)
class PipelineSummary:
    schedule: Schedule
    stages: list[Stage]
    predictions: list[Prediction]
    median_step: int  # the number of the step whose pipeline has the median length
    median_passes: list[TimedPass]  # the replay of that step's slowest lane


class PipelineAnalysis:
    """Replays the latest steps of a pipelined job, as recorded and with changes."""

    def __init__(self, model: StepModel) -> None:
        batch, piece = model.run.batches[-1], slice(-_LATEST_STEPS, None)
        self._model, self._columns = model, batch.columns[piece]
        self.schedule, self.ms = batch.schedule, model.passes(model.work, batch, piece)
        self._setup = setup_of(model.run)
        self.hop_ms = model.hop_ms[self._columns]
        self.lengths = pipeline.length(self.schedule, self.ms, self.hop_ms)  # by lane and step
        layers = {start.stage: start.layers for start in model.run.starts}
        busy = self.ms.sum(axis=(0, 1)).mean(axis=(1, 2))
        self.stages = [
            Stage(stage, layers.get(stage), float(ms), float(self.lengths.mean() - ms))
            for stage, ms in enumerate(busy)
        ]

    def predictions(self) -> list[Prediction]:
        """Return the changes that fit the job and would shorten its step, the best first."""
        now = self._step_ms(self.schedule, self.ms)
        found = [self._microbatches(now), self._virtual_stages(now), self._move_layer(now)]
        gaining = [each for each in found if each and each.gain_ms > 0]
        return sorted(gaining, key=lambda each: -each.gain_ms)

    def summary(self, predictions: list[Prediction]) -> PipelineSummary:
        column = np.argsort(self.lengths.max(axis=0))[len(self._columns) // 2]
        ms = self.ms[..., self.lengths[:, column].argmax(), column]
        passes = []
        for this, end in pipeline.ends(self.schedule, ms, float(self.hop_ms[column])):
            backward, place, stage = this
            chunk, microbatch = divmod(place, self.schedule.microbatches)
            begin = float(end - ms[this])
            passes.append(TimedPass(stage, chunk, microbatch, bool(backward), begin, float(end)))
        step = self._model.run.steps[self._columns[column]]
        return PipelineSummary(self.schedule, self.stages, predictions, step, passes)

    def _step_ms(self, schedule: Schedule, ms: Grid) -> float:
        model, lanes = self._model, pipeline.length(schedule, ms, self.hop_ms)
        step_ms = model.step_from_lanes(lanes, model.work, self._columns)
        return float(np.median(step_ms + model.transfer_ms[self._columns]))

    def _by_chunk(self) -> Grid:
        return self.ms.reshape(2, self.schedule.chunks, -1, *self.ms.shape[2:])

    def _microbatches(self, now: float) -> Prediction | None:
        if not table.LARGER_BATCH.fits(self._setup):
            return None
        twice = self.schedule._replace(microbatches=2 * self.schedule.microbatches)
        ms = np.concatenate([self._by_chunk()] * 2, axis=2).reshape(2, -1, *self.ms.shape[2:])
        batch_size = self._setup.name("global_batch_size") or "the batch's size"
        how = f"{twice.microbatches} microbatches, by doubling {batch_size}"
        return Prediction("microbatches", now - self._step_ms(twice, ms) / 2, how)

    def _virtual_stages(self, now: float) -> Prediction | None:
        twice = self.schedule._replace(chunks=2 * self.schedule.chunks)
        divisible = all((stage.layers or 0) % twice.chunks == 0 for stage in self.stages)
        if not divisible or twice.microbatches % twice.stages or not pipeline.can_run(twice):
            return None
        if not table.VIRTUAL_STAGES.fits(self._setup):
            return None
        ms = np.repeat(self._by_chunk() / 2, 2, axis=1).reshape(2, -1, *self.ms.shape[2:])
        how = table.VIRTUAL_STAGES.spelled(self._setup)
        return Prediction("virtual_stages", now - self._step_ms(twice, ms), how)

    def _move_layer(self, now: float) -> Prediction | None:
        """Predict the gain from moving one layer from the busiest stage to the least busy.

        A layer's time is taken from the stage with the least time per layer, since that stage does
        least besides its layers.
        """
        heavy, light = (pick(self.stages, key=lambda s: s.busy_ms) for pick in (max, min))
        if heavy is light or not heavy.layers:
            return None
        plain = min((s for s in self.stages if s.layers), key=lambda s: s.busy_ms / (s.layers or 1))
        layer = self.ms[:, :, plain.stage].mean(axis=1, keepdims=True) / (plain.layers or 1)
        ms = self.ms.copy()
        ms[:, :, heavy.stage] -= layer
        ms[:, :, light.stage] += layer
        how = f"one layer moved from stage {heavy.stage} to stage {light.stage}"
        gain_ms = now - self._step_ms(self.schedule, ms.clip(0))
        return Prediction("move_layer", gain_ms, how, light.stage)
