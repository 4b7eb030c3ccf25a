"""One rank's part in a launch by `hotpath verify`: its request, its settings and its report."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch.distributed as dist

from megatron.hotpath.base import console, cores
from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.base.settings import Settings
from megatron.hotpath.engine import Patch, State, current
from megatron.hotpath.formats import verification
from megatron.hotpath.job.loops import Loop
from megatron.hotpath.job.monitors.verify import digests, repeatable
from megatron.hotpath.job.monitors.verify.observer import Observer
from megatron.hotpath.job.monitors.verify.outputs import Redirection

_PROGRESS_SECONDS = 2


def applied_patches() -> set[str]:
    return {status.patch.name for status in current.statuses() if status.state is State.APPLIED}


class Session:
    def __init__(self, folder: Path, users: Settings) -> None:
        """Read the request in `folder`. `users` are the settings of the user's own command."""
        self._folder, self._users = folder, users
        self.outputs = Redirection(folder / verification.OUTPUTS)
        self._greeted = self._started = False
        self._last_progress = 0.0
        try:
            data = (folder / verification.REQUEST).read_bytes()
        except OSError as error:
            raise HotpathError(
                f"this job was started by `hotpath verify`, but cannot read {folder} "
                f"({error.strerror}). Give verify a --scratch folder that every node and container "
                "has at the same path, and a command that waits for its job"
            ) from None
        try:
            self.request = msgspec.json.decode(data, type=verification.Request)
        except msgspec.DecodeError:
            raise HotpathError("this job has another release of hotpath than verify has") from None
        try:
            (folder / verification.INSTALLED).touch()
        except OSError as error:
            raise HotpathError(f"verify cannot write in {folder}: {error.strerror}") from None

    def settings(self, patches: Sequence[Patch]) -> Settings:
        """Return this launch's settings. It names each patch to disable: `all` would spare some."""
        users = self._users
        optional = {patch.name for patch in patches if not patch.essential}
        return dataclasses.replace(
            users,
            disable=users.disable | (optional if self.request.stock else set(self.request.disable)),
            dir=users.dir and self.outputs.folder / "record",
            audit_steps=None,  # we count the waits ourselves, and an audit would slow timed steps
        )

    def stop(self, why: str) -> NoReturn:
        with contextlib.suppress(OSError):
            verification.write(self._folder / verification.PROBLEM, why.encode(errors="replace"))
        console.stop(HotpathError(f"verify: {why}"))

    def set_variables(self) -> None:
        os.environ.update(verification.offline_variables(self._folder, os.environ))
        if self.request.deterministic:
            repeatable.turn_on()

    def greet(self) -> None:
        """Say that this process is about to set up a job, or stop a job that proves nothing."""
        if self._greeted:
            return
        self._greeted = True
        print(f"{console.PREFIX} {verification.GREETING}\n", end="", flush=True)
        if "all" in self._users.disable and not self._users.enable:
            self.stop(
                "the command has --hotpath-disable all or HOTPATH_DISABLE=all, so there is no "
                "patch to verify. Take that out: verify makes the stock run itself"
            )
        if any(self._folder.glob(verification.REPORTS)):
            self.stop("the command starts a second job after the first. Give it only one")

    def redirect(self, configs: Iterable[Any], resumed: bool = False) -> None:
        self.outputs.apply(configs, resumed)
        if not self._started:
            self._started = True
            self.set_variables()  # again, since the script may have set its own meanwhile
            (self._folder / verification.STARTED).touch()

    def note_progress(self, steps: int) -> None:
        if dist.get_rank() == 0 and time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            verification.write(self._folder / verification.PROGRESS, b"%d" % steps)

    def report(self, loop: Loop, observer: Observer, applied_at_start: set[str]) -> None:
        core, record_dir = cores.imported(), self._users.record_dir(self.outputs.tensorboard_dir)
        report = verification.Report(
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            megatron=_valid_text(f"{core.version} from {core.folder}"),
            device=self._users.device,
            steps=observer.read(),
            losses=list(observer.losses),
            digests=digests.of(loop.model(), loop.optimizer()),
            waits=observer.waits,
            patches=self._patch_states(applied_at_start | applied_patches()),
            user_disables=sorted(self._users.disable),
            record_dir=_valid_text(str(record_dir)) if record_dir else None,
            turned_off=sorted(self.outputs.turned_off),
        )
        path = verification.report_file(self._folder, report.rank)
        verification.write(path, msgspec.json.encode(report))

    def _patch_states(self, applied: set[str]) -> list[verification.PatchState]:
        engine, states = current.engine, []
        for status in current.statuses():
            patch = status.patch
            if engine and not patch.essential:
                enabled = patch.name in self._users.enable
                stands_for = {name for swap in patch.swaps for name in swap.stood_for}
                states.append(
                    verification.PatchState(
                        patch.name,
                        applied=patch.name in applied,
                        unused=status.called is False,
                        disabled=status.state is State.DISABLED,
                        enabled=enabled,
                        forced=enabled and bool(stands_for & engine.edited),
                        stepped_aside=patch.name in engine.aside,
                        requires=list(patch.requires),
                    )
                )
        return states


def _valid_text(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
