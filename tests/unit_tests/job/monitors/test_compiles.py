"""The record's hooks on torch.compile, with the real compiler."""

import gc
import json

import pytest
import torch

from megatron.hotpath.engine import Engine, Patch
from megatron.hotpath.formats.phases import PHASES, Phase
from megatron.hotpath.formats.record import COUNTS
from megatron.hotpath.job.monitors.record import compiles, experts, waits
from tests.recorded_steps import FILE, recording, step, within


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Runs a function in each of six steps, and returns the steps' lines and the notes."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    engine = Engine([Patch("compiles", "", compiles.SWAPS)], {})
    engine.install()
    assert [(status.state, status.detail) for status in engine.statuses()] == [("applied", "")]

    def run(work, phase=Phase.FORWARD):
        compiles.reset()
        with recording(tmp_path) as recorder:
            monkeypatch.setattr(waits, "recorder", recorder)
            for number in range(1, 7):
                with step(), within(phase):
                    work(number)
        _, *lines = map(json.loads, (tmp_path / FILE).read_text().splitlines())
        steps = [line for line in lines if line["kind"] == "step"]
        return steps, [line for line in lines if line["kind"] == "compile"]

    yield run
    engine.uninstall()
    torch.compiler.reset()


def counts(steps, name):
    return [line["counts"][COUNTS.index(name)] for line in steps]


def doubled(rows):
    return rows * 2


def test_each_compile_is_counted_with_its_reason_and_its_garbage_collections(record):
    def backend(graph, inputs):
        gc.collect()
        return graph

    compiled = torch.compile(doubled, backend=backend, dynamic=False)
    steps, notes = record(lambda number: compiled(torch.ones(1 + min(number, 5))))
    assert counts(steps, "compiles") == [1, 1, 1, 1, 1, 0]
    assert [(note["step"], note["function"]) for note in notes] == [(3, "doubled"), (4, "doubled")]
    assert "size mismatch" in notes[0]["reason"] and notes[0]["phase"] == "forward"
    for line, us in zip(steps[:5], counts(steps, "compile_us"), strict=False):
        assert line["host_us"][PHASES.index("gc")] < us / 2
        assert us <= line["host_us"][PHASES.index("forward")] + 1


def test_compiles_are_still_seen_after_a_reset(record):
    compiled = torch.compile(doubled, backend="eager")
    steps, notes = record(lambda number: (torch.compiler.reset(), compiled(torch.ones(2))))
    assert counts(steps, "compiles") == [1] * 6 and {note["reason"] for note in notes} == {""}


def test_a_backward_graph_is_timed_when_torch_compiles_it(record):
    compiled = torch.compile(lambda rows: rows.sin().sum(), backend="aot_eager", dynamic=False)
    losses = [compiled(torch.ones(2 + number, requires_grad=True)) for number in range(6)]
    steps, _ = record(lambda number: losses[number - 1].backward(), Phase.BACKWARD)
    assert not any(counts(steps, "compiles")) and all(counts(steps, "compile_us"))


def test_compiles_in_an_evaluation_are_left_out(record):
    compiled = torch.compile(doubled, backend="eager", dynamic=False)
    steps, notes = record(lambda number: compiled(torch.ones(1 + number)), Phase.EVALUATION)
    assert not any(counts(steps, "compile_us")) and not notes


def test_counting_experts_tokens_makes_no_compiled_layer_compile_again(record):
    combine = experts._counting(lambda dispatcher, rows: rows * 2)
    layer = torch.compile(lambda rows: combine(None, rows), backend="eager", fullgraph=True)
    steps, _ = record(lambda number: (layer(torch.ones(3)), combine(None, torch.ones(number))))
    assert counts(steps, "compiles") == [1, 0, 0, 0, 0, 0]
    assert counts(steps, "expert_tokens") == [1, 2, 3, 4, 5, 6]
