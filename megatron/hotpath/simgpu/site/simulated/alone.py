"""Lets any one rank of a large job run alone, for --world-size."""

import atexit
import functools
import os
import sys
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from simulated import library

_NCCL_ID = bytes(128)


def _is_alone() -> bool:
    return "SIMGPU_WORLD_SIZE" in os.environ


class _Store(dist.Store):
    """A store that never waits. A key that another rank would have set holds an id for NCCL."""

    def __init__(self) -> None:
        super().__init__()
        self._real = dist.HashStore()

    def get(self, key: str) -> bytes:
        return self._real.get(key) if self._real.check([key]) else _NCCL_ID

    def set(self, key: str, value: str | bytes) -> None:
        self._real.set(key, value)

    def add(self, key: str, amount: int) -> int:
        return self._real.add(key, amount)

    def check(self, keys: list[str]) -> bool:
        return self._real.check(keys)

    def wait(self, *_: object) -> None:
        pass

    def clone(self) -> "_Store":
        return self


_store = functools.cache(_Store)  # torch's C++ does not keep a Python store alive


def _fail_unless_it_trains() -> None:
    """Turn a quiet exit into a failure. This rank hears only zeros, which may mean `no data`."""
    process = os.getpid()

    def fail() -> None:
        if os.getpid() == process:
            sys.stdout.flush()
            print("simulated GPU: this rank made no update", file=sys.stderr, flush=True)
            os._exit(1)

    atexit.register(fail)
    register_optimizer_step_post_hook(lambda *_: atexit.unregister(fail))


def fake_other_ranks() -> None:
    """Connect to no rank, and gather this rank's own object from all."""
    init, new_group, gather = dist.init_process_group, dist.new_group, dist.all_gather_object

    @functools.wraps(init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if _is_alone():
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            kwargs |= {"init_method": None, "store": _store(), "rank": rank, "world_size": size}
            if rank:
                _fail_unless_it_trains()
        init(*args, **kwargs)

    @functools.wraps(new_group)
    def new_group_without_gloo(*args: Any, **kwargs: Any) -> Any:
        if _is_alone() and kwargs.get("backend") == "gloo":
            kwargs["backend"] = "nccl"  # gloo would wait for the others to connect
        return new_group(*args, **kwargs)

    @functools.wraps(gather)
    def all_gather_object(gathered: list[Any], own: Any, *args: Any, **kwargs: Any) -> Any:
        if library.has_values.value:
            return gather(gathered, own, *args, **kwargs)
        gathered[:] = [own] * len(gathered)

    dist.init_process_group, dist.new_group = init_process_group, new_group_without_gloo
    dist.all_gather_object = all_gather_object


def make_it_train(training: ModuleType) -> None:
    """Tell a rank with no dataset what rank 0 would have: that there is data to train on."""
    build = training.build_train_valid_test_data_iterators

    @functools.wraps(build)
    def build_iterators(*args: Any, **kwargs: Any) -> Any:
        iterators, flags = build(*args, **kwargs), training.get_args()
        # From Core 0.20 the flags are in a train state too.
        for state in filter(None, [flags, getattr(training, "get_train_state", lambda: None)()]):
            state.do_train = True
            state.do_valid = state.do_test = bool(flags.eval_iters)
        return iterators

    if _is_alone() and os.environ["RANK"] != "0":
        vars(training)["build_train_valid_test_data_iterators"] = build_iterators
