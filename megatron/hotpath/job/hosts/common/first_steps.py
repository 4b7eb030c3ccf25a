"""Checks that the phases really arrive, and are recorded, in a run's first steps.

A function can keep its name and signature, and no longer be the one that the loop calls.
"""

import contextlib
from collections.abc import Iterator

from megatron.hotpath.base import console
from megatron.hotpath.formats.phases import MARKED, OCCASIONAL, Phase
from megatron.hotpath.job.hosts.common import banner
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.step import phases

_STEPS = 2
# Not DATA, which only ranks with a loader have.
_EXPECTED = [phase for phase in MARKED if phase.key not in OCCASIONAL and phase is not Phase.DATA]


class _Watcher(phases.Listener):
    order = phases.Order.FIRST_STEPS

    def __init__(self, host: Host) -> None:
        self._host = host
        self._heard: set[Phase] = set()
        self._steps: set[int] = set()  # by the host's count, in case ours is what has failed
        self._skipped = host.setting("train", "iterations_to_skip", ())
        if host.setting("logger", "skip_train_metrics_log"):
            self._heard.add(Phase.LOGGING)
        if host.setting("model", "overlap_moe_expert_parallel_comm"):  # it is all FORWARD
            self._heard.add(Phase.BACKWARD)

    def enter(self, phase: Phase) -> None:
        self._heard.add(phase)
        if phase in (Phase.TRAIN_STEP, Phase.FORWARD, Phase.GATE):
            self._steps.add(max(phases.step, self._host.step_under_way()))
        if len(self._steps.difference(self._skipped)) > _STEPS:
            self._judge()

    def _judge(self) -> None:
        phases.remove(self)
        if missing := [phase.key for phase in _EXPECTED if phase not in self._heard]:
            banner.fault(
                "phases",
                f"the first {_STEPS} steps had no {', '.join(missing)}, so ranges, records and "
                "profiles will lack that, and a wait that is removed there may remain",
            )
        for listener in phases.listeners:
            if listener.order is phases.Order.RECORD and not getattr(listener, "steps", 0):
                banner.fault("step-record", f"none of the first {_STEPS} steps was recorded")


class _Strays(phases.Listener):
    """A script may start Megatron as usual, and then train in a loop of its own."""

    order = phases.Order.FIRST_STEPS

    def enter(self, phase: Phase) -> None:
        if phase is Phase.BACKWARD:
            phases.remove(self)
            console.say(
                "warning: a step is running outside Megatron's own training loop. Such steps have "
                "no record, audit or profile, and keep the waits that follow the update."
            )


_strays = _Strays()


def expect_the_loop() -> None:
    phases.add(_strays)


@contextlib.contextmanager
def watching(host: Host) -> Iterator[None]:
    phases.remove(_strays)
    with phases.heard_by(_Watcher(host)):
        yield
