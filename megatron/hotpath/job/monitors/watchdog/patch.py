"""The `watchdog` patch: runs the watchdog from Megatron's start-up until the process exits."""

import atexit
import contextlib
import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from megatron.hotpath.base import console, launcher, settings
from megatron.hotpath.base.wrapping import shadowed
from megatron.hotpath.engine import Call, Patch, Swap, banner
from megatron.hotpath.job.loops import CORE, Loop, for_each_loop, is_in_pretrain
from megatron.hotpath.job.monitors.record.patch import gpu_position
from megatron.hotpath.job.monitors.watchdog import gloo_transfers
from megatron.hotpath.job.step import graph_capture
from megatron.hotpath.job.step.raised import is_an_error

if TYPE_CHECKING:
    from megatron.hotpath.job.monitors.watchdog.watchdog import Watchdog

type Setting = Callable[[str, str], Any]  # takes a section and a name

current: "Watchdog | None" = None
on_start: list[Callable[["Watchdog"], None]] = []  # called before its threads start

_ending: Any = "exit"  # how the job will have ended, unless it raises


class _Place(NamedTuple):
    rank: int
    world_size: int


def _rank_and_world_size() -> _Place | None:
    if dist.is_initialized():
        return _Place(dist.get_rank(), dist.get_world_size())
    for names in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")):
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return _Place(int(rank), int(size))
    return None


def _timeout_seconds(setting: Setting) -> float | None:
    minutes = setting("dist", "distributed_timeout_minutes") or 0
    return max(60 * minutes, setting("dist", "distributed_timeout_seconds_after_init") or 0) or None


def _start(setting: Setting) -> None:
    """Start the watchdog as soon as its folder and its rank are known."""
    global current
    directory = settings.current.record_dir(setting("logger", "tensorboard_dir"))
    given = settings.current.hang_seconds
    skips_training = bool(setting("validation", "skip_train") or setting("train", "skip_train"))
    expects_index_cache = bool(
        setting("dataset", "fast_cache_load") or setting("dataset", "dataloader_fast_cache_load")
    )
    if current:  # it may have started before Megatron had parsed its flags
        current.heartbeat.timeout_seconds = given or _timeout_seconds(setting)
        current.heartbeat.skips_training = skips_training
        current.heartbeat.expects_index_cache = expects_index_cache
    if current or directory is None or (place := _rank_and_world_size()) is None:
        return
    try:  # these need msgspec and psutil, and a job can train without them
        from megatron.hotpath.formats import pulse
        from megatron.hotpath.job.monitors.watchdog import flight_recorder
        from megatron.hotpath.job.monitors.watchdog.watchdog import LEAST_LIMIT_SECONDS, Watchdog
    except (ImportError, OSError) as error:
        return banner.fault("watchdog", str(error))
    flight_recorder.turn_on()
    fixed = pulse.Heartbeat(
        attempt=launcher.attempt_name(),
        rank=place.rank,
        world_size=place.world_size,
        hostname=socket.gethostname(),
        pid=os.getpid(),
        started=time.time(),
        time=time.time(),
        limit_seconds=LEAST_LIMIT_SECONDS,
        limit_given=given is not None,
        timeout_seconds=given or _timeout_seconds(setting),
        skips_training=skips_training,
        expects_index_cache=expects_index_cache,
        loop="" if is_in_pretrain() else CORE.framework,
        in_ray=launcher.in_ray_worker(),
    )
    current = Watchdog(directory.absolute(), fixed, gpu_position)
    for callback in on_start:
        callback(current)
    current.start()
    atexit.register(_stop)


def _exit_code(leaving: SystemExit) -> int | None:
    return (leaving.code if isinstance(leaving.code, int) else 1) if leaving.code else None


