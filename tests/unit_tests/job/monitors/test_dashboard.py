"""The dashboard's sums, from simulated records into a real event file."""

import json
import types

import msgspec
import pytest
from torch.utils.tensorboard import SummaryWriter

from megatron.hotpath.commands import main
from megatron.hotpath.formats.record import Start, Step, file_name
from megatron.hotpath.job.monitors.dashboard.board import Board
from tests import printed, records


def show(folder, fault, *, steps=range(1, 41), lost=(), intervals=(10, 1), writer=None):
    """Give a record's steps to a board, and return its scalars as tag -> step -> value."""
    start = {"gpu": "NVIDIA B200", "launched": 90.0}
    records.write(folder, fault, ranks=1, steps=steps, time=100.0, start=start)
    lines = (folder / file_name(0)).read_bytes()
    first, *rest = msgspec.json.Decoder(Start | Step).decode_lines(lines)
    with SummaryWriter(folder / "tb") as real:
        log, tensorboard = intervals
        Board._closed_at = 0.0  # as in a process's first attempt
        board = Board(
            writer or real, has_wandb=False, log_interval=log, tensorboard_interval=tensorboard
        )
        for step in rest:
            board.observe(first, [] if step.step in lost else [step])
        board.close()
    found = printed.scalars(types.SimpleNamespace(folder=folder), ours=True)
    return {tag.removeprefix("hotpath/"): dict(series) for tag, series in found.items()}


def test_goodput_and_mfu_are_the_reports(tmp_path, capsys):
    def fault(rank, step):
        slow = {"forward": 9000 * (step == 1) + 700 * (step == 35), "watched": step == 35}
        pauses = {"checkpoint": 5000 * (step == 33), "evaluation": 2000 * (step == 20)}
        return slow | pauses | {"mega_operations": 10**9 * (step > 1), "tokens": 4096}

    def report(*flags):
        main(["report", str(tmp_path), "--json", *flags])
        return json.loads(capsys.readouterr().out)

    found = show(tmp_path, fault)
    assert found["goodput"][40] == pytest.approx(report()["goodput"], rel=1e-3)
    for last in (10, 40):
        expected = report("--steps", f"{last - 9}-{last}")
        for name in ("mfu", "tokens_per_second"):
            assert found[name][last] == pytest.approx(expected[name], rel=1e-3)
    assert found["phase_ms/evaluation"] == {10: 0, 20: pytest.approx(200), 30: 0, 40: 0}


def test_a_skipped_update_is_no_goodput(tmp_path):
    every, half = (
        show(tmp_path / str(skips), lambda _, step, skips=skips: {"skipped_updates": step % skips})
        for skips in (1, 2)
    )
    assert half["skipped_updates"][40] == 0.5 and every["skipped_updates"][40] == 0
    assert half["goodput"][40] == pytest.approx(every["goodput"][40] / 2, rel=0.01)


@pytest.mark.parametrize(
    ("options", "points"),
    [
        ({"steps": range(17, 34)}, [20, 30, 33]),
        ({"lost": [10, *range(21, 31)]}, [10, 20, 40]),
        ({"intervals": (10, 7)}, [14, 28]),
        ({"intervals": (1, 15)}, [15, 30]),
        ({"intervals": (1, 1), "steps": range(1, 4)}, [1, 2, 3]),
    ],
)
def test_points_are_at_logging_steps(tmp_path, options, points):
    assert list(show(tmp_path, lambda *_: {}, **options)["step_ms"]) == points


def test_a_writer_that_fails_gets_one_warning(tmp_path, capsys):
    assert show(tmp_path, lambda *_: {}, writer=object()) == {}
    assert capsys.readouterr().err.count("TensorBoard gets no more hotpath/ scalars") == 1
