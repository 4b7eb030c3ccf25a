"""What the patches need to know of a training loop."""

import abc
import contextlib
import dataclasses
import math
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron.hotpath.base.wrapping import Function, Picker
from megatron.hotpath.engine import Swap
from megatron.hotpath.job.recording.profiling import Profile
from megatron.hotpath.job.step import callers


@dataclasses.dataclass(frozen=True)
class Functions:
    """A loop's functions, each as module:qualname."""

    initialize: str
    train: str
    begin_iteration: str  # the first that the loop's body calls, once the profilers are started
    train_step: str
    skipped_step: str  # called in its place, for `iterations_to_skip`
    agree_on_update: str
    reduce_for_log: str
    log: str
    evaluate: str
    save_and_time: str
    save: str
    finish_async_save: str
    decide_exit: str  # the last that the body calls
    signals_received: str


class Host(abc.ABC):
    name: str
    functions: Functions
    train_parameters: tuple[str, ...] = ()  # those that `entered` cannot do without
    clock_names: tuple[str, ...] = ()  # what `start_time` needs of the loop's module
    _chunks: Sequence[weakref.ref[Any]] = ()
    _callbacks: Any = None  # Megatron-LM has them from Core 0.20

    @property
    def loop(self) -> str:
        return self.functions.train.partition(":")[0]

    @abc.abstractmethod
    def swaps(self) -> Mapping[str, Sequence[Swap]]:
        """What this host alone adds to each patch."""

    def entered(self, arguments: Mapping[str, Any]) -> None:
        """Its `train` has been called with these."""
        chunks = arguments.get("model")
        self._chunks = [weakref.ref(chunk) for chunk in chunks] if type(chunks) is list else []
        self._callbacks = arguments.get("callback_manager")

    def model(self) -> list[Any]:
        """This rank's chunks, while `train` runs."""
        return [chunk() for chunk in self._chunks]

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether what follows can be asked. It always can while `train` runs."""

    @abc.abstractmethod
    def tensorboard_dir_at_start(self, arguments: Mapping[str, Any]) -> str | None:
        """Given those of its `initialize`. None if there is none, or it is not known yet."""

    @abc.abstractmethod
    def steps_done(self) -> int:
        """As `train` begins: the steps in the checkpoint that it resumes from."""

    def step_under_way(self) -> int:
        """Inside `train_step`. The first is 1, as in the log."""
        return self.steps_done() + 1

    def logged_step(self, log: Function) -> Picker:
        """Finds which step a call of the loop's `training_log` is about."""
        return lambda args, kwargs: self.steps_done()

    @abc.abstractmethod
    def holders(self, section: str) -> list[Any]:
        """The objects that hold that section of the settings, the one that counts most first."""

    @abc.abstractmethod
    def start_time(self) -> float:
        """From when the time limit counts."""

    @abc.abstractmethod
    def timers(self) -> Any: ...

    @abc.abstractmethod
    def tensorboard(self) -> Any: ...

    @abc.abstractmethod
    def wandb(self) -> Any: ...

    def other_logger(self) -> str:
        """Its name, if there is one beside TensorBoard."""
        return "W&B" if self.wandb() else ""

    @abc.abstractmethod
    def has_callbacks(self) -> bool:
        """A user's, for an event at which they are shown the gradient norm."""

    def onlooker(self) -> str:
        """Who is handed a step's numbers, other than Megatron. Empty if nobody is."""
        if self.has_callbacks():
            return "a callback"
        loop, named = sys.modules[self.loop], self.functions
        optimizer = sys.modules.get("megatron.core.optimizer.optimizer")
        handed_to = [
            *(getattr(loop, f.partition(":")[2], None) for f in (named.log, named.reduce_for_log)),
            getattr(optimizer, "clip_grad_by_total_norm_fp32", None),
            getattr(self.tensorboard(), "add_scalar", None),
        ]
        return self.other_logger() or next(filter(None, map(callers.foreign, handed_to)), "")

    def setting(self, section: str, name: str, default: Any = None) -> Any:
        """By the names of Megatron's configs, which Megatron-LM and Bridge share."""
        values = (getattr(holder, name, None) for holder in self.holders(section))
        return next((value for value in values if value is not None), default)

    def may_skip_updates(self) -> bool:
        """Megatron's optimizers do so only for an overflow, or for a norm over a threshold."""
        threshold = self.setting("optimizer", "grad_norm_skip_threshold", math.inf)
        scaled = self.setting("optimizer", "fp16") or self.setting("optimizer", "loss_scale")
        return bool(scaled) or threshold != math.inf

    def profile(self) -> Profile:
        if not (holders := self.holders("profiling")):
            return Profile(None, range(0))
        given = holders[0]
        by_torch = given.use_pytorch_profiler
        on = given.profile if hasattr(given, "profile") else by_torch or given.use_nsys_profiler
        # What an early Core has no setting for, it always collects.
        shapes = "pytorch_profiler_collect_shapes" if by_torch else "record_shapes"
        return Profile(
            tool=None if not on else "torch" if by_torch else "nsys",
            steps=range(given.profile_step_start + 1, given.profile_step_end + 1),
            ranks=given.profile_ranks,
            nvtx_ranges=getattr(given, "nvtx_ranges", False),
            shapes=getattr(given, shapes, True),
            stacks=getattr(given, "pytorch_profiler_collect_callstack", True),
            chakra=getattr(given, "pytorch_profiler_collect_chakra", False),
            tensorboard_dir=self.setting("logger", "tensorboard_dir"),
            inside_tensorboard_dir=not hasattr(given, "pytorch_profiler_collect_callstack"),
        )

    profiler_is_ours = False  # the host's swaps then hide the profiler's settings from the loop

    @contextlib.contextmanager
    def profiler_taken_over(self) -> Iterator[None]:
        self.profiler_is_ours = True
        try:
            yield
        finally:
            self.profiler_is_ours = False
