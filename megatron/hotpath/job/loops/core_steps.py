"""Finds the steps of a loop that we do not know, from the calls that it makes to Core and torch.

A step begins at the first training forward, in one of Core's schedules or in a plain call of a
model. It ends at the update, so it may hold several schedules. These swaps belong to the `phases`
patch, and are taken out when a known loop begins to train.

Only the thread that last trained marks phases, so inference on another thread disturbs no step.
"""

import contextlib
import operator
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.optim import optimizer as torch_optimizer

from megatron.hotpath.base import console
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ANY_LOOP, Call, Swap, banner
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import CORE, Loop, core, core_exit, is_still_setting_up
from megatron.hotpath.job.step import phases, stacks

stacks.declare(__file__, stacks.Role.HIDDEN)

_STEP = Phase.ITERATION
_ONLY_THE_STEP = [_STEP]
_NO_THREAD = -1
_SCHEDULES = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")
_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
# A call of any of these, from outside the others, is a forward pass.
MODELS = (
    "megatron.core.distributed.data_parallel_base:_BaseDataParallel",
    "megatron.core.transformer.module:Float16Module",
    "megatron.core.models.common.language_module.language_module:LanguageModule",
    "megatron.core.models.common.vision_module.vision_module:VisionModule",
    "megatron.core.transformer.transformer_block:TransformerBlock",
)
_OPTIMIZERS = (
    "optimizer:ChainedOptimizer",
    "optimizer:MixedPrecisionOptimizer",
    "optimizer:FP32Optimizer",
    "layer_wise_optimizer:LayerWiseDistributedOptimizer",
)


@dataclass
class _Given:
    """What a `hotpath.step` block says of the first step that each model takes in it."""

    number: int | None
    tokens: int
    used_by: set[core.Model] = field(default_factory=set)


@dataclass
class _State:
    given: _Given | None = None
    has_gradients: bool = False  # the open step has had a backward pass
    updated: bool = False  # an optimizer has run inside one of the open step's passes
    marked_optimizer: Any = None  # the optimizer of torch's that has opened the phase
    trains_in_eval_mode: bool = False
    saw_eval_mode: bool = False  # the latest forward pass had gradients on, but was in eval mode
    warned: bool = False
    broken: bool = False  # this process follows no steps


_state = _State()


def is_on_this_thread() -> bool:
    """Return whether this thread may mark phases. The first to ask may, until another trains."""
    phases.thread = phases.thread or get_ident()
    return phases.thread == get_ident()


def _take_over() -> bool:
    """Make this the training thread, unless a call that we have marked is under way."""
    if _state.broken or (phases.stack and phases.stack != _ONLY_THE_STEP):
        return False
    phases.thread = get_ident()
    return True


def _open_step(chunks: Sequence[Any]) -> bool:
    """Begin a step unless one is open. Return False if this call cannot be part of one."""
    if not CORE.running and (not dist.is_initialized() or is_still_setting_up()):
        return False
    if not _take_over():
        return False
    if phases.stack:
        return True
    try:
        _number_the_step(CORE.use(chunks))
        if not CORE.running:
            core.first_step_found()
    except Exception as error:  # a model of a form that we do not know must still train
        _state.broken = True
        CORE.stop()
        banner.fault("phases", f"cannot follow this loop's steps: {error!r}")
        return False
    _state.has_gradients = _state.updated = False
    phases.step = CORE.step_number
    phases.enter(_STEP)
    return True


def _number_the_step(model: core.Model) -> None:
    given = _state.given if _state.given and model not in _state.given.used_by else None
    # A step that raised is run again under its own number.
    number = CORE.step_number + CORE.step_is_whole if CORE.running else 1
    if given and given.number is not None:
        CORE.is_numbered, number = True, max(given.number, model.last_step + 1)
        if number != given.number and not _state.warned:
            _state.warned = True
            console.say(
                f"warning: hotpath.step was given {given.number} after step {model.last_step}. "
                "Each update needs a higher number than the last, so hotpath counts on."
            )
    CORE.step_number, CORE.tokens, CORE.step_is_whole = number, given.tokens if given else 0, False


