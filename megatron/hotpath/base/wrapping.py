"""Helpers for wrapping other people's functions."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

type Function = Callable[..., Any]


def with_code_name(wrapper: Function, name: str) -> Function:
    """Give a wrapper's code the name of the pybind11 method that it wraps.

    pybind11 recognises a call from a method's own override by that name. Under any other name, a
    subclass written in Python would recurse for ever.
    """
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return wrapper


@contextlib.contextmanager
def shadowed(instance: Any, name: str, method: Function) -> Iterator[None]:
    """Replace a method on one object for the length of the block."""
    own = vars(instance).get(name)
    setattr(instance, name, method)
    try:
        yield
    finally:
        if vars(instance).get(name) is method:  # unless a script has since assigned its own
            if own is None:
                delattr(instance, name)
            else:
                setattr(instance, name, own)
