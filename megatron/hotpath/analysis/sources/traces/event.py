"""The fields of a Chrome trace event that we use. The decoder skips all others."""

from typing import Any

import msgspec


class Args(msgspec.Struct, frozen=True, gc=False):
    correlation: int | None = None  # shared by a launch and the device event it caused
    call_stack: Any = msgspec.field(default=None, name="Call stack")  # before torch 1.12
    group: Any = msgspec.field(default=None, name="Process Group Name")  # of a collective


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: Args | None = None


# Not strict: some exporters write numbers as strings.
decode_event = msgspec.json.Decoder(Event, strict=False).decode
decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