def _end_step(skipped: bool = False) -> None:
    if phases.stack == _ONLY_THE_STEP and (model := CORE.trained):
        CORE.step_is_whole, CORE.skipped_update = True, skipped
        model.last_step = CORE.step_number
        if _state.given:
            _state.given.used_by.add(model)
        phases.leave(_STEP)


class _InTheStep:
    """Marks a part of the open step. An error in it abandons the step."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        phases.enter(self._phase)
        core_exit.pause(True)

    def __exit__(self, kind: object, *_error: object) -> None:
        core_exit.pause(False)
        phases.leave(self._phase if kind is None else _STEP)
        _state.has_gradients |= self._phase is not Phase.FORWARD
        if _state.updated:
            _end_step()


_IN_SCHEDULE, _IN_FORWARD, _IN_BACKWARD = map(
    _InTheStep, (Phase.TRAIN_STEP, Phase.FORWARD, Phase.BACKWARD)
)


def _schedule(call: Call) -> AbstractContextManager[None] | None:
    if call.kwargs.get("forward_only"):
        return phases.during(Phase.EVALUATION) if is_on_this_thread() else None
    model = call.kwargs.get("model")
    chunks = model if isinstance(model, list | tuple) else [model]
    return _IN_SCHEDULE if _open_step(chunks) else None


def _model_call(original: Function) -> Function:
    def _call_impl(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (phases.stack and phases.stack != _ONLY_THE_STEP):
            return original(self, *args, **kwargs)
        with _plain_forward(self):
            return original(self, *args, **kwargs)

    return _call_impl


def _plain_forward(module: Any) -> AbstractContextManager[None]:
    kinds = type(getattr(module, "_orig_mod", module)).__mro__
    if not any(kind.__module__.startswith("megatron.") for kind in kinds):
        return contextlib.nullcontext()  # a compiled module that is not Core's
    with_gradients = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
    if with_gradients and (module.training or _state.trains_in_eval_mode):
        if _open_step([module]):
            return _IN_FORWARD
    elif not phases.stack and is_on_this_thread():
        _state.saw_eval_mode = with_gradients
        return phases.during(Phase.EVALUATION)
    return contextlib.nullcontext()


def _backward(original: Function) -> Function:
    def backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _is_a_backward_pass():
            return original(*args, **kwargs)
        with _IN_BACKWARD:
            return original(*args, **kwargs)

    return backward


def _is_a_backward_pass() -> bool:
    """Return whether to mark a call of torch's `backward` that no schedule has made."""
    if phases.stack:
        return _take_over()
    # We have missed the forward pass: the model is not Core's, or is in eval mode.
    _state.trains_in_eval_mode |= _state.saw_eval_mode
    return _state.given is not None and _open_step(())


def _updated_by(optimizer: Any, skipped: bool = False) -> None:
    if _STEP in phases.stack and Phase.OPTIMIZER not in phases.stack and CORE.trained:
        CORE.trained.optimizer_id = id(optimizer)
        CORE.trained.has_updated = _state.updated = True
        _end_step(skipped)


def _cores_update(call: Call) -> AbstractContextManager[None] | None:
    return _updating(call) if _take_over() else None


@contextlib.contextmanager
def _updating(call: Call) -> Iterator[None]:
    phases.enter(Phase.OPTIMIZER)
    try:
        yield
    except BaseException:
        phases.leave(_STEP)
        phases.leave(Phase.OPTIMIZER)
        raise
    phases.leave(Phase.OPTIMIZER)
    # Core returns first whether it has made the update.
    _updated_by(call.args[0], type(call.result) is tuple and call.result[0] is False)


