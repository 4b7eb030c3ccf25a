"""Describes a training loop to the features: its functions, its step number and its settings.

A loop must give a name, and the functions at which a step begins and ends. That is enough for the
record, the audit and the watchdog. Everything else has a default, and a patch that needs a function
which the loop does not name is reported as skipped, or as applied without that part.
"""

import atexit
import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from megatron.hotpath.engine import Call, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import profile
from megatron.hotpath.job.step import frames, phases, updates

type LoopHook = Callable[[Loop, Call], AbstractContextManager[Any] | None]
type LoopContext = Callable[[Loop], AbstractContextManager[Any]]


@dataclasses.dataclass(frozen=True)
class Functions:
    """A loop's functions by their role, each as module:qualname."""

    step_begins: str  # a step begins when this is called outside a step
    step_ends: str  # the step ends when this returns. It may be the same function
    pretrain: str = ""  # sets the job up, and then calls `train`
    train: str = ""  # holds the whole loop. Without it, training lasts from the first step to exit
    initialize: str = ""  # sets up the process groups
    train_step: str = ""  # runs the passes and the update, and has an `optimizer` parameter
    skipped_step: str = ""  # runs in place of `train_step`, for `iterations_to_skip`
    agree_on_update: str = ""  # tells the model-parallel group whether the update was made
    reduce_for_log: str = ""  # reduces a logged number over the model-parallel group
    params_norm: str = ""  # computes the norm of the parameters, for the log
    log: str = ""
    evaluate: str = ""
    load: str = ""  # loads a checkpoint
    save_and_time: str = ""  # the loop's wrapper around `save`
    save: str = ""
    finish_async_save: str = ""
    after_step: tuple[str, ...] = ()  # others that run between `log` and `decide_exit`
    decide_exit: str = ""  # checks the time limit and the exit signal
    signals_received: str = ""
    collect_state: str = ""  # builds the state dict that `save` writes
    # The functions of start-up other than `load`, each after its part's name in the record.
    start_up: tuple[tuple[str, str], ...] = ()


