"""`--hotpath-audit-steps`: every file call and host wait in those steps, with its stack.

Nothing is wrapped or watched before the first of them, and nothing is left after the last.
"""

import contextlib
from collections.abc import Iterator

from megatron.hotpath.base import console, settings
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


def swaps(host: Host) -> tuple[Swap, ...]:
    return (loop.around_training(host, _auditing),)


PATCH = Patch(
    name="audit",
    reason="Lists the file calls and host waits in the steps that --hotpath-audit-steps names.",
    swaps=(),
    requires=("phases",),
    asked_by=("--hotpath-audit-steps",),
    needs_loop=True,
)
