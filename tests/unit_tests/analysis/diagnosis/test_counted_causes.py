"""Skipped updates, compiles, experts' tokens, start-up and saves, in simulated and old records."""

import json
import random
import shutil
from pathlib import Path

import msgspec
import pytest

from megatron.hotpath.analysis.sources.records import files, reader
from megatron.hotpath.commands import main
from megatron.hotpath.formats.record import BadTokens, Compile, Save, file_name
from tests.causes import COUNTED, report
from tests.records import both, on, write

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ALL = [0, 1, 2, 3]
FP16 = {"fp16": True, "initial_loss_scale": 2**32}
SECONDS = 10**6


def found(folder, *args, **kwargs):
    findings = report(write(folder, *args, **kwargs))["findings"]
    return [(each["cause"], each["ranks"], each["ms_per_step"]) for each in findings]


def about(ms):
    return pytest.approx(ms, rel=0.1)


def note(folder, rank, line):
    with open(folder / file_name(rank), "ab") as file:
        file.write(msgspec.json.encode(line) + b"\n")


@pytest.mark.parametrize(
    ("steps", "skipped", "advice"),
    [
        (16, range(1, 16), "--initial-loss-scale 65536"),
        (12, range(1, 13), "--initial-loss-scale"),
        (300, [*range(1, 16), 100, 101, 200, 201], None),  # it settles, and probes twice
        (6, [1, 2], None),
        (300, range(288, 301), "lower the learning rate"),
        (300, range(5, 301, 10), "--loss-scale-window"),
    ],
)
def test_skipped_updates(tmp_path, steps, skipped, advice):
    fault, start = on(ALL, skipped, skipped_updates=1), {"settings": FP16}
    result = report(write(tmp_path, fault, steps=range(1, steps + 1), start=start))
    assert result["goodput"] == pytest.approx(1 - len(skipped) / steps, abs=0.01)
    assert list(result["found"]) == ["skipped_updates"] * bool(advice)
    if advice:
        assert f"{len(skipped)} of {steps} updates" in result["findings"][0]["evidence"]
        assert advice in result["findings"][0]["advice"]


def test_skipped_updates_outside_the_chosen_steps_are_no_finding(tmp_path):
    write(tmp_path, on(ALL, range(1, 20), skipped_updates=1), start={"settings": FP16})
    assert report(tmp_path)["findings"] and not report(tmp_path, window=range(20, 43))["findings"]


def compiling(ranks, steps=range(999), ms=400, shown_ms=None):
    """The GPU loses `shown_ms` of the host's `ms`, and the compile reads and writes its caches."""
    counts = {"compiles": 1, "compile_us": 1000 * ms, "starved_us": 1_300_000}
    counts |= {"read_bytes": 1 << 24, "dirtied_bytes": 1 << 24, "kernel_us": 200_000}
    return on(ranks, steps, forward=ms if shown_ms is None else shown_ms, **counts)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (compiling(ALL), [("recompile", ALL, about(400))]),
        (compiling([2]), [("recompile", [2], about(400))]),
        (compiling([2], range(11, 19)), [("recompile", [2], about(80))]),
        (compiling([2], shown_ms=100), [("recompile", [2], about(100))]),
        (compiling(ALL, [1, 2], 20_000), []),
        (compiling(ALL, [9], 2000), []),  # torch has met a second shape
    ],
    ids=["all", "one rank", "until torch's limit", "partly hidden", "warm-up", "once"],
)
def test_recompiles(tmp_path, fault, expected):
    assert found(tmp_path, fault) == expected


def test_a_straggler_beside_a_rank_that_recompiles_is_found_too(tmp_path):
    causes = found(tmp_path, both(compiling([2]), on([1], backward=200)))
    assert [each[:2] for each in causes] == [("recompile", [2]), ("straggler", [1])]


def test_the_costliest_function_is_named_and_its_text_stays_text(tmp_path, capsys):
    write(tmp_path, compiling([1]))
    reason = "0/7: url == 'https://me:hunter2@db/<script>\x1b[2J'  # a comment"
    note(tmp_path, 1, Compile("cheap", "a.py:1", "forward", "0/0: x", 1, 5, step=3))
    note(tmp_path, 1, Compile("costly", "a.py:9", "forward", reason, 32, 500, step=34))
    evidence = report(tmp_path)["found"]["recompile"]["evidence"]
    assert "`costly`, at a.py:9" in evidence and "guard: `url == " in evidence
    main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")])
    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert "hunter2" not in printed + page and "\x1b" not in printed and "<script>" not in page