class Loop:
    train_parameters: tuple[str, ...] = ()  # those that `training_begins` reads
    log_parameters: tuple[str, ...] = ()  # those that `logged_step` reads
    clock_names: tuple[str, ...] = ()  # the globals of the loop's module that `start_time` reads
    framework = ""  # the record's `loop`
    has_gate = False  # its `train_step` asks the rerun state machine before it updates the weights

    def __init__(self, name: str, functions: Functions, module: str = "") -> None:
        self.name, self.functions = name, functions
        self.module = module or (functions.train or functions.step_begins).partition(":")[0]
        self.running = False
        self.exit_request: BaseException | None = None  # why a loop without `train` is exiting
        self.holds_wandb = False  # a patch hands W&B real numbers in place of lazy ones
        self.skipped_update = False  # whether the latest `train_step` made no update
        self.optimizer: Callable[[], Any] = type(None)  # a weak reference, while it is running
        self._chunks: Sequence[weakref.ref[Any]] = ()
        self._callbacks: Any = None  # Megatron-LM has them from Core 0.20
        self._until_exit = contextlib.ExitStack()
        self._entered: set[LoopContext] = set()
        if functions.train:
            frames.train_functions[functions.train] = self.user_code_given_numbers
        if self.has_gate:
            frames.gated_steps.add(functions.train_step)

    # How a feature declares its swaps on this loop.

    def swap(self, role: str, replace: Callable[..., Any] | None = None, **options: Any) -> Swap:
        """Return a swap on the function with that role, which is a field of `Functions`."""
        if not (target := getattr(self.functions, role)):
            target = self.functions.step_begins
            options["unavailable"] = f"{self.name} has no function for `{role}`"
        return Swap(target, replace, loop=self.module, **options)

    def hook(self, role: str, hook: LoopHook, **options: Any) -> Swap:
        """Return a swap that calls `hook(loop, call)` at each call of that function."""
        return self.swap(role, hook=functools.partial(hook, self), **options)

    def requiring(self, role: str) -> list[Swap]:
        """Return the swaps that take a patch out if this loop has no function with that role."""
        return [] if getattr(self.functions, role) else [self.swap(role, hook=lambda call: None)]

    def while_training(self, context: LoopContext, **options: Any) -> Swap:
        """Return a swap that holds `context(loop)` open for as long as this loop trains."""
        if self.functions.train:
            around = functools.partial(self._training, context)
            return self.swap("train", hook=around, parameters=self.train_parameters, **options)
        hook = functools.partial(self._enter_until_exit, context)
        return self.swap("step_begins", hook=hook, **options)

    @contextlib.contextmanager
    def _training(self, context: LoopContext, call: Call) -> Iterator[None]:
        if not (was_running := self.running):
            self.training_begins(call.arguments)
        self.running = True
        try:
            with context(self):
                yield
        finally:
            self.running = was_running

    def _enter_until_exit(self, context: LoopContext, call: Call) -> None:
        if context not in self._entered:
            self._entered.add(context)
            self._until_exit.enter_context(self._training(context, call))
            atexit.unregister(self.stop)  # so that it runs before what the context has registered
            atexit.register(self.stop)

    def stop(self) -> None:
        """End the training of a loop that has no `train`, with the error that ended the process."""
        self._entered.clear()
        error = getattr(sys, "last_exc", None) or self.exit_request
        details = (type(error), error, error.__traceback__) if error else (None, None, None)
        self._until_exit.__exit__(*details)

    # What the loop knows. A subclass overrides what it can answer.

    def training_begins(self, arguments: Mapping[str, Any]) -> None:
        """Keep what we need of the arguments to `train`, without keeping the model alive."""
        chunks, optimizer = arguments.get("model"), arguments.get("optimizer")
        self._chunks = [weakref.ref(chunk) for chunk in chunks] if type(chunks) is list else []
        self.optimizer = weakref.ref(optimizer) if hasattr(optimizer, "__weakref__") else type(None)
        self._callbacks = arguments.get("callback_manager")

    @property
    def is_set_up(self) -> bool:
        """Whether the settings, timers and log writers can be read."""
        return self.running

    def steps_done(self) -> int:
        """Return the number of finished steps, those before a resume included."""
        return phases.step - (Phase.ITERATION in phases.stack)

    def step_under_way(self) -> int:
        """Return the number of the step that `train_step` is running. The first is 1."""
        return self.steps_done() + 1

    def logged_step(self, call: Call) -> int:
        """Return the step that this call of `log` is about."""
        return self.steps_done()

    def is_after_last_step(self, call: Call) -> bool:
        """Return whether this call of `step_begins` comes after the loop, and so begins no step."""
        return False

    def configs(self, section: str) -> list[Any]:
        """Return the objects that hold a section of the settings, highest priority first."""
        return []

    def setting_at_start(self, arguments: Mapping[str, Any], section: str, name: str) -> Any:
        """Return a setting, given the arguments to `initialize`. None if it is not known yet."""
        return None

    def megatrons_settings(self, config: Any) -> set[str]:
        """Return the names in one of `configs` that Megatron defines, and not a user's script."""
        kinds = [kind for kind in type(config).__mro__ if kind.__module__.startswith("megatron.")]
        return {name for kind in kinds for name in getattr(kind, "__dataclass_fields__", ())}

    def start_time(self) -> float:
        """Return the time from which the time limit counts. A loop with `decide_exit` has one."""
        raise NotImplementedError

    def timers(self) -> Any:
        """Return the loop's `Timers`. A loop with `log` has them."""
        raise NotImplementedError

    def tensorboard(self) -> Any:
        return None

    def wandb(self) -> Any:
        return None

    def other_logger(self) -> str:
        """Return the name of a logger other than TensorBoard and W&B, or "" if there is none."""
        return ""

    def has_callbacks(self) -> bool:
        """Return whether a user's callback is shown the gradient norm."""
        return bool(self._callbacks)

    # What follows from those.

    def setting(self, section: str, name: str, default: Any = None) -> Any:
        """Return a setting, by the names in Megatron's configs, which both known loops share."""
        values = (getattr(config, name, None) for config in self.configs(section))
        return next((value for value in values if value is not None), default)

    def profile(self) -> profile.Profile:
        if not (configs := self.configs("profiling")):
            return profile.Profile(None, range(0))
        return profile.from_settings(configs[0], self.setting("logger", "tensorboard_dir"))

    def model(self) -> list[Any]:
        """Return this rank's model chunks, while the loop is running."""
        return [chunk() for chunk in self._chunks]

    def layers(self) -> list[Any]:
        """Return this rank's transformer layers: the outermost modules that have a layer number."""

        def search(module: Any) -> Iterator[Any]:
            for child in module.children():
                numbered = isinstance(getattr(child, "layer_number", None), int)
                yield from [child] if numbered else search(child)

        return [layer for chunk in self.model() for layer in search(chunk)]

    def user_code_given_numbers(self) -> str:
        """Return the user code or logger to which the loop hands a step's numbers, or ""."""
        if self.has_callbacks():
            return "a callback"
        optimizer = sys.modules.get("megatron.core.optimizer.optimizer")
        return (
            self.other_logger()
            or self.user_code_in_wandb()
            or self.user_code_in(self.functions.log, self.functions.reduce_for_log)
            or frames.user_wrapper_of(getattr(optimizer, "clip_grad_by_total_norm_fp32", None))
            or frames.user_wrapper_of(getattr(self.tensorboard(), "add_scalar", None))
        )

    def user_code_in_wandb(self) -> str:
        """Return who needs real numbers in `wandb.log`, or "" if nobody does."""
        if not (wandb := self.wandb()):
            return ""
        return frames.user_wrapper_of(wandb.log, library="wandb") if self.holds_wandb else "W&B"

    def runs_user_code_after_gate(self) -> bool:
        """Return whether user code runs after the gate in this step. Call it in the gate."""
        named = self.functions
        return bool(
            frames.in_user_code()
            or self.has_callbacks()
            or self.user_code_in(named.log, *named.after_step, named.decide_exit)
            or updates.runs_user_code(self.optimizer())
        )

    def user_code_in(self, *functions: str) -> str:
        """Return the user code that the loop calls in place of one of these functions, or ""."""
        module = sys.modules[self.module]
        called = (getattr(module, function.partition(":")[2], None) for function in functions)
        return next(filter(None, map(frames.user_wrapper_of, called)), "")
