"""Stand-ins for `torch.cuda`'s devices, streams, events and memory figures."""

import collections
import contextlib
import time
from types import SimpleNamespace
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.step import frames
from megatron.hotpath.job.step.device import CPU_AS_DEVICE


def stand_in(target: str, value: Any) -> Swap:
    return Swap(target, lambda original: value, optional=True, aliases=False)


class HostEvent:
    """An event that reads the clock, since work on a CPU is finished when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "HostEvent") -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


class Stream(contextlib.nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: HostEvent | None = None) -> HostEvent:
        event = event or HostEvent()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, other: Any = None) -> None:
        pass

    wait_stream = wait_event = synchronize


def _only_for(asker: str | tuple[str, ...], target: str, answer: Any) -> Swap:
    """Give this answer only to the modules `asker`. The rest of torch must see no GPU."""

    def replace(original: Function) -> Function:
        def ask(*args: Any, **kwargs: Any) -> Any:
            caller = frames.direct_caller()
            return answer if caller.startswith(asker) else original(*args, **kwargs)

        return ask

    return Swap(target, replace, optional=True, aliases=False)


def _always(answer: Any) -> Function:
    return lambda *args, **kwargs: answer


_ANSWERS: dict[str, Any] = {
    "current_device": CPU_AS_DEVICE,  # it ends up in `device=` arguments
    "set_device": None,
    "synchronize": None,
    "empty_cache": None,
    "set_stream": None,
    "check_error": None,
    "current_stream": Stream(),
    "default_stream": Stream(),
    "stream": contextlib.nullcontext(),
    "is_current_stream_capturing": False,
    "get_device_name": "cpu",
    "get_device_capability": (0, 0),
    "get_device_properties": SimpleNamespace(name="cpu", major=0, minor=0, total_memory=0),
    "memory_stats": collections.defaultdict(int),
    "memory_allocated": 0,
    "memory_reserved": 0,
    "max_memory_allocated": 0,
    "max_memory_reserved": 0,
    "device_memory_used": 0,
    "cudart": SimpleNamespace(cudaProfilerStart=_always(0), cudaProfilerStop=_always(0)),
}

_START_UP = ("megatron.training.initialize", "megatron.bridge.training.initialize")

SWAPS = (
    _only_for(_START_UP, "torch.cuda:is_available", True),
    _only_for(_START_UP, "torch.cuda:device_count", 1),
    # With a device, the loader's pinning thread takes batches from the workers. Without one, the
    # training thread would, and open a socket for every tensor.
    _only_for("torch.utils.data.dataloader", "torch.accelerator:is_available", True),
    _only_for("torch.utils.data.dataloader", "torch.accelerator:current_device_index", 0),
    _only_for("torch.utils.data._utils", "torch.accelerator:set_device_index", None),
    stand_in("torch.cuda:Stream", Stream),
    stand_in("torch.cuda:Event", HostEvent),
    *(stand_in(f"torch.cuda:{name}", _always(answer)) for name, answer in _ANSWERS.items()),
    # From Core 0.21 the rotary embedding makes a torch.device of it, which takes a number.
    _only_for("megatron.core.models.common.embeddings.rotary", "torch.cuda:current_device", 0),
    # What `--profile` enters for nsys. It starts by synchronising the real device.
    stand_in("torch.autograd.profiler:emit_nvtx", _always(contextlib.nullcontext())),
)
