"""Real jobs that run out of GPU memory, each in its own way, and one that does not."""

import pickle
import shlex
from pathlib import Path

import pytest

from tests import asking, hanging, jobs, simgpu
from tests.gpu_tests import gpu

SCRIPT = Path(__file__).with_name("planted_memory.py")
FLAGS = [*jobs.SMALL, "--train-iters", 30, "--hotpath-dir", "run"]
GIB = 2**30

pytestmark = pytest.mark.skipif(not simgpu.active(), reason="needs a GPU of a size that we choose")


def run(folder, plant, *flags, script=SCRIPT, gib=4, **options):
    env = {"PLANT": plant, "SIMGPU_MEMORY_GIB": gib}
    options = {"layers": "engine", "values": False, "check": False} | options
    return gpu.run(folder, *FLAGS, *flags, script=[script], env=env, **options)


def dies(folder, plant, *flags, **options):
    job = run(folder, plant, *flags, **options)
    assert job.codes == [1] and "observer" not in job.output
    failure = asking.failure(folder / "run")
    assert (failure["kind"], failure["rank"]) == ("gpu_memory", 0)
    return failure


def test_a_leak(tmp_path):
    failure = dies(tmp_path, "leak")
    assert (failure["memory"]["cause"], failure["step"]) == ("growth", 17)
    assert failure["where"].endswith(" in take") and f"--script {SCRIPT}" in failure["command"]
    report = asking.document("report", tmp_path / "run")
    (leak,) = report["memory_growth"]
    assert leak["bytes_per_step"] == pytest.approx(0.06 * 4 * GIB, rel=0.05)
    assert leak["runs_out_at_step"] == 17
    assert not any("larger --micro-batch-size" in each["advice"] for each in report["findings"])


def test_a_model_that_is_too_large_to_build(tmp_path):
    wide = ["--hidden-size", 4096, "--num-attention-heads", 32]
    failure = dies(tmp_path, "", *wide, script=jobs.SCRIPT, gib=0.5)
    assert (failure["memory"]["cause"], failure["phase"]) == ("too_large", "start-up")
    assert failure["step"] is None and "Linear" in failure["module"]
    start = ["hotpath", "plan", "--gpus", "1", "--memory-gib", "0.5", "--search", "--"]
    assert shlex.split(failure["command"]) == [*start, *map(str, [*FLAGS[:-2], *wide])]


def test_the_module_in_a_backward_pass(tmp_path):
    failure = dies(tmp_path, "backward")
    assert (failure["phase"], failure["module"]) == ("backward", "decoder.layers.1.mlp.linear_fc1")
    figures = failure["memory"]
    assert figures["held_bytes"] <= figures["reserved_bytes"] < figures["asked_bytes"]


def test_a_save(tmp_path):
    failure = dies(tmp_path, "save", "--save", "saved", "--save-interval", 4, values=True)
    assert (failure["phase"], failure["step"]) == ("checkpoint", 4)
    assert failure["memory"]["cause"] == "too_large"


@pytest.mark.parametrize(
    ("plant", "cause", "advice"),
    [
        ("fragments", "fragmentation", "expandable_segments"),
        ("another_user", "outside_torch", "nvidia-smi"),
        ("library", "outside_torch", "memory_fraction"),
    ],
)
def test_memory_that_no_tensor_holds(tmp_path, plant, cause, advice):
    failure = dies(tmp_path, plant)
    assert failure["memory"]["cause"] == cause and advice in failure["advice"]


def test_a_steady_job_with_experts_that_survives_an_error(tmp_path):
    flags = ["--num-experts", 4, "--moe-token-dispatcher-type", "alltoall", "--disable-bias-linear"]
    job = run(tmp_path, "caught", *flags, "--eval-interval", 10, "--eval-iters", 1)
    assert job.codes == [0] and asking.failure(tmp_path / "run") is None
    assert asking.memory_findings(tmp_path / "run") == []
    (attempt,) = asking.document("report", tmp_path / "run")["memory_by_attempt"]
    periods = attempt["periods"]
    assert list(periods) == ["start-up", "steps", "evaluation"]
    assert periods["start-up"]["allocated"] < 0.4 * GIB < periods["evaluation"]["allocated"]


def test_a_capture_names_the_line_that_leaks(tmp_path):
    found = {}

    def capture(processes):
        hanging.wait_until(lambda: hanging.look(tmp_path).get("step_ms"))
        found.update(asking.document("capture", tmp_path / "run", "memory"))
        step = hanging.look(tmp_path)["step"]
        return hanging.wait_until(lambda: hanging.look(tmp_path)["step"] > step)

    run(tmp_path, "slow_leak", "--train-iters", 2000, meanwhile=capture)
    use = found["answers"][0]["memory"]
    most = max(use["holders"], key=lambda each: each["held_bytes"])
    assert most["line"].endswith(" in slow_leak") and most["held_bytes"] == 2 << 20
    assert use["older_held_bytes"] < use["held_bytes"] < use["peak_bytes"] <= use["reserved_bytes"]
    snapshot = pickle.loads((Path(found["directory"]) / "rank-00000.pickle").read_bytes())
    assert snapshot["segments"] and snapshot["device_traces"][0]