def routed(extra, ms_per_token=0.05):
    """Rank 0's experts get `extra(step)` more than the mean of 4,000 tokens, give or take some."""

    def fault(rank, step):
        moved = extra(step) + random.Random(step).randrange(-60, 60)
        more = moved if rank == 0 else -moved // 3
        ms = more * ms_per_token
        return {"expert_tokens": 4000 + more, "forward": ms, "backward": 2 * ms}

    return fault


def in_lockstep(fault, sampled=True):
    """On GPUs, a group's waits inside a pass look like work, unless passes were sampled."""

    def on_gpus(rank, step):
        every = [fault(each, step) for each in ALL]
        ms = [sum(each.get(name, 0) for name in ("forward", "backward")) for each in every]
        slowest = every[ms.index(max(ms))]
        passes = {name: slowest.get(name, 0) for name in ("forward", "backward")}
        samples = {"sampled_passes": 1, "sampled_wait_us": round(1000 * (max(ms) - ms[rank]) / 16)}
        return {**every[rank], **passes, **(samples if sampled else {})}

    return on_gpus


MOE = {"start": {"expert_group": 0}}


@pytest.mark.parametrize("gpu", [True, False])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (routed(lambda step: 3000), [("expert_imbalance", [0])]),
        (routed(lambda step: 100 * step), [("expert_imbalance", [0])]),
        (routed(lambda step: 0), []),
        (routed(lambda step: 3000, ms_per_token=0), []),
        (both(routed(lambda step: 0), on([0], forward=400)), [("straggler", [0])]),
        (both(routed(lambda step: 100, 0.005), on([0], forward=400)), [("straggler", [0])]),
        (
            both(routed(lambda step: 150 * step), on([2], backward=1500)),
            [("straggler", [2]), ("expert_imbalance", [0])],
        ),
    ],
    ids=["steady", "growing", "even", "free", "slow rank", "slow and a little hot", "both"],
)
def test_experts(tmp_path, fault, expected, gpu):
    fault = in_lockstep(fault) if gpu else fault
    assert [each[:2] for each in found(tmp_path, fault, gpu=gpu, **MOE)] == expected


def test_a_group_that_slows_with_one_members_tokens_needs_no_sampled_waits(tmp_path):
    fault = in_lockstep(routed(lambda step: 100 * step), sampled=False)
    assert found(tmp_path, fault, **MOE) == [("expert_imbalance", [0], about(337))]


def test_the_cost_of_hot_experts_is_what_an_even_load_would_gain(tmp_path):
    assert found(tmp_path, routed(lambda step: 3000), gpu=False, **MOE)[0][2] == about(450)


@pytest.mark.parametrize(
    ("settings", "advised", "not_advised"),
    [
        ({"moe_router_load_balancing_type": "none"}, "type aux_loss", "Raise"),
        (
            {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.0},
            "coeff 0.01",
            "-type",
        ),
        (
            {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1},
            "Raise --moe-aux",
            "0.01",
        ),
        ({"moe_router_enable_expert_bias": True}, "bias-update-rate", "aux"),
    ],
)
def test_advice_on_experts_fits_the_router(tmp_path, settings, advised, not_advised):
    start = {"expert_group": 0, "settings": {"num_experts": 8, **settings}}
    result = report(write(tmp_path, routed(lambda step: 3000), gpu=False, start=start))
    advice = result["found"]["expert_imbalance"]["advice"]
    assert advised in advice and not_advised not in advice


def test_in_an_old_record_a_rank_that_slows_alone_stays_a_straggler(tmp_path):
    causes = found(tmp_path, on([1], range(20, 99), forward=400), gpu=False, version=2, **MOE)
    assert [each[:2] for each in causes] == [("straggler", [1])]


def test_a_long_record_gives_the_same_causes_from_a_sample(tmp_path, monkeypatch):
    fault = both(routed(lambda step: 3000), compiling([3], range(0, 600, 7), 2000))
    whole = found(tmp_path, fault, steps=range(1, 601), gpu=False, **MOE)
    monkeypatch.setattr(files, "MOST_BYTES_READ", 1)
    assert reader.load_run(tmp_path).sample and len(whole) == 2
    sampled = [(f["cause"], f["ranks"], f["ms_per_step"]) for f in report(tmp_path)["findings"]]
    assert sampled == [(cause, ranks, about(ms)) for cause, ranks, ms in whole]


