"""The `verify` patch: redirects a job's outputs, watches its first steps, and then ends it.

`install()` adds it only under `hotpath verify`. It is in the stock run too, so it has nothing but
hooks, and needs no other patch. The loop ends by the path that a time limit takes, which leaves
`train_iters` and the learning-rate schedule alone.
"""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_pre_hook

from megatron.hotpath.base.settings import Settings
from megatron.hotpath.engine import Call, Patch, Swap, current
from megatron.hotpath.job.loops import BRIDGE, MEGATRON_LM, Loop, for_each_loop
from megatron.hotpath.job.monitors.verify import outputs
from megatron.hotpath.job.monitors.verify.observer import Observer, is_a_steps_result
from megatron.hotpath.job.monitors.verify.session import Session, applied_patches

_NAME = "verify"
_UNKNOWN_LOOP = (
    "the job trains outside Megatron-LM's and Bridge's `train`, so its steps cannot be followed"
)


def _configs(loop: Loop) -> list[Any]:
    return [config for section in outputs.SECTIONS for config in loop.configs(section)]


def _sections(container: Any) -> list[Any]:
    return list(getattr(container, "__dict__", {}).values())


class _Hooks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._observer: Observer | None = None
        self._update_guard: Any = None

    def install(self) -> None:
        self._session.set_variables()
        self._update_guard = register_optimizer_step_pre_hook(self._refuse_an_update)

    def remove_guard(self) -> None:
        self._update_guard.remove()

    def _refuse_an_update(self, *_: object) -> None:
        """Stop a loop that we do not know before its first update, since we could never end it."""
        # Megatron makes an empty update to allocate the state that it then loads.
        callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
        if not any(word in name for name in callers for word in ("setup", "state_dict")):
            self._session.stop(_UNKNOWN_LOOP)

    # The settings are redirected as soon as they are complete, and again before each use, since a
    # script may change them in between.

    @contextlib.contextmanager
    def validating_flags(self, args: Any, call: Call) -> Iterator[None]:
        self._session.greet()
        yield  # a fork may derive --load from --save here
        self._session.redirect([args])

    @contextlib.contextmanager
    def validating_config(self, call: Call) -> Iterator[None]:
        self._session.greet()
        yield
        self._session.redirect(_sections(call.arguments["cfg"]))

    def initializing(self, loop: Loop, call: Call) -> None:
        self._session.greet()
        if loop is BRIDGE:
            self._session.redirect(_sections(call.arguments.get("cfg")))
        elif loop.setting_at_start(call.arguments, "train", "micro_batch_size") is not None:
            self._session.redirect(_configs(loop))

    @contextlib.contextmanager
    def training(self, loop: Loop) -> Iterator[None]:
        session = self._session
        self.remove_guard()
        session.greet()
        session.redirect(_configs(loop), resumed=True)
        self._check_the_loop(loop)
        applied = applied_patches()
        observer = self._observer = Observer(loop, session.request.steps)
        session.note_progress(0)
        ending: SystemExit | None = None
        try:
            yield
        except SystemExit as leaving:
            if leaving.code:
                raise
            ending = leaving
        finally:
            self._observer = None
            observer.close()
        if not observer.steps_ended and not observer.is_in_a_step:
            session.stop(f"the job has no step left to run: it is at step {loop.steps_done()}")
        session.report(loop, observer, applied)
        if ending:
            raise ending

    def _check_the_loop(self, loop: Loop) -> None:
        (own,) = (status for status in current.statuses() if status.patch.name == _NAME)
        if own.detail:
            self._session.stop(f"this training loop cannot be followed: verify is {own.detail}")
        if not loop.model():
            self._session.stop("this training loop cannot be followed: `train` has no `model` list")
        folder = getattr(loop.tensorboard(), "log_dir", None)
        if folder and not self._session.outputs.holds(folder):
            self._session.stop(
                f"TensorBoard was opened in {folder} before verify could redirect it. Call "
                "hotpath.install() before Megatron parses its flags, or use -m megatron.hotpath.run"
            )

    @contextlib.contextmanager
    def stepping(self, loop: Loop, call: Call) -> Iterator[None]:
        if (observer := self._observer) is None:
            self._session.stop(_UNKNOWN_LOOP)
        if observer.steps_ended >= self._session.request.steps:
            self._session.stop("this training loop went on after it was told to exit")
        yield
        if not is_a_steps_result(call.result):
            self._session.stop("this `train_step` does not return what Megatron's does")
        observer.trained(call.result)

    @contextlib.contextmanager
    def evaluating(self, loop: Loop, call: Call) -> Iterator[None]:
        yield
        losses = call.result[0] if isinstance(call.result, tuple) else None
        if self._observer and isinstance(losses, Mapping):
            self._observer.evaluated(losses)

    @contextlib.contextmanager
    def deciding_to_exit(self, loop: Loop, call: Call) -> Iterator[None]:
        yield
        if (observer := self._observer) is None or not observer.is_in_a_step:
            self._session.stop("the script has replaced `train_step`, so its losses cannot be seen")
        observer.end_step()
        self._session.note_progress(observer.steps_ended)
        if observer.steps_ended >= self._session.request.steps:
            call.result = True
        else:
            observer.begin_step()


def _loop_swaps(hooks: _Hooks, loop: Loop) -> tuple[Swap, ...]:
    # With `provides`, a function that a fork lacks leaves the other hooks in, to stop the job.
    return (
        loop.hook("initialize", hooks.initializing, optional=True),
        loop.hook("train_step", hooks.stepping, provides="the losses"),
        loop.hook("evaluate", hooks.evaluating, optional=True),
        loop.hook("decide_exit", hooks.deciding_to_exit, provides="a way to end the job"),
        loop.while_training(hooks.training, provides="the loop"),
    )


class TakenOver(NamedTuple):
    settings: Settings
    patches: list[Patch]


def take_over(folder: str, settings: Settings, patches: Sequence[Patch]) -> TakenOver:
    """Return the settings and the patches for the launch whose request is in `folder`."""
    session = Session(Path(folder), settings)
    hooks = _Hooks(session)
    flags = MEGATRON_LM.around_validation(hooks.validating_flags)
    patch = Patch(
        name=_NAME,
        reason="Ends the job after a few steps, and reports them to `hotpath verify`.",
        swaps=(
            dataclasses.replace(flags, provides="the job's flags"),
            Swap(
                "megatron.bridge.training.config:runtime_config_update",
                hook=hooks.validating_config,
                parameters=("cfg",),
                provides="the job's config",
                loop=BRIDGE.module,
            ),
            *for_each_loop(functools.partial(_loop_swaps, hooks)),
        ),
        essential=True,
        on_install=hooks.install,
        on_uninstall=hooks.remove_guard,
    )
    return TakenOver(session.settings(patches), [*patches, patch])
