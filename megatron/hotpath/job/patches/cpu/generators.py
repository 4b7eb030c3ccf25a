"""A second random generator, standing in for the GPU's.

On a GPU, dropout draws from the device's generator, which Megatron forks into one stream per kind
of parallelism, while the data loader draws from the host's. Sharing one would give tensor-parallel
ranks different masks and break exact resumes. CPU kernels know only the default generator, so the
two states take turns in it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.patches.cpu.device import stand_in

HOST, DEVICE = "host", "device"

_active = HOST  # whose state the default generator holds
_parked = torch.Generator()  # holds the other state


def _activate(which: str) -> None:
    global _active
    if which != _active:
        state = torch.default_generator.get_state()
        torch.default_generator.set_state(_parked.get_state())
        _parked.set_state(state)
        _active = which


@contextlib.contextmanager
def drawing_from(which: str) -> Iterator[None]:
    before = _active
    _activate(which)
    try:
        yield
    finally:
        _activate(before)


def _generator() -> torch.Generator:
    return torch.default_generator if _active == DEVICE else _parked


def _get_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return _generator().get_state()


def _set_state(new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    _generator().set_state(new_state)


def _seed(seed: int) -> None:
    _generator().manual_seed(seed)


def _dropout(original: Function) -> Function:
    def dropout(input: torch.Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        with drawing_from(DEVICE) if p else contextlib.nullcontext():
            return original(input, p, *args, **kwargs)

    return dropout


def _fork(original: Function) -> Function:
    @contextlib.contextmanager
    def fork(*args: Any, **kwargs: Any) -> Iterator[None]:
        # Upstream's fork checks that the host's state is untouched, so it must see that one.
        with drawing_from(HOST), original(*args, **kwargs), drawing_from(DEVICE):
            yield

    return fork


_TRACKER = "megatron.core.tensor_parallel.random"

SWAPS = (
    stand_in("torch.cuda:get_rng_state", _get_state),
    stand_in("torch.cuda.random:get_rng_state", _get_state),
    stand_in("torch.cuda:set_rng_state", _set_state),
    stand_in("torch.cuda:manual_seed", _seed),
    stand_in("torch.cuda:manual_seed_all", _seed),
    Swap("torch.nn.functional:dropout", _dropout, aliases=False),
    Swap(f"{_TRACKER}:_set_cuda_rng_state", lambda original: _set_state),
    Swap(f"{_TRACKER}:CudaRNGStatesTracker.fork", _fork),
)
