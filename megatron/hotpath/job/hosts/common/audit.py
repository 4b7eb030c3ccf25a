"""`--hotpath-audit-steps`: every file call and host wait in those steps, with its stack.

Nothing is watched before the first of them, or after the last.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.common import loop
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.step import phases


@contextlib.contextmanager
def _auditing(host: Host) -> Iterator[None]:
    if (steps := settings.current.audit_steps) is None:
        yield
        return
    from megatron.hotpath.job.recording.audit.window import AuditWindow

    first, last = host.steps_done() + 1, host.setting("train", "train_iters")
    if steps[-1] < first or steps[0] > last:
        console.say(
            f"nothing will be audited: --hotpath-audit-steps is {steps[0]}-{steps[-1]}, "
            f"and this run does steps {first}-{last}"
        )
    with contextlib.closing(AuditWindow(steps)) as window, phases.heard_by(window):
        yield


def _starting_workers(original: Function, module: ModuleType) -> Function:
    @functools.wraps(original)
    def __init__(self: Any, loader: Any) -> None:
        if settings.current.audit_steps is None:
            return original(self, loader)
        from megatron.hotpath.job.recording.audit import workers

        workers.start_listening(original, self, loader)

    return __init__


def swaps(host: Host) -> tuple[Swap, ...]:
    return (loop.around_training(host, _auditing),)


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
    ),
    requires=("phases",),
    asked_by=("--hotpath-audit-steps",),
    needs_loop=True,
)
