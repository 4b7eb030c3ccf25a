"""Checks that the phases really arrive in a run's first steps.

In a fork, a function can keep its name and signature, and no longer be the one that the loop calls.
"""

import contextlib
from collections.abc import Iterator

from megatron.hotpath.engine import banner
from megatron.hotpath.formats.phases import MARKED, OCCASIONAL, Phase
from megatron.hotpath.job.loops.loop import Loop
from megatron.hotpath.job.step import phases

_STEPS = 2
# DATA is left out, because only the ranks with a loader have it.
_EXPECTED = [phase for phase in MARKED if phase.key not in OCCASIONAL and phase is not Phase.DATA]


class _MissingPhases(phases.Listener):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._seen: set[Phase] = set()
        self._steps: set[int] = set()  # by the loop's count too, in case ours is what has failed
        self._skipped = loop.setting("train", "iterations_to_skip", ())
        if loop.setting("logger", "skip_train_metrics_log") or not loop.functions.log:
            self._seen.add(Phase.LOGGING)
        if loop.setting("model", "overlap_moe_expert_parallel_comm"):  # it is all FORWARD
            self._seen.add(Phase.BACKWARD)
        if not loop.has_gate:
            self._seen.add(Phase.GATE)

    def enter(self, phase: Phase) -> None:
        self._seen.add(phase)
        if phase in (Phase.TRAIN_STEP, Phase.FORWARD, Phase.GATE):
            self._steps.add(max(phases.step, self._loop.step_under_way()))
        if len(self._steps.difference(self._skipped)) > _STEPS:
            self._report()

    def _report(self) -> None:
        phases.remove(self)
        if missing := [phase.key for phase in _EXPECTED if phase not in self._seen]:
            banner.fault(
                "phases",
                f"the first {_STEPS} steps had no {', '.join(missing)}, so ranges, records and "
                "profiles will lack that, and a wait that is removed there may remain",
            )
        for listener in phases.listeners:
            listener.check_working(_STEPS)


@contextlib.contextmanager
def checking(loop: Loop) -> Iterator[None]:
    if not loop.functions.train_step:  # we do not know which phases its steps have
        yield
        return
    with phases.listening(_MissingPhases(loop)):
        yield
