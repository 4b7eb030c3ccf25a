"""The `audit` patch: lists every file call and host wait in the steps of `--hotpath-audit-steps`.

It watches nothing outside those steps, and imports the rest of this package only if it has some.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.loops import CORE, LOOPS, Loop
from megatron.hotpath.job.step import phases


@contextlib.contextmanager
def _auditing(loop: Loop) -> Iterator[None]:
    if (steps := settings.current.audit_steps) is None:
        yield
        return
    from megatron.hotpath.job.monitors.audit.window import AuditWindow

    first, last = loop.steps_done() + 1, loop.setting("train", "train_iters")
    if last is not None and (steps[-1] < first or steps[0] > last):
        console.say(
            f"nothing will be audited: --hotpath-audit-steps is {steps[0]}-{steps[-1]}, "
            f"and this run does steps {first}-{last}"
        )
    with contextlib.closing(AuditWindow(steps, loop.framework)) as window, phases.listening(window):
        yield


def _starting_workers(original: Function) -> Function:
    def __init__(self: Any, loader: Any) -> None:
        if settings.current.audit_steps is None:
            return original(self, loader)
        from megatron.hotpath.job.monitors.audit import workers

        workers.start_workers(original, self, loader)

    return __init__


PATCH = Patch(
    name="audit",
    reason="Lists the file calls and host waits in the steps that --hotpath-audit-steps names.",
    swaps=(
        Swap(
            "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__",
            _starting_workers,
            parameters=("loader",),
            provides="loader workers",
        ),
        *(loop.while_training(_auditing) for loop in (*LOOPS, CORE)),
    ),
    requires=("phases",),
    asked_by=("--hotpath-audit-steps",),
    needs_loop=True,
)
