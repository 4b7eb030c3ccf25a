"""Tests every value that passes between modules, autograd's nodes and ranks, during one rerun.

The hooks change no result and keep no tensor. Each waits for the GPU, which only this rerun pays.
"""

import contextlib
import dataclasses
import functools
import importlib
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from megatron.hotpath.base.wrapping import Function, shadowed, with_code_name
from megatron.hotpath.formats.nan import LOSS_FUNCTION, MODEL_INPUT, Birth
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.nan import values
from megatron.hotpath.job.monitors.nan.model import Model, Named
from megatron.hotpath.job.monitors.nan.trail import FOR_GOOD, Trail
from megatron.hotpath.job.step import phases, stacks

stacks.declare(__file__, stacks.Role.HIDDEN)

_KEY = "hotpath_nan"  # in an autograd node's metadata
# ProcessGroup's methods, as various torches name them, by the index of their input argument.
_COLLECTIVES = {
    0: "allreduce allreduce_coalesced",
    1: "allgather _allgather_base all_gather_single reduce_scatter _reduce_scatter_base "
    "reduce_scatter_single alltoall alltoall_base all_to_all_single",
}


@dataclasses.dataclass(eq=False)
class _Scope:
    """A call of a module, or an autograd node that was made in one. Either can be a holder."""

    name: str
    local_name: str = ""
    after: str = ""  # the last module that has returned to it
    weights: tuple[Any, ...] = ()

    def place(self, what: str, parameter: str = "") -> Birth:
        local_name = "" if self.local_name == self.name else self.local_name
        after = self.after if what == "inside" else ""
        return Birth(self.name, what, "", parameter=parameter, after=after, local_name=local_name)


