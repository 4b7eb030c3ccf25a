"""Reads a rank's Python stacks from another process, through the rank's own /proc/self/mem.

A frame that changes while it is read gives the reader nonsense, but cannot harm the rank. A tool
such as py-spy would need ptrace, which most clusters do not allow. An inherited descriptor needs no
permission.

CPython's structures differ between versions. So the rank finds the offsets, by looking for values
that it knows, and then checks that they give its own stack.
"""

import contextlib
import os
import struct
import sys
from types import CodeType
from typing import NamedTuple

type Frame = tuple[str, int | None, str]  # file, line and function

_WORDS = 32  # no field that we need lies further into its structure
_MOST_FRAMES, _MOST_THREADS, _MOST_BYTES = 500, 256, 1 << 20
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by the bytes in a character
_BLANK = (lambda: None).__code__


class Layout(NamedTuple):
    """Where CPython keeps the fields that we read: addresses, and offsets in 8-byte words."""

    training_thread: int  # the address of its PyThreadState
    code_type: int
    to_the_frame: list[int]  # the pointers to follow from a thread's state
    # Offsets in a frame:
    code: int
    caller: int
    instruction: int
    # Offsets in a code object:
    file: int
    function: int
    line_table: int
    first_line_byte: int


def _words(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"{len(data) // 8}Q", data)


def _read(memory: int, address: int, words: int = _WORDS) -> tuple[int, ...]:
    return _words(os.pread(memory, 8 * words, address))


def find_layout(memory: int) -> Layout | None:
    """Return this Python's layout, or None if it is not recognised. Call on the training thread."""
    import ctypes

    get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    with contextlib.suppress(OSError, ValueError, OverflowError, StopIteration):
        layout = _search(memory, get_state())
        own = stacks(memory, layout)[layout.training_thread]
        caller = sys._getframe(1)
        if (caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name) in own:
            return layout
    return None


def _search(memory: int, state: int) -> Layout:
    own_code = sys._getframe().f_code
    here, caller = [_read(memory, id(sys._getframe(depth)))[3] for depth in (0, 1)]  # `f_frame`
    paths = []
    # Not through `_read`, whose frame would then be the thread's current one.
    for index, word in enumerate(_words(os.pread(memory, 8 * _WORDS, state))):
        if word == here:
            paths.append([index])
        with contextlib.suppress(OSError, OverflowError):  # the word is not a pointer
            if _words(os.pread(memory, 8, word)) == (here,):
                paths.append([index, 0])
    frame = _read(memory, here)
    start = id(own_code) + CodeType.__basicsize__
    probe = _BLANK.replace(co_name="probe", co_firstlineno=0x5EED1234)
    fields = os.pread(memory, CodeType.__basicsize__, id(probe))
    file, function, line_table = (
        _words(fields).index(id(each))
        for each in (probe.co_filename, probe.co_name, probe.co_linetable)
    )
    return Layout(
        state,
        id(CodeType),
        next(iter(paths)),
        [word & ~3 for word in frame].index(id(own_code)),  # the low bits may be flags
        frame.index(caller),
        next(i for i, word in enumerate(frame) if 0 <= word - start < len(own_code.co_code)),
        file,
        function,
        line_table,
        fields.index(struct.pack("i", probe.co_firstlineno)),
    )


def _text(memory: int, address: int) -> str:
    _, _, length, _, flags = _read(memory, address, 5)
    width, is_ascii = flags >> 2 & 7, flags >> 6 & 1
    header = sys.getsizeof("") - 1 + (0 if is_ascii else 16)
    data = os.pread(memory, min(length * width, _MOST_BYTES), address + header)
    return data.decode(_ENCODINGS.get(width, "ascii"), "replace")


def _frame(memory: int, layout: Layout, code: int, instruction: int) -> Frame | None:
    data = os.pread(memory, CodeType.__basicsize__, code)
    fields = _words(data)
    if fields[1] != layout.code_type or (file := _text(memory, fields[layout.file])) == "<shim>":
        return None  # such a frame only marks a call from C
    table = fields[layout.line_table]
    size = min(_read(memory, table, 3)[2], _MOST_BYTES)
    lines = _BLANK.replace(
        co_linetable=os.pread(memory, size, table + sys.getsizeof(b"") - 1),
        co_firstlineno=struct.unpack_from("i", data, layout.first_line_byte)[0],
    ).co_lines()
    offset = instruction - code - CodeType.__basicsize__
    line = next((line for begin, end, line in lines if begin <= offset < end), None)
    return file, line, _text(memory, fields[layout.function])


def _stack(memory: int, layout: Layout, state: int) -> list[Frame]:
    address = state
    found: list[Frame | None] = []
    for offset in layout.to_the_frame:
        address = _read(memory, address, offset + 1)[offset]
    while address and len(found) < _MOST_FRAMES:
        fields = _read(memory, address, max(layout.code, layout.caller, layout.instruction) + 1)
        found.append(_frame(memory, layout, fields[layout.code] & ~3, fields[layout.instruction]))
        address = fields[layout.caller]
    return [frame for frame in found if frame]


def stacks(memory: int, layout: Layout) -> dict[int, list[Frame]]:
    """Return each thread's frames, innermost first. The training thread comes last."""
    found: dict[int, list[Frame]] = {}
    # A thread's state begins with pointers to the previous and the next thread.
    for direction in (0, 1):
        state = layout.training_thread
        with contextlib.suppress(OSError, ValueError, OverflowError):  # a thread has just ended
            while (state := _read(memory, state, 2)[direction]) and len(found) < _MOST_THREADS:
                if state in found:
                    break
                found[state] = _stack(memory, layout, state)
    return found | {layout.training_thread: _stack(memory, layout, layout.training_thread)}
