import codecs
import gzip
import io
import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.hotpath.analysis.sources.traces.reader import (
    MAX_DEPTH,
    MAX_EVENT_BYTES,
    BadTraceError,
    Reader,
    TraceBytes,
)

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)

# Text and arguments that look like the gap between two events are what could mislead the reader.
names = st.text(max_size=8) | st.sampled_from(['},{"ph":', "}, {", "]}", "\\", '"traceEvents":['])
arguments = st.recursive(
    names | st.integers(-9, 9) | st.none() | st.just([{"name": 1}, {"ph": "X"}, {"ts": 2}]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["ph", "name", "x"]), inner)
    ),
    max_leaves=6,
)
event_lists = st.lists(st.tuples(names, arguments), max_size=12).map(
    lambda pairs: [event(i, name, value) for i, (name, value) in enumerate(pairs)]
)
block_sizes = st.sampled_from([1, 7, 64, 300, 1 << 20])


def event(ts, name="op", value=0):
    return {"ph": "X", "name": name, "ts": ts, "dur": 1, "args": {"value": value}}


def read(data, block_bytes=1 << 20):
    reader = Reader(TraceBytes(io.BufferedReader(io.BytesIO(data)), lambda _: None), block_bytes)
    return [(e.ts, e.name) for block in reader.blocks() for e in block], reader


def expected(events):
    return [(e["ts"], e["name"]) for e in events]


def around(middle, last=False):
    good = [json.dumps(event(ts)).encode() for ts in (1, 3)]
    pieces = [*good, middle] if last else [good[0], middle, good[1]]
    return b'{"traceEvents": [' + b",\n".join(pieces) + b'], "distributedInfo": {"rank": 5}}'


@seeded
@given(event_lists, block_sizes, st.sampled_from([None, 2]), st.booleans(), st.booleans())
def test_any_layout_and_block_size_gives_what_json_gives(events, block, indent, zipped, job_last):
    parts = [("distributedInfo", {"rank": 3}), ("traceEvents", events)]
    document = dict(reversed(parts) if job_last else parts) | {"devices": [{"id": 0}, {"id": 1}]}
    data = json.dumps(document, indent=indent, ensure_ascii=False).encode()
    got, reader = read(gzip.compress(data) if zipped else data, block)
    assert got == expected(events)
    assert (reader.job, reader.closed, reader.skipped, reader.mended) == ({"rank": 3}, True, 0, 0)


@seeded
@given(st.lists(names, min_size=1, max_size=12), block_sizes, st.data())
def test_a_cut_anywhere_keeps_every_whole_event(texts, block, data):
    events = [event(i, name) for i, name in enumerate(texts)]
    pieces = [json.dumps(e).encode() for e in events]
    whole = b"[" + b",".join(pieces)
    cut = data.draw(st.integers(1, len(whole)))
    complete = sum(len(b"[" + b",".join(pieces[: i + 1])) <= cut for i in range(len(pieces)))
    got, reader = read(whole[:cut], block)
    assert got == expected(events[:complete])
    assert not reader.closed


@seeded
@given(st.binary(min_size=1, max_size=6), st.integers(0, 55), block_sizes)
def test_damage_inside_one_event_spares_the_others(noise, at, block):
    pieces = [json.dumps(event(ts)).encode() for ts in range(8)]
    pieces[3] = pieces[3][: 8 + at] + noise + pieces[3][8 + at :]
    got, _ = read(b"[" + b",".join(pieces) + b"]", block)
    assert {0, 1, 2, 4, 5, 6, 7} <= {ts for ts, _ in got}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("block", [16, 1 << 20])
@pytest.mark.parametrize(
    ("raw", "name"),
    [
        (b"a\x01\n\tb", "a\x01\n\tb"),
        (rb"C:\work\q.py", r"C:\work\q.py"),
        (b"ends with \\", "ends with \\"),
        (rb"half \ud800", "half ?"),
        (b'say "hi" now', 'say "hi" now'),
        (b'one " quote', 'one " quote'),
        (b'f("a", "b")', 'f("a", "b")'),
        (b"caf\xe9 \xc3\xa9", "caf\ufffd \xe9"),
    ],
)
def test_a_name_that_is_not_valid_json_is_repaired(raw, name, block, last):
    broken = b'{"ph": "X", "name": "' + raw + b'", "ts": 2, "dur": 1, "args": {"a": 1}}'
    got, reader = read(around(broken, last), block)
    assert sorted(got) == [(1, "op"), (2, name), (3, "op")]
    assert (reader.mended, reader.skipped, reader.closed, reader.job) == (1, 0, True, {"rank": 5})


@pytest.mark.parametrize("args", [b'{"in": [""x""]}', b'{"GB/s": inf}', b'{"n": NaN}', b"[1]"])
def test_broken_arguments_do_not_cost_the_event(args):
    got, _ = read(around(b'{"ph": "X", "name": "op", "ts": 2, "dur": 1, "args": ' + args + b"}"))
    assert [ts for ts, _ in got] == [1, 2, 3]


@pytest.mark.parametrize("rubbish", [b'{"ph": "X", "ts": [}', b'{"ph": "X", "ts": "soon"}', b"12"])
def test_an_event_past_repair_is_counted(rubbish):
    got, reader = read(around(rubbish))
    assert ([ts for ts, _ in got], reader.skipped) == ([1, 3], 1)


@pytest.mark.parametrize("block", [16, 1 << 20])
def test_a_list_inside_a_broken_event_does_not_end_the_trace(block):
    broken = b'{"ph": "X", "name": "a"b", "args": {"in": [{"name": "x"}, {"name": "y"}]}}'
    got, reader = read(around(broken), block)
    assert (got[-1], reader.closed, reader.job) == ((3, "op"), True, {"rank": 5})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(encoding):
    assert read(codecs.encode(json.dumps([event(1, "é")]), encoding))[0] == [(1, "é")]


def test_a_cut_gzip_stream_gives_all_that_it_holds():
    zipped = gzip.compress(json.dumps([event(ts) for ts in range(5000)]).encode())
    cut = zipped[: len(zipped) // 2]
    got, reader = read(cut)
    assert len(got) == zlib.decompressobj(31).decompress(cut).count(b"}}") > 1000
    assert not reader.closed


def test_nesting_is_read_up_to_the_limit():
    def nested(depth):
        value = b"[" * (depth - 2) + b"]" * (depth - 2)
        return around(b'{"ph": "X", "args": {"a": ' + value + b"}}")

    assert len(read(nested(MAX_DEPTH))[0]) == 3
    for depth in (MAX_DEPTH + 1, 200_000):
        with pytest.raises(BadTraceError, match=f"nested over {MAX_DEPTH}"):
            read(nested(depth))


def test_brackets_in_names_are_not_nesting():
    assert len(read(json.dumps([event(ts, "[{" * 200) for ts in range(9)]).encode())[0]) == 9


def test_an_event_is_read_up_to_the_size_limit():
    assert len(read(around(json.dumps(event(2, "x" * (3 << 20))).encode()))[0]) == 3
    with pytest.raises(BadTraceError, match="event of over 16 MB"):
        read(around(json.dumps(event(2, "x" * MAX_EVENT_BYTES)).encode()))
