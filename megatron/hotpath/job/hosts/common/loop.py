"""Code that runs around a host's `train`."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.hosts.host import Host

type Around = Callable[[Host], contextlib.AbstractContextManager[Any]]

running: Host | None = None  # whose `train` has been called and has not returned


def around_training(host: Host, make: Around = contextlib.nullcontext) -> Swap:
    """A swap that holds `make(host)` open, and `running` set, while the loop runs."""

    def replace(original: Function, module: ModuleType) -> Function:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def train(*args: Any, **kwargs: Any) -> Any:
            global running
            host.entered(signature.bind(*args, **kwargs).arguments)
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