def _before_torchs_update(optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    # Lightning and L-BFGS run the passes inside the update, as its closure.
    if is_compiling() or any(map(callable, (*args[1:], kwargs.get("closure")))):
        return
    if _take_over():
        _state.marked_optimizer = optimizer
        phases.enter(Phase.OPTIMIZER)


def _after_torchs_update(optimizer: Any, *_arguments: Any) -> None:
    if is_compiling():
        return
    if _state.marked_optimizer is optimizer:
        _state.marked_optimizer = None
        phases.leave(Phase.OPTIMIZER)
    if phases.thread == get_ident():
        _updated_by(optimizer)


def _dropping_gradients(call: Call) -> None:
    """End a step whose gradients the loop drops: it has skipped the update, or we missed that."""
    if _state.marked_optimizer is call.args[0]:  # its update raised, and the loop went on
        _state.marked_optimizer = None
        phases.leave(_STEP)
        phases.leave(Phase.OPTIMIZER)
    model = CORE.trained if phases.stack == _ONLY_THE_STEP and _state.has_gradients else None
    if model and _belongs_to(model, call.args[0]) and _take_over():
        _end_step(skipped=model.has_updated)


def _belongs_to(model: core.Model, owner: Any) -> bool:
    """Return whether `owner` is the model in Core's DDP, or an optimizer of its weights."""
    module = model.module() if model.module else None
    if module is None or id(owner) == model.optimizer_id:
        return id(owner) == model.optimizer_id
    if not isinstance(owner, torch.optim.Optimizer):
        return core.unwrapped(owner) is module
    weights = {id(weight) for group in owner.param_groups for weight in group["params"]}
    return not weights.isdisjoint(map(id, module.parameters()))


def _making_an_optimizer(call: Call) -> None:
    if not CORE.running:
        CORE.ready_at = time.monotonic()


def _mark_nothing() -> None:
    """Keep a forked loader worker or checkpoint writer from recording CUDA events."""
    _state.broken, phases.thread = True, _NO_THREAD


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    os.register_at_fork(after_in_child=_mark_nothing)
    with (
        torch_optimizer.register_optimizer_step_pre_hook(_before_torchs_update),
        torch_optimizer.register_optimizer_step_post_hook(_after_torchs_update),
    ):
        try:
            yield
        finally:
            phases.thread = None  # the process ends on its main thread
            for phase in phases.stack[:1]:
                phases.leave(phase)


def _whole_number(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"hotpath.step: {name} must be an integer, not {value!r}") from None
    if not 0 <= number <= 2**53:
        raise ValueError(f"hotpath.step: {name} must be from 0 to 2**53, not {number}")
    return number


@contextlib.contextmanager
def step(number: int | None = None, tokens: int | None = None) -> Iterator[None]:
    """Give the step in this block its number, and its tokens over all ranks.

    The step still runs from its first training forward to its update, or else to the block's end.
    In Megatron-LM's and Bridge's loops, and without `hotpath.install()`, this does nothing.
    """
    number = None if number is None else _whole_number("number", number)
    given = _Given(number, 0 if tokens is None else _whole_number("tokens", tokens))
    outer, _state.given = _state.given, given
    try:
        yield
        if CORE.running and _state.has_gradients and _take_over():
            _end_step()
    except BaseException:
        if CORE.running and _take_over():
            phases.leave(_STEP)
        raise
    finally:
        _state.given = outer


def swap(target: str, replace: Function | None = None, **options: Any) -> Swap:
    """Return a swap for this loop. Where it cannot apply, the others still find what they can."""
    options.setdefault("provides", f"the calls of {target.partition(':')[2]}")
    return Swap(target, replace, loop=ANY_LOOP, **options)


def late(target: str, replace: Function | None = None, **options: Any) -> Swap:
    """Return a swap that is made only once this loop trains, and only if the job has the target."""
    return Swap(
        target, replace, loop=ANY_LOOP, late=True, if_imported=True, optional=True, **options
    )


def reset() -> None:
    global _state
    _state = _State()


SWAPS = (
    *(swap(f"{ANY_LOOP}:forward_backward_{kind}", hook=_schedule) for kind in _SCHEDULES),
    swap("megatron.core.full_cuda_graph:FullCudaGraphWrapper.__call__", hook=_schedule),
    *(swap(f"{model}._call_impl", _model_call, if_imported=True) for model in MODELS),
    swap("torch._dynamo.eval_frame:OptimizedModule._call_impl", _model_call, if_imported=True),
    swap("torch.autograd:backward", _backward, aliases=False),
    swap("torch.optim.optimizer:Optimizer.__init__", hook=_making_an_optimizer),
    *(late(f"megatron.core.optimizer.{name}.step", hook=_cores_update) for name in _OPTIMIZERS),
    late(f"{_DDP}.zero_grad_buffer", hook=_dropping_gradients),
    late("torch.optim.optimizer:Optimizer.zero_grad", hook=_dropping_gradients),
    CORE.while_training(core_exit.watching),
    CORE.while_training(_training),
)
