"""Makes the RNG tracker's `fork` work directly on the GPU's generator.

Attention forks in every layer, with or without dropout. Upstream finds the device and its generator
afresh for each of four reads and writes. We find it once, and leave the same states behind.

The fork cannot simply be skipped without dropout: some attention kernels advance the generator all
the same, and its state is in the checkpoint.
"""

from types import ModuleType
from typing import Any

import torch

from megatron.hotpath.base import settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, NotNeeded, Patch, Swap

_OUTSIDE = "default-rng"  # the tracker's name for not being in a fork


class _Fork:
    def __init__(self, tracker: Any, name: str, original: Function, module: ModuleType) -> None:
        self._tracker, self._name, self._original, self._module = tracker, name, original, module

    def __enter__(self) -> None:
        tracker, name = self._tracker, self._name
        self._upstreams = None
        if tracker._current_state_name != _OUTSIDE or name not in tracker.states_:
            self._upstreams = self._original(tracker, name)
            return self._upstreams.__enter__()
        self._generator = generator = torch.cuda.default_generators[torch._C._cuda_getDevice()]
        self._outer, self._on_host = generator.get_state(), torch.default_generator.get_state()
        generator.set_state(tracker.states_[name])
        tracker._current_state_name = name

    def __exit__(self, *exception: Any) -> Any:
        if self._upstreams is not None:
            return self._upstreams.__exit__(*exception)
        tracker, generator = self._tracker, self._generator
        if not torch.equal(self._on_host, torch.default_generator.get_state()):
            self._module.logging.getLogger(self._module.__name__).warning(
                "The CPU's generator was used inside a fork of the GPU's"
            )
        tracker.states_[self._name] = generator.get_state()
        generator.set_state(self._outer)
        tracker._current_state_name = _OUTSIDE


def _replace(original: Function, module: ModuleType) -> Function:
    if settings.current.device == "cpu":
        raise NotNeeded("there is no GPU")

    def fork(self: Any, name: str = module._MODEL_PARALLEL_RNG_TRACKER_NAME) -> Any:
        if self.use_cudagraphable_rng or not torch.cuda.default_generators:
            return original(self, name)
        return _Fork(self, name, original, module)

    return fork


PATCH = Patch(
    name="rng-fork",
    reason="Each layer's fork of the random generator looks the device up four times.",
    swaps=(
        Swap(
            "megatron.core.tensor_parallel.random:CudaRNGStatesTracker.fork",
            _replace,
            needs=("_MODEL_PARALLEL_RNG_TRACKER_NAME", "logging"),
            parameters=("name",),
            stands_for=(ITSELF, "_get_cuda_rng_state", "_set_cuda_rng_state"),
        ),
    ),
)
