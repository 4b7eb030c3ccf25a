"""What wrappers of other people's functions share."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

type Function = Callable[..., Any]
type Picker = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # from a call's args and kwargs


def argument(function: Function, name: str) -> Picker:
    position = list(inspect.signature(function).parameters).index(name)
    return lambda args, kwargs: args[position] if position < len(args) else kwargs[name]


@contextlib.contextmanager
def shadowed(instance: Any, name: str, method: Function) -> Iterator[None]:
    """Give one object another method for a while."""
    own = vars(instance).get(name)
    setattr(instance, name, method)
    try:
        yield
    finally:
        if vars(instance).get(name) is method:  # or someone has since put their own there
            delattr(instance, name)
            if own is not None:
                setattr(instance, name, own)
