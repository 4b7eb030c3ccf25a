"""`hotpath status` on flight-recorder dumps."""

import json
import os
import pickle
import shutil

import pytest

from megatron.hotpath.commands import main
from tests import jobs

PUBLIC = jobs.ROOT.parent / "shared/public/flight-recorder"  # not ours to ship


def dump(*calls, ranks=4):
    """Each call is a group, a name and a size. A name that ends in ! is unfinished."""
    entries, counts = [], {}
    for group, name, size in calls:
        transfer = name.startswith(("send", "recv"))
        counts[group] = counts.get(group, 0) + (not transfer)
        entries.append(
            {
                "process_group": (group, f"GROUP_{group}"),
                "profiling_name": f"nccl:{name.rstrip('!')}",
                "collective_seq_id": counts[group],
                "is_p2p": transfer,
                "input_sizes": [[size]],
                "retired": not name.endswith("!"),
                "frames": [
                    {"name": name.rstrip("!"), "filename": "/project/train.py", "line": size}
                ],
            }
        )
    groups = {g: {"desc": f"GROUP_{g}", "ranks": str(list(range(ranks)))} for g in ("0", "1")}
    return {"version": "2.10", "pg_config": groups, "entries": entries}


def status(folder, capsys, dumps=(), encode=pickle.dumps):
    for rank, each in enumerate(dumps):
        (folder / f"nccl_trace_rank_{rank}").write_bytes(encode(each))
    assert main(["status", str(folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    return [each["rank"] for each in found["culprits"]], found


STEPS = [("0", "all_reduce", 1), ("1", "broadcast", 2)] * 6
BEGUN = dump(*STEPS, ("0", "all_reduce!", 1))
CASES = {
    "has not begun it": ([BEGUN, BEGUN, dump(*STEPS), BEGUN], [2]),
    "another size": ([BEGUN, dump(*STEPS, ("0", "all_reduce!", 3)), BEGUN, BEGUN], [1]),
    "most have another size": ([BEGUN, *[dump(*STEPS, ("0", "all_reduce!", 3))] * 3], [1, 2, 3]),
    "skips it": ([BEGUN, BEGUN, BEGUN, dump(*STEPS, ("1", "broadcast!", 2))], [3]),
    "a chain": (
        [BEGUN, dump(*STEPS, ("1", "recv 1<-2!", 2)), dump(*STEPS), BEGUN],
        [2],
    ),
    "all have begun it": ([BEGUN] * 4, []),
}


@pytest.mark.parametrize(
    "encode", [pickle.dumps, lambda d: json.dumps(d).encode()], ids=["pickle", "json"]
)
@pytest.mark.parametrize("name", CASES)
def test_verdicts(tmp_path, capsys, name, encode):
    dumps, expected = CASES[name]
    culprits, found = status(tmp_path, capsys, dumps, encode)
    assert (found["state"], culprits, found["warnings"]) == ("hung", expected, [])
    assert ("Cannot tell" in found["evidence"]) == (not expected) and not found["next"]


def test_with_nothing_unfinished_there_is_no_hang(tmp_path, capsys):
    assert status(tmp_path, capsys, [dump(*STEPS)] * 4)[1]["state"] == "stopped"


def test_a_cut_or_missing_dump_is_a_warning(tmp_path, capsys):
    status(tmp_path, capsys, [BEGUN, dump(*STEPS), BEGUN])
    cut = tmp_path / "nccl_trace_rank_2"
    cut.write_bytes(cut.read_bytes()[:200])
    culprits, found = status(tmp_path, capsys)
    assert culprits == [1]
    assert found["warnings"] == [
        "The dump of rank 2 is cut or damaged.",
        "There is no dump of rank 3.",
    ]


def test_no_class_is_unpickled(tmp_path, capsys):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    _, found = status(tmp_path, capsys, [BEGUN, BEGUN | {"extra": MakesAFolder()}, BEGUN, BEGUN])
    assert not (tmp_path / "made").exists() and "rank 1 is cut or damaged" in found["warnings"][0]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs nvidia-resiliency-ext's sample dumps")
@pytest.mark.parametrize(("name", "expected"), [("gpu_error_1st", [12]), ("lock_gil_1st", [9, 14])])
def test_published_hangs(tmp_path, capsys, name, expected):
    assert status(PUBLIC / name, capsys)[0] == expected
    for file in (PUBLIC / name).iterdir():
        if file.name != "_dump_3":
            shutil.copyfile(file, tmp_path / file.name)
    culprits, found = status(tmp_path, capsys)
    assert (culprits, found["warnings"]) == (expected, ["There is no dump of rank 3."])


def test_a_batch_of_transfers_has_the_state_of_its_last_entry(tmp_path, capsys):
    def batch(rank, last):
        return [
            ("1", f"send {rank}->{1 - rank}!", 2),
            ("1", f"recv {rank}<-{1 - rank}!", 2),
            ("1", last, 2),
        ]

    dumps = [
        dump(*batch(0, "coalesced"), *batch(0, "coalesced!"), ranks=2),
        dump(*batch(1, "coalesced"), ranks=2),
    ]
    for entry in (entry for each in dumps for entry in each["entries"]):
        entry["collective_seq_id"] = 0  # a batch takes no number
    culprits, found = status(tmp_path, capsys, dumps)
    assert culprits == [1] and "with rank 1" in found["evidence"]
