"""Code that runs around a host's `train`."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function, argument
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.host import Host

type Around = Callable[[Host], contextlib.AbstractContextManager[Any]]

running: Host | None = None  # whose `train` has been called and has not returned


def around_training(host: Host, make: Around = contextlib.nullcontext) -> Swap:
    """A swap that holds `make(host)` open, and `running` set, while the loop runs."""

    def replace(original: Function, module: ModuleType) -> Function:
        pickers = {name: argument(original, name) for name in host.train_parameters}

        @functools.wraps(original)
        def train(*args: Any, **kwargs: Any) -> Any:
            global running
            host.entered({name: pick(args, kwargs) for name, pick in pickers.items()})
            before, running = running, host
            try:
                with make(host):
                    return original(*args, **kwargs)
            finally:
                running = before

        return train

    return Swap(host.functions.train, replace, parameters=host.train_parameters)


def calling_first(target: str, action: Callable[[], None]) -> Swap:
    def replace(original: Function, module: ModuleType) -> Function:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        return wrapper

    return Swap(target, replace)
