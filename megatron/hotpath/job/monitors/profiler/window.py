"""Runs torch's profiler, or tells nsys to run, in exactly the steps that Megatron's flags name."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import record_function

from megatron.hotpath.base import console, cores
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops.profile import Profile
from megatron.hotpath.job.step import phases, ranges

# Without it, CUPTI stays attached after a profile, and is reported to cost 10 to 20% of each step.
_TEARDOWN = "TEARDOWN_CUPTI"


def why_it_would_stay_attached() -> str:
    """Return why a profile could slow the rest of this job, or "" if it could not."""
    if not torch.cuda.is_initialized() or torch.version.cuda is None:
        return ""
    if os.environ.get(_TEARDOWN, "1") != "1":
        return f"with its {_TEARDOWN}, the profiler would stay attached and slow it"
    if cores.release(torch.version.cuda) < (12, 6):  # there a teardown can crash CUDA graphs
        return "before CUDA 12.6, the profiler cannot be detached safely afterwards"
    return ""


@contextlib.contextmanager
def _detaching() -> Iterator[None]:
    before = os.environ.get(_TEARDOWN)
    os.environ.setdefault(_TEARDOWN, "1")
    try:
        yield
    finally:
        if before is None:
            del os.environ[_TEARDOWN]
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().query()  # CUPTI detaches in the next CUDA call


class Nsys:
    def __init__(self, wanted: Profile) -> None:
        self._shapes = wanted.shapes
        self._undo = contextlib.ExitStack()

    def prepare(self) -> None:
        pass

    def start(self) -> None:
        cuda = torch.cuda
        cuda.check_error(cuda.cudart().cudaProfilerStart())
        self._undo.callback(lambda: cuda.check_error(cuda.cudart().cudaProfilerStop()))
        self._undo.enter_context(torch.autograd.profiler.emit_nvtx(record_shapes=self._shapes))

    def labels(self, phase: Phase) -> list[str]:
        return []  # nsys has the NVTX ranges

    def finish(self, steps: range) -> None:
        self._undo.close()


class Torch:
    def __init__(self, wanted: Profile) -> None:
        self._wanted = wanted
        self._rank = torch.distributed.get_rank()
        self._beside = Path(wanted.tensorboard_dir, "..") if wanted.tensorboard_dir else Path()
        self._profile: Any = None

    def prepare(self) -> None:
        """Start CUPTI. Call this a step early if possible: the first step under it is slow."""
        if self._profile is not None:
            return
        observer = None
        if self._wanted.chakra:
            path = self._file("chakra")
            observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
        self._profile = torch.profiler.profile(
            record_shapes=self._wanted.shapes,
            with_stack=self._wanted.stacks,
            execution_trace_observer=observer,
        )
        self._profile.prepare_trace()

    def start(self) -> None:
        self._profile.start_trace()

    def labels(self, phase: Phase) -> list[str]:
        step = [f"ProfilerStep#{phases.step - 1}"] if phase is Phase.ITERATION else []
        return [*step, phase.value]

    def finish(self, steps: range) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        if not steps:
            profile.start_trace()  # the only way out of the warm-up
        with _detaching() if self._wanted.folder else contextlib.nullcontext():
            profile.stop_trace()
        if profile.execution_trace_observer is not None:
            profile.execution_trace_observer.unregister_callback()
        if steps:
            self._export(profile, steps)

    def _file(self, folder: str) -> Path:
        (self._beside / folder).mkdir(parents=True, exist_ok=True)
        return (self._beside / folder).resolve() / f"rank-{self._rank}.json.gz"

    def _export(self, profile: Any, steps: range) -> None:
        wanted = self._wanted
        if wanted.folder:
            wanted.folder.mkdir(parents=True, exist_ok=True)
            return profile.export_chrome_trace(str(wanted.folder / f"rank-{self._rank}.json.gz"))
        if wanted.tensorboard_dir and wanted.inside_tensorboard_dir:
            folder = wanted.tensorboard_dir
            torch.profiler.tensorboard_trace_handler(folder)(profile)
        else:
            path = self._file("torch_profile")
            if steps.start > wanted.steps.start and path.exists():  # the window's earlier part
                path.rename(self._file(f"torch_profile_before_{steps.start - 1}"))
            profile.export_chrome_trace(str(path))
            folder = str(path.parent)
        if self._rank == min(wanted.ranks, default=0):
            console.warn(
                f"profiled iterations {steps[0]}-{steps[-1]}. "
                f"To read the trace: hotpath trace {shlex.quote(folder)}"
            )


class ProfileWindow(phases.Listener):
    order = phases.Order.PROFILING

    def __init__(self, wanted: Profile) -> None:
        self._profiler = Torch(wanted) if wanted.tool == "torch" else Nsys(wanted)
        self._steps = wanted.steps
        self._nvtx, self._is_a_capture = wanted.nvtx_ranges, wanted.folder is not None
        self._first: int | None = None  # set while capturing
        self._labels: list[list[Any]] = []
        self.lost = ""  # why there is no trace

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self._first is None and not self.lost:
            try:
                self._start_if_due()
            except RuntimeError as error:
                if not self._is_a_capture:  # a capture must never end the job
                    raise
                self.lost = f"could not start the profiler: {error}"
        if phase is Phase.ITERATION and self._steps.start - 1 <= phases.step < self._steps.stop:
            phases.watched[phases.step] = "profile"  # the step before them warms the profiler up
        names = [] if self._first is None else self._profiler.labels(phase)
        self._labels.append([record_function(name).__enter__() for name in names])

    def exit(self, phase: Phase) -> None:
        for label in reversed(self._labels.pop()):
            label.__exit__(None, None, None)
        if phase is Phase.ITERATION and phases.step == self._steps[-1]:
            self.close()

    def _start_if_due(self) -> None:
        if phases.step + 1 in self._steps or phases.step in self._steps:
            self._profiler.prepare()
        if phases.step in self._steps:
            torch.cuda.synchronize()  # or the step before would leave kernels in the trace
            self._profiler.start()
            self._first = phases.step
            self._switch_nvtx(True)

    def _switch_nvtx(self, on: bool) -> None:
        if self._nvtx:
            ranges.switch(on)

    def close(self) -> None:
        first, self._first = self._first, None
        if first is not None:
            self._switch_nvtx(False)
        try:
            self._profiler.finish(range(0) if first is None else range(first, phases.step + 1))
        except (OSError, RuntimeError) as error:  # must not end training, nor hide why it ended
            self.lost = f"lost its profile: {error}"
            console.warn(f"rank {torch.distributed.get_rank()} {self.lost}")


@contextlib.contextmanager
def profiling(wanted: Profile) -> Iterator[None]:
    with contextlib.closing(ProfileWindow(wanted)) as window, phases.listening(window):
        yield
