"""Runs all the hooks on one function from a single wrapper.

Many patches need to act before or after the same function, such as `train` or `training_log`. A
wrapper for each would bury Megatron's frames in every traceback.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron.hotpath.base.wrapping import Function

if TYPE_CHECKING:
    from megatron.hotpath.engine.patch import Swap

# A hook runs before the function. It may return a context manager to hold open during the call.
type Hook = Callable[[Call], AbstractContextManager[Any] | None]

_NO_RESULT = object()


def _positional_names(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


class _Target(NamedTuple):
    function: Function
    module: ModuleType
    positional_names: list[str]


class Call:
    """One call of a hooked function. `result` is set once the function has returned."""

    __slots__ = ("_positional_names", "args", "function", "kwargs", "module", "result")

    def __init__(self, target: _Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.module, self._positional_names = target
        self.args, self.kwargs = args, kwargs
        self.result: Any = _NO_RESULT

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the caller passed, by name. Defaults are not filled in."""
        return dict(zip(self._positional_names, self.args, strict=False)) | self.kwargs

    def skip(self, result: Any) -> None:
        """Return `result` without running the function. The swap must declare `stands_for`."""
        self.result = result


class Hooks:
    """The hooks on one function. A wrapper that a script still holds sees each change to them."""

    def __init__(self, module: ModuleType, called: dict["Swap", bool]) -> None:
        self._swaps: list[Swap] = []  # outermost first
        self._module, self._called = module, called
        self._wrapper: Any = None

    def apply(self, swaps: list["Swap"], function: Function) -> Function:
        """Return `function` with the hooks of these swaps, of which the later run outside."""
        hooks = [swap for swap in reversed(swaps) if swap.hook]
        if hooks and getattr(self._wrapper, "__wrapped__", None) is not function:
            self._wrapper = self._wrap(function)
        self._swaps = sorted(hooks, key=lambda swap: swap.innermost)
        if not hooks:
            return function
        for swap in hooks:
            self._called.setdefault(swap, False)
        code = self._wrapper.__code__
        slots = max(code.co_stacksize, *(swap.frame_slots for swap in hooks))
        self._wrapper.__code__ = code.replace(co_stacksize=slots)
        return self._wrapper

    def _wrap(self, function: Function) -> Function:
        target = _Target(function, self._module, _positional_names(function))

        @functools.wraps(function)
        def with_hooks(*args: Any, **kwargs: Any) -> Any:
            call = Call(target, args, kwargs)
            with ExitStack() as contexts:
                for swap in self._swaps:
                    # An outer hook may just have made this one's patch step aside.
                    if swap.hook and swap in self._swaps:
                        self._called[swap] = True
                        if (context := swap.hook(call)) is not None:
                            contexts.enter_context(context)
                if call.result is _NO_RESULT:
                    call.result = function(*args, **kwargs)
            return call.result

        return with_hooks