def _stop() -> None:
    global current, _ending
    watchdog, current = current, None
    atexit.unregister(_stop)
    if watchdog is None or watchdog.heartbeat.pid != os.getpid():  # a forked child is ending
        return
    error = getattr(sys, "last_exc", None) or sys.exception()
    if isinstance(error, KeyboardInterrupt):
        _ending = "signal"
    elif is_an_error(error):
        watchdog.progress.note_error(error)
        _ending = "exception"
    elif isinstance(leaving := CORE.exit_request, SystemExit) and watchdog.heartbeat.loop:
        watchdog.heartbeat.exit_code = _exit_code(leaving)
    watchdog.heartbeat.ending, _ending = _ending, "exit"
    watchdog.close()


@contextlib.contextmanager
def _initializing(loop: Loop, call: Call) -> Iterator[None]:
    if call.arguments.get("allow_no_cuda"):  # one of upstream's tools, and not a job
        yield
        return
    setting = functools.partial(loop.setting_at_start, call.arguments)
    if not launcher.in_ray_worker():  # there, the groups must exist before the folder is known
        _start(setting)
    yield
    _start(setting)  # Core 0.17 parses its flags inside that call


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    global _ending
    _start(loop.setting)
    if (watchdog := current) is None:
        tensorboard_dir = loop.setting("logger", "tensorboard_dir")
        if settings.current.hang_seconds and not settings.current.record_dir(tensorboard_dir):
            console.say("warning: --hotpath-hang-seconds needs --hotpath-dir or --tensorboard-dir")
        yield
        return
    state = sys.modules["megatron.core.parallel_state"]
    if state.model_parallel_is_initialized():
        watchdog.heartbeat.stage = state.get_pipeline_model_parallel_rank()
    watchdog.heartbeat.loop, watchdog.heartbeat.outside = loop.framework, False
    _ending = "finished"  # unless the loop raises or gets a signal
    try:
        with _in_a_loop_on_core(watchdog) if loop is CORE else contextlib.nullcontext():
            yield
    except SystemExit as leaving:
        if leaving.code:
            _ending = "exit"
            watchdog.heartbeat.exit_code = _exit_code(leaving)
        raise
    except BaseException as error:
        if is_an_error(error):
            watchdog.progress.note_error(error)
            _ending = "exception"
        raise
    finally:
        if _ending != "finished":
            from megatron.hotpath.job.monitors.watchdog import failed_checks  # it needs msgspec

            failed_checks.note(watchdog.heartbeat, watchdog.progress)
        watchdog.progress.leave_the_loop()


@contextlib.contextmanager
def _in_a_loop_on_core(watchdog: "Watchdog") -> Iterator[None]:
    """Watch a loop that lasts until the process exits, and whose errors may never get that far."""
    global _ending
    progress, stock_hook = watchdog.progress, threading.excepthook

    def note_error(raised: threading.ExceptHookArgs) -> None:
        if threading.get_ident() == progress.thread:
            progress.note_error(raised.exc_value)
        stock_hook(raised)

    progress.enter_a_loop_on_core(CORE.ready_seconds)
    with shadowed(threading, "excepthook", note_error):
        yield
    if progress.failure:  # its last call raised, on another thread or in a task of Ray's
        _ending = "exception"
    elif watchdog.heartbeat.in_ray:  # Ray ends a worker whether or not the driver has finished
        _ending = "exit"


@contextlib.contextmanager
def _noting_signals(loop: Loop, call: Call) -> Iterator[None]:
    global _ending
    yield
    if any(call.result):
        _ending = "signal"


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        loop.hook("initialize", _initializing, provides="hangs in start-up"),
        loop.hook("signals_received", _noting_signals, provides="noting an exit by signal"),
        loop.while_training(_training),
    )


PATCH = Patch(
    name="watchdog",
    reason="Says which rank has hung a job, and takes requests from `hotpath capture`.",
    swaps=(
        *gloo_transfers.SWAPS,
        *graph_capture.swaps(),
        *for_each_loop(_loop_swaps),
        CORE.hook("initialize", _initializing, provides="hangs in start-up"),
        CORE.while_training(_training),
    ),
    requires=("phases",),
    asked_by=("--hotpath-hang-seconds", "--hotpath-dir"),
    needs_loop=True,
    on_uninstall=_stop,
)
