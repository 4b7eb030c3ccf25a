"""Notes what torch's flight recorder leaves out: gloo's transfers, and the end of all groups."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.base.wrapping import Function, with_code_name
from megatron.hotpath.engine import Call, Swap

MAX_TRANSFERS = 2000  # as many as the flight recorder keeps

# For each of gloo's transfers: its time in ns, its group's name and description, and its label.
transfers: deque[tuple[int, tuple[str, str], str]] = deque(maxlen=MAX_TRANSFERS)
transfer_works: deque[Any] = deque(maxlen=8)  # the `Work` of each of the latest transfers
# Groups that are made after the default group was destroyed get the old groups' names. The flight
# recorder keeps the old calls, which would then look like the new groups'.
groups_began_ns = 0


def _note_transfer(group: Any, name: str, peer: int, work: Any) -> None:
    label = f"gloo:{name} {group.rank()}{'->' if name == 'send' else '<-'}{peer}"
    transfers.append((time.time_ns(), (group.group_name, group.group_desc), label))
    transfer_works.append(work)


def _noting_transfers(name: str) -> Swap:
    def replace(original: Function) -> Function:
        def transfer(self: Any, *args: Any, **kwargs: Any) -> Any:
            work = original(self, *args, **kwargs)
            if len(args) > 1 and work is not None and not args[0][0].is_cuda:
                _note_transfer(self, name, args[1], work)
            return work

        return with_code_name(transfer, name)

    return Swap(f"torch.distributed:ProcessGroup.{name}", replace, provides=f"gloo's {name}")


@contextlib.contextmanager
def _destroying_groups(call: Call) -> Iterator[None]:
    global groups_began_ns
    transfers.clear()
    transfer_works.clear()  # a `Work` may keep its group's connections open
    yield
    if not call.module.is_initialized():
        groups_began_ns = time.time_ns()


SWAPS = (
    _noting_transfers("send"),
    _noting_transfers("recv"),
    Swap("torch.distributed:destroy_process_group", hook=_destroying_groups, aliases=False),
)
