"""Decodes the events of a Chrome trace, and repairs those that are not valid JSON.

Some profiler versions write names without escaping them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec


class Args(msgspec.Struct, frozen=True, gc=False):
    correlation: int | None = None  # shared by a launch and the device event it caused
    call_stack: Any = msgspec.field(default=None, name="Call stack")  # before torch 1.12
    # A collective's process group.
    group: Any = msgspec.field(default=None, name="Process Group Name")


class Event(msgspec.Struct, gc=False):
    """The fields of an event that the analysis uses. The decoder skips all others."""

    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: Args | None = None


# Decoding is not strict, because some exporters write numbers as strings.
decode_event = msgspec.json.Decoder(Event, strict=False).decode
decode_events = msgspec.json.Decoder(list[Event], strict=False).decode


# This decoder accepts control bytes and NaN, and says where a value ends. Text is Latin-1
# throughout this file, so that an offset in the text is also an offset in the bytes.
lenient = json.JSONDecoder(strict=False).raw_decode

# A string value runs to the first quote that is followed by another key or the object's end.
_STRING_VALUE = re.compile(
    r'("\s*+:\s*+")(.*?)(?="\s*+(?:,\s*+"[^"]{1,64}"\s*+:|\}\s*+(?:[,}\]]|\Z))|\Z)', re.DOTALL
)
_ESCAPE_OR_STRAY = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\]')
_ARGS = re.compile(r',\s*+"args"\s*+:')
_LAST_EVENT_END = re.compile(rb"\}\s*+(?=\]\s*+(?:[,}]|\Z))")


def mend(piece: bytes, *, last: bool) -> Event | None:
    """Return the repaired event in `piece`, or None if it cannot be repaired.

    `last` means that `piece` ends the buffer, and so may be the stump of a file that was cut short.
    """
    for attempt in _attempts(piece.decode("latin-1"), last):
        try:
            text = attempt.encode("latin-1").decode("utf-8", "replace")
            value, _ = lenient(text)
            if not isinstance(value, dict):
                return None
            if not isinstance(value.get("args"), dict):
                value.pop("args", None)
            # NaN becomes null, and half a surrogate pair a question mark.
            clean = json.loads(
                json.dumps(value, ensure_ascii=False).encode("utf-8", "replace"),
                parse_constant=lambda _: None,
            )
            return decode_event(msgspec.json.encode(clean))
        except (ValueError, OverflowError, msgspec.MsgspecError):
            continue
    return None


def find_end(buffer: bytes, start: int, guess: int, *, more: bool) -> int | None:
    """Return where the object at `start` ends, or None if finding out takes `more` unread bytes.

    If the object is broken, `guess` is returned. A valid object can end before the guess, at the
    end of the array, or after it, when the guess fell between two objects in the event's arguments.
    """
    end = min(guess, start + 4096)
    while True:
        text = buffer[start:end].decode("latin-1")
        try:
            return start + lenient(text)[1]
        except json.JSONDecodeError as error:
            ran_out = error.pos >= len(text) - 8 or error.msg.startswith("Unterminated")
        except ValueError:  # an integer of thousands of digits
            ran_out = False
        if not ran_out or end == len(buffer):
            break
        end = min(len(buffer), 2 * end - start + 64)
    if more and (ran_out or guess == len(buffer)):
        return None
    closing = _LAST_EVENT_END.search(buffer, start, guess)
    return closing.end() if closing else guess


def _attempts(text: str, last: bool) -> Iterator[str]:
    yield text
    yield _escaped(text)
    if not last and (args := _ARGS.search(text)):
        yield _escaped(text[: args.start()] + "}")  # the times matter more than the arguments


def _escaped(text: str) -> str:
    def escape(value: re.Match[str]) -> str:
        return value[1] + _ESCAPE_OR_STRAY.sub(lambda m: m[1] or "\\" + m[0], value[2])

    return _STRING_VALUE.sub(escape, text)
