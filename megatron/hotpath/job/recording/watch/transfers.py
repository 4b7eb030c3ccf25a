"""gloo's sends and receives, which torch's flight recorder leaves out."""

import time
from collections import deque
from typing import Any

KEPT = 2000  # as many as the flight recorder keeps

# The time, group and name of each, and for the last few their Work.
begun: deque[tuple[int, tuple[str, str], str]] = deque(maxlen=KEPT)
works: deque[Any] = deque(maxlen=8)


def note(group: Any, name: str, peer: int, work: Any) -> None:
    label = f"gloo:{name} {group.rank()}{'->' if name == 'send' else '<-'}{peer}"
    begun.append((time.time_ns(), (group.group_name, group.group_desc), label))
    works.append(work)
