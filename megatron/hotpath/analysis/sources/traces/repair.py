"""Rescue an event that is not valid JSON. Some profiler versions write names without escaping."""

import json
import re
from collections.abc import Iterator

import msgspec

from megatron.hotpath.analysis.sources.traces.event import Event, decode_event

# Accepts control bytes and NaN, and says where a value ends. Text is Latin-1 throughout this
# file, so that an offset in it is an offset in the bytes.
lenient = json.JSONDecoder(strict=False).raw_decode

# A string value runs to the first quote that is followed by another key or the object's end.
_STRING_VALUE = re.compile(
    r'("\s*+:\s*+")(.*?)(?="\s*+(?:,\s*+"[^"]{1,64}"\s*+:|\}\s*+(?:[,}\]]|\Z))|\Z)', re.DOTALL
)
_ESCAPE_OR_STRAY = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\]')
_ARGS = re.compile(r',\s*+"args"\s*+:')
_LAST_EVENT_END = re.compile(rb"\}\s*+(?=\]\s*+(?:[,}]|\Z))")


def mend(piece: bytes, *, last: bool) -> Event | None:
    """The event in `piece`, or None. `last`: it may be all that is left of a file cut short."""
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
    """Where the object at `start` ends, or None if that takes the `more` bytes still unread.

    The guess stands if the object is broken. A sound one can end before it, at the end of the
    array, or after it, when the guess fell between two objects in the event's arguments.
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
