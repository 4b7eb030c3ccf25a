"""One rank's part in finding a NaN's origin, from the gate that saw it until the job stops.

The ranks meet once before the rerun and once after it, where Megatron has them meet too. No error
of ours may keep a rank from a meeting, since the others would wait for it.
"""

import contextlib
import importlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from msgspec.structs import replace

from megatron.hotpath.base import console, redaction
from megatron.hotpath.base.text import one_line
from megatron.hotpath.formats.nan import LoggedStep, Origin, Sighting
from megatron.hotpath.job.loops import Loop
from megatron.hotpath.job.monitors.nan import batches, history
from megatron.hotpath.job.monitors.nan.model import Model
from megatron.hotpath.job.monitors.nan.tracer import Tracer
from megatron.hotpath.job.monitors.watchdog import patch as watchdog
from megatron.hotpath.job.step import phases
from megatron.hotpath.job.step.check_queue import Rejection, Rerun
from megatron.hotpath.liveness import nan_account, nan_origin

READ_SECONDS = 30  # for the parameters, and again for the samples
TRACE_SECONDS = 120  # after this, the rerun goes on without the hooks


class _Report(NamedTuple):
    sighting: Sighting
    history: list[LoggedStep]


def _store(origin: Origin | None) -> None:
    if watchdog.current:
        watchdog.current.heartbeat.nan = origin


def _announce(origin: Origin) -> None:
    account = nan_account.of(origin)
    rank = "" if account.rank is None else f" on rank {account.rank}"
    where = f", at {account.where}" if account.where else ""
    step = f" in step {origin.step}" if origin.step else ""
    console.warn(one_line(f"NaN or Inf{step}{rank}{where}. {account.evidence}"))
    console.warn(f"What to do: {account.advice}")


def _logged_steps(rows: list[history.Logged]) -> list[LoggedStep]:
    def finite(number: float | None) -> float | None:
        return number if number is not None and math.isfinite(number) else None

    return [LoggedStep(row.step, *map(finite, row[1:4])) for row in rows]


def _obstacle(model: Model) -> str:
    """Return why hooks cannot follow this model's passes, or "" if they can."""
    config = next((c for each in model.modules if (c := getattr(each.value, "config", None))), None)
    if getattr(config, "cuda_graph_impl", "none") != "none":
        return "the model runs in CUDA graphs"
    if getattr(config, "overlap_moe_expert_parallel_comm", False):
        return "the schedule overlaps forward with backward"
    return ""