class Tracer:
    def __init__(self, model: Model, deadline: float) -> None:
        self.birth: Birth | None = None
        self.gave_up = ""  # why the hooks stopped early
        self.passes: Counter[int] = Counter()  # the forward passes of each virtual stage
        self._model, self._deadline = model, deadline
        self._names = {id(each.value): each.name for each in model.parameters}
        self._root = model.modules[0].name
        self._calls: list[_Scope] = []
        # The pass under way, and the backward pass that the nodes now being made will run in.
        self._trail = self._backward = Trail(0, 0, False)
        self._hooks = contextlib.ExitStack()

    def attach(self) -> None:
        add = self._hooks.enter_context
        schedules = importlib.import_module("megatron.core.pipeline_parallel.schedules")
        add(shadowed(schedules, "forward_step", self._tracing_pass(schedules.forward_step)))
        # Unlike forward hooks, this encloses all of the script's own hooks on the module.
        for each in self._model.modules:
            add(shadowed(each.value, "_call_impl", self._tracing_call(each)))
        for owner in self._model.modules:
            for weight in owner.value.parameters(recurse=False):
                if weight.requires_grad:
                    add(weight.register_hook(self._guarded(self._at_weight, owner, weight)))
        group = torch.distributed.ProcessGroup
        for index, names in _COLLECTIVES.items():
            for name in filter(vars(group).__contains__, names.split()):
                add(shadowed(group, name, self._tracing_collective(group, name, index)))

    def detach(self) -> None:
        self._hooks.close()

    def _try(self, work: Callable[..., None], *args: Any) -> None:
        """Do a hook's work, unless time is up. An error ends the tracing, and not the rerun."""
        if self.gave_up or torch.compiler.is_compiling():
            return
        if time.monotonic() > self._deadline:
            self.gave_up = "the time limit had passed"
            return
        try:
            work(*args)
        except Exception as error:
            self.gave_up = f"a hook raised {type(error).__name__}"

    def _guarded(self, work: Callable[..., None], *args: Any) -> Callable[..., None]:
        return lambda *more: self._try(work, *args, *more)

    @property
    def _is_open(self) -> bool:
        """Whether the pass under way could still hold the first birth."""
        return self.birth is None or self._trail.order < self.birth.order[:3]

    def _note(self, fault: str, holder: object, scope: _Scope, what: str, name: str = "") -> None:
        place = scope.place(what, name)
        if fault and not self._trail.backward:
            bad = (weight for weight in scope.weights if values.fault_in(weight))
            if name := next(filter(None, (self._names.get(id(weight)) for weight in bad)), ""):
                place = replace(place, what="weight", parameter=name, after="")
        # Masked logits are -Inf, and the model's own code and the loss function expect that.
        self._trail.note(fault, holder, place, scope.name not in (self._root, LOSS_FUNCTION))
        self.birth = self._trail.birth or self.birth

    def _test_forward(self, value: Any, holder: object, scope: _Scope, what: str) -> bool:
        """Note the tensors in `value`. Return whether all are finite."""
        is_finite = True
        for tensor in values.tensors_in(value):
            if self._is_open and not self._trail.backward:
                fault = values.fault_in(tensor)
                if fault == values.MINUS_INF and not tensor.requires_grad:  # a mask
                    fault = ""
                self._note(fault, holder, scope, what)
                is_finite = is_finite and not fault
        return is_finite

    # Forward.

    def _tracing_pass(self, original: Function) -> Function:
        @functools.wraps(original)
        def forward_step(*args: Any, **kwargs: Any) -> Any:
            self._try(self._begin_pass, args[2] if args[2:] else kwargs.get("model"))
            result = original(*args, **kwargs)
            self._try(self._end_pass, result)
            return result

        return forward_step

    def _begin_pass(self, chunk: Any) -> None:
        stage = self._model.stage_of[id(chunk)]
        self.passes[stage] += 1
        self._trail = Trail(self.passes[stage], stage, backward=False)
        self._backward = Trail(self.passes[stage], stage, backward=True)
        self._calls = [_Scope(MODEL_INPUT)]

    def _end_pass(self, result: Any) -> None:
        """Test the loss, or what goes to the next stage."""
        script = self._calls.pop()
        self._test_forward(result, FOR_GOOD, script, "output")
        self._claim_nodes(result, script)

    def _tracing_call(self, module: Named) -> Function:
        original = module.value._call_impl

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # a compiled region counts as its caller's code
                return original(*args, **kwargs)
            depth = len(self._calls)
            self._try(self._enter, module, (args, kwargs))
            try:
                result = original(*args, **kwargs)
                self._try(self._leave, (args, kwargs), result)
                return result
            finally:
                del self._calls[depth:]

        return call

    def _enter(self, module: Named, inputs: Any) -> None:
        tensors = list(values.tensors_in(inputs))
        given = [each for each in tensors if id(each) in self._names]  # as a tied weight is
        others = [each for each in tensors if id(each) not in self._names]
        if not self._calls:  # backward recomputes this module, so its parent is not being called
            name, local_name = (
                each.rpartition(".")[0] for each in (module.name, module.local_name)
            )
            parent = _Scope(name or self._root, local_name)
        else:
            parent = self._calls[-1]
            self._test_forward(others, parent, parent, "inside")
        self._claim_nodes(others, parent)
        weights = (*module.value.parameters(recurse=False), *given)
        self._calls.append(_Scope(module.name, module.local_name, weights=weights))

    def _leave(self, inputs: Any, result: Any) -> None:
        scope = self._calls[-1]
        if self._calls[1:]:
            parent = self._calls[-2]
            if self._test_forward(result, parent, scope, "output"):
                self._trail.forget_minus_inf()
            self._trail.release(scope)
            parent.after = scope.name
            if parent.name == MODEL_INPUT:  # what the script does from here on is its loss
                parent.name = LOSS_FUNCTION
        self._claim_nodes(result, scope)
        # A tensor's hooks run in the order of their making, so these follow any that the module
        # has put on its outputs or inputs.
        for tensor in values.tensors_in([result, *inputs]):
            if tensor.grad_fn is not None and (holder := tensor.grad_fn.metadata.get(_KEY)):
                tensor.register_hook(self._guarded(self._at_tensor, self._backward, holder, scope))

    # Backward.

    def _claim_nodes(self, value: Any, scope: _Scope) -> None:
        """Hook the autograd nodes that led to `value` and have no module yet, as `scope`'s."""
        if self.birth and self.birth.order < self._backward.order:
            return
        fresh: list[Any] = []

        def holder_of(node: Any) -> object | None:
            if node is None:
                return None
            if (leaf := getattr(node, "variable", None)) is not None:
                # With fused accumulation, a weight's gradient here is only uninitialised memory.
                return None if isinstance(leaf, torch.nn.Parameter) else FOR_GOOD
            if _KEY not in node.metadata:
                node.metadata[_KEY] = _Scope(scope.name, scope.local_name)
                fresh.append(node)
            return node.metadata[_KEY]

        for tensor in values.tensors_in(value):
            holder_of(tensor.grad_fn)
        while fresh:
            node = fresh.pop()
            holders = [holder_of(earlier) for earlier, _ in node.next_functions]
            own = node.metadata[_KEY]
            node.register_hook(self._guarded(self._at_node, self._backward, own, holders))

    def _test_gradient(self, gradient: Any, holder: object, scope: _Scope, name: str = "") -> None:
        if self._is_open:
            what = "weight_gradient" if name else "gradient"
            self._note(values.fault_in(gradient), holder, scope, what, name)

    def _at_tensor(self, trail: Trail, holder: object, scope: _Scope, gradient: Any) -> None:
        self._trail = self._backward = trail
        self._test_gradient(gradient, holder, scope)

    def _at_node(self, trail: Trail, own: _Scope, holders: list[Any], made: Any, _: Any) -> None:
        self._trail = self._backward = trail
        for gradient, holder in zip(made, holders, strict=False):
            if holder is not None:
                self._test_gradient(gradient, holder, own)
        trail.release(own)

    def _at_weight(self, owner: Named, weight: Any, gradient: Any) -> None:
        """Test a weight's gradient, before Megatron's own hook can begin to reduce it."""
        if not self._trail.backward:
            return
        gradients = [gradient]
        if getattr(weight, "grad_added_to_main_grad", False):
            adds_both = getattr(weight, "zero_out_wgrad", False)
            gradients = [weight.main_grad, gradient] if adds_both else [weight.main_grad]
        scope = _Scope(owner.name, owner.local_name)
        for each in gradients:
            self._test_gradient(each, FOR_GOOD, scope, self._names[id(weight)])

    # Between ranks.

    def _tracing_collective(self, group: type, name: str, index: int) -> Function:
        original = getattr(group, name)

        def collective(this: Any, *args: Any, **kwargs: Any) -> Any:
            self._try(self._at_collective, args[index : index + 1])
            return original(this, *args, **kwargs)

        return with_code_name(collective, name)

    def _at_collective(self, sent: Any) -> None:
        """Test what this rank sends. Afterwards, all ranks of the group would have its NaN."""
        if not self._trail.backward and Phase.FORWARD in phases.stack and self._calls:
            for tensor in values.tensors_in(sent):
                # The largest logit of a masked part of the vocabulary is -Inf.
                if self._is_open and (fault := values.fault_in(tensor)) != values.MINUS_INF:
                    self._note(fault, FOR_GOOD, self._calls[-1], "inside")
        elif self._trail.backward and (node := torch._C._current_autograd_node()) is not None:
            scope = node.metadata.get(_KEY)
            if scope and not self._calls:  # a module that is being recomputed sends no gradient
                for tensor in values.tensors_in(sent):
                    self._test_gradient(tensor, FOR_GOOD, scope)
        self._trail.count_collective()
