"""Several training jobs that are alive at once and take turns, and ratios between their steps.

A shared machine's speed drifts by tens of percent within a minute, so only steps that ran moments
apart are compared. A process is also a little faster or slower than its twin for all of its life,
so an interval is taken across rounds, each with new processes.

A host-bound step on the simulated GPU is all CPU time. Such jobs can also share one turn, on one
core: the kernel then alternates them every few milliseconds, which leaves no drift at all.
"""

import contextlib
import itertools
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

PROBE = Path(__file__).resolve().parents[1] / "step_probe.py"

type Steps = list[dict[str, Any]]  # as the probe saw them

# Student's t for a 95% interval, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}


class Ratio(NamedTuple):
    middle: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.middle:.3f} ({self.low:.3f} to {self.high:.3f})"


def ratio(above: Sequence[Sequence[float]], below: Sequence[Sequence[float]]) -> Ratio:
    """Return the ratio and its 95% interval. Each side has two or more rounds of paired times."""
    rounds = [
        statistics.median(math.log(a / b) for a, b in zip(*sides, strict=True))
        for sides in zip(above, below, strict=True)
    ]
    t = min(value for freedom, value in _T.items() if freedom < len(rounds))
    middle, margin = statistics.mean(rounds), t * statistics.stdev(rounds) / len(rounds) ** 0.5
    return Ratio(*map(math.exp, (middle, middle - margin, middle + margin)))


def cpu_seconds_side_by_side(shared_turn: Sequence[Steps]) -> list[float]:
    """Return each job's CPU time for a step, while all of them were running."""
    begin = max(steps[0]["start"] for steps in shared_turn)
    end = min(steps[-1]["start"] + steps[-1]["seconds"] for steps in shared_turn)

    def part_inside(step: dict[str, Any]) -> float:
        overlap = min(end, step["start"] + step["seconds"]) - max(begin, step["start"])
        return max(0, overlap) / step["seconds"]

    return [
        statistics.fmean([step["cpu_seconds"] for step in steps], list(map(part_inside, steps)))
        for steps in shared_turn
    ]


class Turn(NamedTuple):
    changes: dict[str, Any]  # what tools/step_probe.py is to change at its start
    steps: int  # timed ones. One more comes first, to fill the caches and the GPU's queue


class Job:
    def __init__(
        self, command: list[str], env: dict[str, str], ranks: int, warm_up: int, turns: list[Turn]
    ) -> None:
        self._undo = contextlib.ExitStack()
        self._folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory()))
        address = str(self._folder / "turns")
        self._server = socket.create_server(address, family=socket.AF_UNIX)
        self._undo.enter_context(self._server).settimeout(1)
        self._paused: list[socket.socket] = []

        lengths = (1 + turn.steps for turn in turns)
        self._starts = starts = list(itertools.accumulate(lengths, initial=warm_up + 1))
        # Last of all, since counting slows a step.
        changes = [*(turn.changes for turn in turns), {"count_waits": True, "nvtx": False}]
        plan = {n: each | {"pause": address} for n, each in zip(starts, changes, strict=True)}
        command = [str(PROBE), str(self._folder), json.dumps(plan), *command]
        command += ["--exit-interval", str(starts[-1] + 1), "--tensorboard-dir", "tensorboard"]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        env = env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        env |= {"WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
        self._ranks = []
        with open(self._folder / "log", "w") as log:
            for rank in map(str, range(ranks)):
                own = env | {"RANK": rank, "LOCAL_RANK": rank}
                process = subprocess.Popen(
                    [sys.executable, *command], cwd=self._folder, env=own, stdout=log, stderr=log
                )
                self._undo.callback(process.kill)
                self._ranks.append(process)

    def close(self) -> None:
        self._undo.close()

    def _fail(self) -> None:
        sys.exit(f"a run failed:\n{(self._folder / 'log').read_text(errors='replace')[-6000:]}")

    def wait_for_its_pause(self) -> None:
        while len(self._paused) < len(self._ranks):
            if any(rank.poll() is not None for rank in self._ranks):
                self._fail()
            with contextlib.suppress(TimeoutError):
                self._paused.append(self._server.accept()[0])
        if not all(rank.recv(1) for rank in self._paused):
            self._fail()

    def go_on(self, cpus: set[int] | None = None) -> None:
        for thread in (t for rank in self._ranks for t in os.listdir(f"/proc/{rank.pid}/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus or os.sched_getaffinity(0))
        for rank in self._paused:
            rank.send(b".")

    def finish(self) -> dict[str, Any]:
        """Let the job end, and return rank 0's timed steps in each turn, and its counts."""
        self.go_on()
        if any(rank.wait() for rank in self._ranks):
            self._fail()
        seen = json.loads((self._folder / "probe-0.json").read_text())
        steps = seen["steps"]
        return {
            "turns": [
                steps[start : after - 1] for start, after in itertools.pairwise(self._starts)
            ],
            "waits": steps[-2].get("runtime_waits", sum(steps[-2]["waits"].values())),
            "peak_bytes": seen["peak_bytes"],
            "peak_reserved_bytes": seen["peak_reserved_bytes"],
            "losses": [step["loss"] for step in steps],
        }
