"""Runs torch's profiler, or tells nsys to run, in exactly the steps that Megatron's flags name."""

import contextlib
import importlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import record_function

from megatron.hotpath.base import console
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import phases, ranges


def window(args: Any) -> range:
    """In the log's numbers: Megatron's flags count from 0, and leave out the end."""
    return range(args.profile_step_start + 1, args.profile_step_end + 1)


class Nsys:
    def __init__(self, args: Any) -> None:
        self._shapes = getattr(args, "record_shapes", True)  # not a choice before Core 0.18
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
    def __init__(self, args: Any) -> None:
        self._args = args
        self._rank = torch.distributed.get_rank()
        self._beside = Path(args.tensorboard_dir, "..") if args.tensorboard_dir else Path()
        self._profile: Any = None

    def prepare(self) -> None:
        """A step early where there is one, since the first step under CUPTI is slow."""
        if self._profile is not None:
            return
        args, observer = self._args, None
        if getattr(args, "pytorch_profiler_collect_chakra", False):
            path = self._file("chakra")
            observer = torch.profiler.ExecutionTraceObserver().register_callback(str(path))
        self._profile = torch.profiler.profile(  # before Core 0.17, both are always on
            record_shapes=getattr(args, "pytorch_profiler_collect_shapes", True),
            with_stack=getattr(args, "pytorch_profiler_collect_callstack", True),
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
        profile.stop_trace()
        if profile.execution_trace_observer is not None:
            profile.execution_trace_observer.unregister_callback()
        if steps:
            self._export(profile, steps)

    def _file(self, folder: str) -> Path:
        (self._beside / folder).mkdir(parents=True, exist_ok=True)
        return (self._beside / folder).resolve() / f"rank-{self._rank}.json.gz"

    def _export(self, profile: Any, steps: range) -> None:
        args = self._args
        if args.tensorboard_dir and not hasattr(args, "pytorch_profiler_collect_callstack"):
            folder = args.tensorboard_dir  # where Core 0.16 puts it
            torch.profiler.tensorboard_trace_handler(folder)(profile)
        else:
            path = self._file("torch_profile")
            if steps.start > window(args).start and path.exists():  # the window's earlier part
                path.rename(self._file(f"torch_profile_before_{steps.start - 1}"))
            profile.export_chrome_trace(str(path))
            folder = str(path.parent)
        if self._rank == min(args.profile_ranks, default=0):
            console.warn(
                f"profiled iterations {steps[0]}-{steps[-1]}. "
                f"To read the trace: hotpath trace {shlex.quote(folder)}"
            )


class ProfileWindow(phases.Listener):
    """Must be the first listener, so that the others' ranges lie inside the capture."""

    def __init__(self, args: Any) -> None:
        self._profiler = Torch(args) if args.use_pytorch_profiler else Nsys(args)
        self._steps = window(args)
        self._nvtx = getattr(args, "nvtx_ranges", False)
        self._first: int | None = None  # set while capturing
        self._labels: list[list[Any]] = []

    def enter(self, phase: Phase) -> None:
        if phase is Phase.ITERATION and self._first is None:
            if phases.step + 1 in self._steps or phases.step in self._steps:
                self._profiler.prepare()
            if phases.step in self._steps:
                torch.cuda.synchronize()  # or the step before would leave kernels in the trace
                self._profiler.start()
                self._first = phases.step
                self.switch_nvtx(True)
        names = [] if self._first is None else self._profiler.labels(phase)
        self._labels.append([record_function(name).__enter__() for name in names])

    def exit(self, phase: Phase) -> None:
        for label in reversed(self._labels.pop()):
            label.__exit__(None, None, None)
        if phase is Phase.ITERATION and phases.step == self._steps[-1]:
            self.close()

    def switch_nvtx(self, on: bool) -> None:
        if self._nvtx:
            importlib.import_module(ranges.SWITCH_MODULE).configure_nvtx_profiling(on)

    def close(self) -> None:
        first, self._first = self._first, None
        if first is not None:
            self.switch_nvtx(False)
        try:
            self._profiler.finish(range(0) if first is None else range(first, phases.step + 1))
        except (OSError, RuntimeError) as error:  # must not end training, nor hide why it ended
            console.warn(f"rank {torch.distributed.get_rank()} lost its profile: {error}")


@contextlib.contextmanager
def profiling(args: Any) -> Iterator[None]:
    listener = ProfileWindow(args)
    listener.switch_nvtx(ranges.enabled())  # the ranges' listener joins now, and so behind ours
    phases.listeners.insert(0, listener)
    try:
        yield
    finally:
        phases.listeners.remove(listener)
        listener.close()