def starting(part, seconds, ranks=ALL, others_wait_in=None):
    """A start-up of 25 s, and `seconds` more in a part on some ranks, for which the rest wait."""

    def start(rank):
        us = {"imports": 20 * SECONDS, "rendezvous": SECONDS, "model": 4 * SECONDS}
        where = part if rank in ranks else others_wait_in or part
        us[where] = us.get(where, 0) + seconds * SECONDS * (where != "launch")
        waits = {} if rank in ranks or where == "rendezvous" else {where: seconds * SECONDS}
        us.pop("launch", None)
        return {"start_up_us": us, "start_up_wait_us": waits}

    return start


@pytest.mark.parametrize(
    ("start", "ranks", "words"),
    [
        (starting("dataset_index", 40, [0]), [0], "indices, and ranks 1-3 waited"),
        (starting("dataset_index", 40), ALL, "the others about as long"),
        (starting("checkpoint", 60, [2], "other"), [2], "loading the checkpoint"),
        (starting("imports", 60, [3], "rendezvous"), [3], "on imports"),
        (starting("launch", 200, [1], "rendezvous"), [1], "before its process was launched"),
        (starting("rendezvous", 200), ALL, "process groups"),
        (starting("imports", 30), None, ""),
        (starting("dataset_index", 5, [0]), None, ""),
    ],
)
def test_slow_start(tmp_path, start, ranks, words):
    result = report(write(tmp_path, start=start))
    assert [(f["cause"], f["ranks"]) for f in result["findings"]] == [("slow_start", ranks)] * bool(
        ranks
    )
    assert words in str(result["findings"])
    longest = max(sum(start(rank)["start_up_us"].values()) for rank in ALL) / SECONDS
    assert sum(part["seconds"] for part in result["start_up"].values()) == about(longest)


def test_a_slow_first_step_is_blamed_on_the_rank_that_works_in_it(tmp_path):
    start = starting("model", 0)
    assert found(tmp_path, on([2], [1], forward=90_000), start=start) == [("slow_start", [2], None)]


def test_a_long_run_need_not_care_about_its_start(tmp_path):
    start = starting("dataset_index", 40, [0])
    assert found(tmp_path, on(ALL, forward=30_000), start=start) == []


@pytest.mark.parametrize(
    ("settings", "advised"),
    [({}, True), ({"async_save": True}, False), ({"ckpt_format": "torch"}, False)],
)
def test_an_asynchronous_save_is_advised_only_where_it_could_be_added(tmp_path, settings, advised):
    write(tmp_path, on(ALL, [20], checkpoint=9000), start={"settings": settings})
    finding = report(tmp_path)["found"]["checkpoint"]
    assert finding["ranks"] == ALL and ("--async-save" in finding["advice"]) == advised


def test_notes_of_any_content_are_read_or_skipped(tmp_path):
    write(tmp_path, on(ALL, [20], checkpoint=9000))
    note(tmp_path, 0, Save({"unheard of": 2**53}, 2**53, step=20))
    note(tmp_path, 1, Save({}, 0, step=20))
    note(tmp_path, 2, BadTokens(3, 50_256, 512, step=7))
    note(tmp_path, 3, {"kind": "save", "step": -1})
    result = report(tmp_path)
    assert list(result["save"]) == ["other", "waiting"]
    assert "step 7" in result["warnings"][0] and "Seen on rank 2" in result["warnings"][0]
    assert "1 cut or damaged line" in result["warnings"][1]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Records of real jobs in format 2, which has none of the counts."""
    folder = tmp_path_factory.mktemp("format-2")
    shutil.unpack_archive(Path(__file__).with_name("format_2.tar.xz"), folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["fp16_skipped", "hot_experts", "recompile", "slow_writer"])
def test_format_2_opens_whole(old, name):
    start, *steps = (old / name / file_name(0)).read_text().splitlines()
    result = report(old / name)
    assert json.loads(start)["format"] == 2 and result["steps"] == len(steps)
    assert list(result["counts_per_step"]) == json.loads(start)["counts"]
    assert result["start_up"]["other"]["seconds"] > 10 and result["save"] == {}
    assert result["found"].keys() & COUNTED <= {"expert_imbalance"}


def test_an_old_fp16_record_is_not_called_healthy(old):
    result = report(old / "fp16_skipped")
    assert result["verdict"] == "warnings" and "does not count skipped" in result["warnings"][0]


def test_hot_experts_show_in_an_old_record_as_work_that_moved(old):
    (finding,) = report(old / "hot_experts")["findings"]
    assert (finding["cause"], finding["ranks"]) == ("expert_imbalance", [0])
    assert "aux_loss" in finding["advice"]


def test_an_old_record_says_that_it_cannot_name_the_slow_writer(old):
    assert (
        "cannot tell which ranks" in report(old / "slow_writer")["found"]["checkpoint"]["evidence"]
    )
