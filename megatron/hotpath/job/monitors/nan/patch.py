"""The `nan-origin` patch: says in which module, and on which rank, a NaN or an Inf was born.

Megatron only says that a loss or a bucket of gradients was not finite, often on many ranks. When a
check fails, we look at the weights and gradients, and follow the step's rerun with hooks.

Nothing runs until a check has failed. The job then ends with the exit code and the checkpoint that
it would have had anyway.
"""

import contextlib
from collections.abc import Iterator

from megatron.hotpath.engine import Patch, Swap, banner
from megatron.hotpath.job.loops import Loop, for_each_loop
from megatron.hotpath.job.monitors.nan import history
from megatron.hotpath.job.step import check_queue

_NAME = "nan-origin"


@contextlib.contextmanager
def _training(loop: Loop) -> Iterator[None]:
    try:  # it needs msgspec, and a job can train without that
        from megatron.hotpath.job.monitors.nan.investigation import Investigation
    except ImportError as error:
        banner.fault(_NAME, str(error))
        yield
        return
    check_queue.investigator = investigation = Investigation(loop)
    try:
        yield
    except SystemExit as leaving:
        if not leaving.code:
            investigation.look_at_the_log()
        raise
    else:
        investigation.look_at_the_log()
    finally:
        check_queue.investigator = None
        investigation.close()
        history.calls.clear()


def _loop_swaps(loop: Loop) -> tuple[Swap, ...]:
    return (
        loop.swap("log", hook=history.calls.append, provides="the numbers of the steps before"),
        loop.while_training(_training),
    )


PATCH = Patch(
    name=_NAME,
    reason="Finds the module and the rank in which a NaN was born.",
    swaps=for_each_loop(_loop_swaps),
    requires=("phases", "deferred-checks"),
    needs_loop=True,
    fixed_once_training=True,
)