class Investigation:
    """Is the gate's `Investigator`: see step/check_queue.py."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._first_step = loop, loop.steps_done() + 1
        self._tracer: Tracer | None = None
        self._undo = contextlib.ExitStack()

    def begin(self, rejection: Rejection | None, iterators: list[Any], rerun: Rerun) -> bool:
        self._rerun, self._is_rerun = rerun, False
        self._own = own = Sighting(dist.get_rank() if dist.is_initialized() else 0)
        self._history: list[LoggedStep] = []
        if rejection:
            own.check = redaction.without_own_secrets(str(rejection.message))
            own.check_number = rejection.number
        model, replays = None, []
        with self._surviving():
            model = self._look_at_the_first_run(iterators)
            own.untraced = _obstacle(model)
            if rerun is Rerun.OURS and not own.untraced:
                replays = self._read_again(iterators)
        reports = self._meet()
        sightings = [each.sighting for each in reports]
        can_trace = not any(each.untraced for each in sightings)
        if rerun is Rerun.OURS and not any(each.samples for each in sightings):
            can_trace, own.untraced = False, own.untraced or "no rank can read its batches again"
        self._is_rerun = rerun in (Rerun.MEGATRONS, Rerun.RESUMED) or (
            can_trace and rerun is not Rerun.OVER
        )
        with self._surviving():
            # The rerun could crash or hang, and the NaN would still be the first cause.
            _store(self._decide(reports, rerun=False))
        if can_trace and self._is_rerun:
            for iterator, saved in replays:
                iterator.saved_microbatches = saved
                iterator.rewind()
                self._undo.callback(iterator.advance)
            with self._surviving():
                assert model is not None
                self._tracer = Tracer(model, time.monotonic() + TRACE_SECONDS)
                self._undo.callback(self._tracer.detach)
                self._tracer.attach()
        return self._is_rerun

    def finish(self, *, repeated: bool, stops: bool) -> None:
        tracer, own = self._tracer, self._own
        with self._surviving():
            self.close()
        if not stops:
            return _store(None)
        own.repeated = repeated
        if tracer:
            own.birth = tracer.birth
            unseen = "" if tracer.passes else "the schedule does not call Megatron's forward_step"
            own.untraced = own.untraced or ("" if own.birth else tracer.gave_up or unseen)
        reports = self._meet()
        with self._surviving():
            _store(origin := self._decide(reports, rerun=self._is_rerun))
            if own.rank in (0, *origin.ranks[:1]):
                _announce(origin)

    def look_at_the_log(self) -> None:
        """Report a job that has trained on with a NaN to its end, because its checks were off."""
        with contextlib.suppress(Exception):  # the job has done its work, and must end as it would
            rows = history.read(phases.step)
            if rows and rows[-1].spoiled_the_weights:
                first = next(row.step for row in rows if row.spoiled_the_weights)
                if first == rows[0].step > self._first_step:  # it may be older than the rows
                    first = 0
                _store(origin := Origin(first, "log", history=_logged_steps(rows)))
                if dist.get_rank() == 0:
                    _announce(origin)

    def close(self) -> None:
        self._tracer = None
        self._undo.close()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = f"hotpath raised {type(error).__name__} on rank {self._own.rank}"
            self._own.untraced = self._own.untraced or why
            with contextlib.suppress(OSError, ValueError):
                console.warn(f"rank {self._own.rank} cannot look for the NaN's origin: {error!r}")

    def _look_at_the_first_run(self, iterators: list[Any]) -> Model:
        """Note the gradients, which a rerun will zero, and all else that needs no rerun."""
        own, deadline = self._own, time.monotonic() + READ_SECONDS
        state = importlib.import_module("megatron.core.parallel_state")
        own.stage = state.get_pipeline_model_parallel_rank()
        own.replica = state.get_data_parallel_rank()
        own.shares_experts = state.get_expert_model_parallel_world_size() > 1
        model = Model(self._loop.model(), own.stage, state.get_pipeline_model_parallel_world_size())
        if self._rerun is not Rerun.RESUMED:
            own.gradients, own.largest_gradient = model.scan_gradients(deadline)
        own.weights = model.bad_weights(deadline)
        self._history = _logged_steps(history.read(phases.step - 1))
        calculator = importlib.import_module("megatron.core.num_microbatches_calculator")
        self._microbatches = calculator.get_num_microbatches()
        with contextlib.suppress(AttributeError):  # a loader or a sampler that we do not know
            own.samples = next(filter(None, map(self._indices, iterators)), [])
        return model

    def _indices(self, iterator: Any) -> list[list[int]]:
        return batches.indices(iterator, self._microbatches)

    def _read_again(self, iterators: list[Any]) -> list[tuple[Any, list[Any]]]:
        """Return each iterator with its batches, which Megatron keeps only if reruns are on."""
        replays = []
        for iterator in iterators:
            samples = self._own.samples and self._indices(iterator)
            seconds = READ_SECONDS / len(iterators)
            if not (saved := samples and batches.read_again(iterator, samples, seconds)):
                self._own.untraced = "reruns are disabled, and its batches cannot be read again"
                return []
            replays.append((iterator, saved))
        return replays

    def _meet(self) -> list[_Report]:
        # One history is enough, and only the last stage has the losses.
        is_last = not dist.is_initialized() or self._own.rank == dist.get_world_size() - 1
        own = _Report(self._own, self._history if is_last else [])
        if not dist.is_initialized():
            return [own]
        reports = [own] * dist.get_world_size()
        dist.all_gather_object(reports, own)
        return reports

    def _decide(self, reports: list[_Report], *, rerun: bool) -> Origin:
        origin = nan_origin.decide(phases.step, [each.sighting for each in reports], rerun=rerun)
        return replace(
            origin,
            exact=self._rerun is not Rerun.OURS,
            resumed=self._rerun is Rerun.RESUMED,
            history=reports[-1].history,
        )
