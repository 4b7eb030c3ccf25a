"""Rescue an event that is not valid JSON. Some profiler versions write names without escaping."""

import json
import re
from collections.abc import Iterator

import msgspec

from megatron.hotpath.analysis.traces.event import Event, decode_event

# Accepts control bytes and NaN, and says where a value ends. Text is Latin-1 throughout this
# file, so that an offset in it is an offset in the bytes.
lenient = json.JSONDecoder(strict=False).raw_decode

# A string value runs to the first quote that is followed by another key or the object's end.
_STRING_VALUE = re.compile(
    r'("\s*+:\s*+")(.*?)(?="\s*+(?:,\s*+"[^"]{1,64}"\s*+:|\}\s*+(?:[,}\]]|\Z))|\Z)', re.DOTALL
)
_ESCAPE_OR_STRAY = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\]')
_ARGS = re.compile(r',\s*+"args"\s*+:')
_EVENT_END = re.compile(r"\}\s*+(?=\]\s*+(?:[,}]|\Z))")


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


def end_of_last_event(piece: bytes) -> int | None:
    """Where a broken event stops if the array closes after it."""
    match = _EVENT_END.search(piece.decode("latin-1"))
    return match.end() if match else None


def _attempts(text: str, last: bool) -> Iterator[str]:
    yield text
    yield _escaped(text)
    if not last and (args := _ARGS.search(text)):
        yield _escaped(text[: args.start()] + "}")  # the times matter more than the arguments


def _escaped(text: str) -> str:
    def escape(value: re.Match[str]) -> str:
        return value[1] + _ESCAPE_OR_STRAY.sub(lambda m: m[1] or "\\" + m[0], value[2])

    return _STRING_VALUE.sub(escape, text)
