"""Runs the watchdog from the beginning of Megatron's start-up until the process exits."""

import atexit
import contextlib
import functools
import inspect
import os
import socket
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from megatron.hotpath.base import console, launcher, settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.common import banner, loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.patches import step_record
from megatron.hotpath.job.recording import modules
from megatron.hotpath.job.step import phases

if TYPE_CHECKING:
    from megatron.hotpath.formats.request import Request
    from megatron.hotpath.job.recording.watch.captures import Captures
    from megatron.hotpath.job.recording.watch.watchdog import Watchdog

_watchdog: "Watchdog | None" = None
_captures: "Captures | None" = None
_ending: Any = "exit"  # how it will have ended, if no exception comes


def _place() -> tuple[int, int] | None:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    for names in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")):
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return None


def _start(tensorboard_dir: str | None) -> None:
    global _watchdog, _captures
    directory = settings.current.record_dir(tensorboard_dir)
    if _watchdog or directory is None or (place := _place()) is None:
        return
    try:  # only now, since a job can train without msgspec and psutil
        from megatron.hotpath.formats import pulse
        from megatron.hotpath.job.recording.watch import calls
        from megatron.hotpath.job.recording.watch.captures import Captures
        from megatron.hotpath.job.recording.watch.watchdog import LEAST_LIMIT_SECONDS, Watchdog
    except (ImportError, OSError) as error:
        return banner.fault("watchdog", str(error))
    calls.turn_the_recorder_on()
    given = settings.current.hang_seconds
    fixed = pulse.Pulse(
        attempt=launcher.attempt_name(),
        rank=place[0],
        world_size=place[1],
        hostname=socket.gethostname(),
        pid=os.getpid(),
        started=time.time(),
        time=time.time(),
        limit_seconds=given or LEAST_LIMIT_SECONDS,
        limit_given=given is not None,
    )
    _watchdog = Watchdog(directory.absolute(), fixed, step_record.stream)
    _captures = Captures(_watchdog, _conflict, _model)
    _watchdog.start()
    atexit.register(stop)


def stop() -> None:
    global _watchdog, _ending
    watchdog, _watchdog = _watchdog, None
    atexit.unregister(stop)
    if watchdog is None or watchdog.pulse.pid != os.getpid():  # a forked child is ending
        return
    error = getattr(sys, "last_exc", None) or sys.exception()
    if isinstance(error, KeyboardInterrupt):
        _ending = "signal"
    elif isinstance(error, Exception):
        watchdog.progress.note(error)
        _ending = "exception"
    watchdog.pulse.ending, _ending = _ending, "exit"
    watchdog.close()


def _model() -> list[Any]:
    return loop.running.model() if loop.running else []


def _conflict(asked: "Request") -> str:
    if loop.running is None:
        return "it is not in a training loop that hotpath knows"
    profile, audited = loop.running.profile(), settings.current.audit_steps or range(0)
    if asked.kind == "profile" and profile.tool == "nsys" and profile.on_this_rank:
        return "it may be running under Nsight Systems, which allows no second profiler"
    if asked.kind == "profile" and torch.autograd._profiler_enabled():
        return "a profiler is running in it already"
    if asked.kind == "modules" and (why := modules.obstacle(_model())):
        return why
    # Each starts a step early.
    steps = range(asked.first_step - 1, asked.first_step + asked.steps + 1)
    if any(step in audited or (profile.on_this_rank and step in profile.steps) for step in steps):
        return "its flags ask for an audit or a profile in those steps"
    last = loop.running.setting("train", "train_iters")
    return f"it ends at step {last}" if last and asked.first_step > last else ""


@contextlib.contextmanager
def _training(host: Host) -> Iterator[None]:
    global _ending
    _start(tensorboard_dir := host.setting("logger", "tensorboard_dir"))
    if _watchdog is None or _captures is None:
        if settings.current.hang_seconds and not settings.current.record_dir(tensorboard_dir):
            console.say("warning: --hotpath-hang-seconds needs --hotpath-dir or --tensorboard-dir")
        yield
        return
    state = sys.modules["megatron.core.parallel_state"]
    if state.model_parallel_is_initialized():
        _watchdog.pulse.stage = state.get_pipeline_model_parallel_rank()
    watchdog, _ending = _watchdog, "finished"  # unless one of the following comes
    try:
        with phases.heard_by(_captures), contextlib.closing(_captures):
            yield
    except SystemExit as leaving:
        if leaving.code:
            _ending = "exit"
            watchdog.pulse.exit_code = leaving.code if isinstance(leaving.code, int) else 1
        raise
    except Exception as error:
        watchdog.progress.note(error)
        _ending = "exception"
        raise
    finally:
        watchdog.progress.leave_the_loop()


def _signals(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def signals_received(self: Any) -> Any:
        global _ending
        received = original(self)
        _ending = "signal" if any(received) else _ending
        return received

    return signals_received


def swaps(host: Host) -> tuple[Swap, ...]:
    def replace(original: Function, module: ModuleType) -> Function:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def initialize_megatron(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            if arguments.get("allow_no_cuda"):  # one of upstream's tools
                return original(*args, **kwargs)
            _start(host.tensorboard_dir_at_start(arguments))
            result = original(*args, **kwargs)
            _start(host.tensorboard_dir_at_start(arguments))  # Core 0.17 parses its flags in there
            return result

        return initialize_megatron

    return (
        Swap(host.functions.initialize, replace, provides="hangs in start-up"),
        loop.around_training(host, _training),
        Swap(host.functions.signals_received, _signals, provides="noting an exit by signal"),
    )
