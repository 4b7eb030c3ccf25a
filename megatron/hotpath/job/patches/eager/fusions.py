"""Calls Megatron's compiled fusions without going through Dynamo each time.

Bias with dropout, and bias with an activation, are one kernel each, but the way into
`torch.compile` takes longer than launching it. We note which compiled graph Dynamo ran and what it
passed. If the next call is alike by torch's own guards, we run that same graph ourselves.

Only the last call is remembered, since Dynamo also tries its last graph first. Any other call goes
through Dynamo, so the graph that runs is always the one that would have.

With no bias and no dropout, as in most recent models, the fusion is one addition. That rounds the
same way compiled or not, so we run upstream's function uncompiled.
"""

import contextlib
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import CannotApply, NotNeeded, Patch, Swap

_DROPOUT_ADD = "bias_dropout_add_fused_train"
_FUSIONS = {
    "fused_bias_dropout": [_DROPOUT_ADD],
    "fused_bias_gelu": ["bias_gelu", "bias_gelu_back"],
    "fused_bias_geglu": ["geglu", "geglu_back", "bias_geglu", "bias_geglu_back"],
    "fused_bias_swiglu": ["swiglu", "swiglu_back", "bias_swiglu", "bias_swiglu_back"],
}
# Helpers that a fusion calls. Dynamo would notice if a script replaced one, so we must too.
_CALLED = {"fused_bias_dropout": ["_bias_dropout_add_func"]}
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_PATIENCE = 200  # give up after this many misses in a row, as with experts' changing shapes

type Ran = tuple[Function, Sequence[Any], Sequence[Any]]  # a graph, its inputs and its outputs


def _split(args: tuple[Any, ...]) -> tuple[list[Tensor], list[Any]]:
    """Return a call's tensors, and a list that describes everything else about the call."""
    tensors, rest = [], []
    for arg in args:
        for item in arg if type(arg) is tuple else (arg,):
            if isinstance(item, Tensor):
                tensors.append(item)
                rest.append(Tensor)
            else:
                rest += (type(item), item)
        rest.append(type(arg) is tuple)
    return tensors, rest


def _is_ordinary(tensors: list[Tensor]) -> bool:
    """Test the conditions that Dynamo checks and our two guards do not."""
    return (
        len(set(map(id, tensors))) == len(tensors)
        and _PLAIN.issuperset(map(type, tensors))
        and not torch._C._len_torch_function_stack()
        and torch._dynamo.eval_frame._stance.stance == "default"
    )


def _position(wanted: Any, among: Sequence[Any]) -> int:
    return [id(each) for each in among].index(id(wanted))


class _Shortcut:
    def __init__(self, ran: Ran, tensors: list[Tensor], rest: list[Any], result: Any) -> None:
        """Raise ValueError unless the graph took the call's tensors and made its result."""
        self.graph, inputs, outputs = ran
        # A graph for varying shapes also takes sizes, which the guard on the tensors fixes.
        self.sizes = [value for value in inputs if type(value) is int]
        self.order = [_position(value, [*tensors, *self.sizes]) for value in inputs]
        self.output = _position(result, outputs)
        self.rest = rest
        guards = torch._C._dynamo.guards
        self.same_state = guards.GlobalStateGuard().check
        self.same_tensors = guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check


def direct(function: Function, compiler: Function) -> Function:
    """Return a faster `torch.compile(function, backend=compiler)`. It must have no side effects."""
    ran: list[Ran] | None = None
    last: _Shortcut | None = None
    patience = _PATIENCE

    # Keep this name: Dynamo uses it to choose what to pass to a backend.
    def inductor(graph: Any, examples: Any) -> Function:
        compiled = compiler(graph, examples)

        def noting(*inputs: Any) -> Any:
            outputs = compiled(*inputs)
            if ran is not None:
                ran.append((compiled, inputs, outputs))
            return outputs

        return noting

    through_dynamo = torch.compile(function, backend=inductor)

    @functools.wraps(function)
    def fusion(*args: Any, **kwargs: Any) -> Any:
        nonlocal ran, last, patience
        if is_compiling():  # one fusion calls another
            return function(*args, **kwargs)
        if kwargs or not patience:
            last = None
            return through_dynamo(*args, **kwargs)
        tensors, rest = _split(args)
        ordinary = _is_ordinary(tensors)
        if ordinary and last and last.rest == rest and last.same_tensors(*tensors):  # noqa: SIM102
            if last.same_state():
                patience = _PATIENCE
                tensors += last.sizes
                return last.graph(*[tensors[index] for index in last.order])[last.output]

        last, patience = None, patience - 1
        seen: list[Ran] = []
        ran = seen
        try:
            result = through_dynamo(*args)
        finally:
            ran = None
        if ordinary and len(seen) == 1:
            with contextlib.suppress(ValueError):
                last = _Shortcut(seen[0], tensors, rest, result)
        return result

    return fusion


def _only_adds(args: tuple[Any, ...]) -> bool:
    """Return whether a bias-dropout-add has no bias, no dropout, and two tensors that are alike."""
    match args:
        case ((Tensor() as x, None), Tensor() as residual, float(0) | int(0)):
            alike = x.dtype is residual.dtype and x.shape == residual.shape
            return alike and x.is_contiguous() and residual.is_contiguous()
    return False


def _contiguous(gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
    return None if gradients[0] is None else (gradients[0].contiguous(),)


def _adding_eagerly(function: Function, fusion: Function) -> Function:
    """Return `fusion`, a bias-dropout-add, but with `function` for the calls that only add."""

    @functools.wraps(function)
    def bias_dropout_add(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _only_adds(args):
            return fusion(*args, **kwargs)
        result = function(*args, **kwargs)
        if node := result.grad_fn:
            # As a compiled backward does. A gradient's strides can choose the next GEMM's kernel.
            node.register_prehook(_contiguous)
        return result

    return bias_dropout_add


def _replace(original: Any, module: ModuleType) -> Function:
    if not hasattr(original, "_torchdynamo_orig_callable"):
        raise NotNeeded("torch.compile is off")
    if module.jit_fuser is not torch.compile:
        raise CannotApply(f"{module.__name__}:jit_fuser is not plain torch.compile")
    probe = [torch.empty(0, device="cpu")]
    _is_ordinary(probe)  # these two raise now if torch's private APIs have changed
    _Shortcut((print, probe, probe), probe, [], probe[0])
    function = original._torchdynamo_orig_callable
    fusion = direct(function, torch._dynamo.lookup_backend("inductor"))
    return _adding_eagerly(function, fusion) if function.__name__ == _DROPOUT_ADD else fusion


PATCH = Patch(
    name="direct-fusions",
    reason="Entering torch.compile for a fusion of one kernel takes longer than its launch.",
    swaps=tuple(
        Swap(
            f"megatron.core.fusions.{module}:{name}",
            _replace,
            optional=True,
            stands_for=(*names, *_CALLED.get(module, ())),
        )
        for module, names in _FUSIONS.items()
        for name in names
    ),
)
