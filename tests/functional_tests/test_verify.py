"""`hotpath verify` on real jobs."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests import jobs, venvs
from tests.verifying import PYTHON, contents, refusal, torchrun, verify

HERE = Path(__file__).parent
OURS = (*PYTHON, jobs.SCRIPT, *jobs.SMALL)
LAUNCHER = (*PYTHON, "-m", "megatron.hotpath.run")
SAVING = ("--save", "saved", "--save-interval", 2, "--tensorboard-dir", "logs/tb")


def test_a_resumed_job_is_the_same_and_its_folders_are_left_alone(tmp_path):
    flags = [
        *(*SAVING, "--load", "saved", "--train-iters", 50, "--log-interval", 5, "--log-progress"),
        *("--exit-interval", 3, "--exit-duration-in-mins", 60, "--hotpath-dir", "record"),
        *("--eval-interval", 4, "--eval-iters", 1, "--result-rejected-tracker-filename", "tracker"),
        *("--non-persistent-ckpt-type", "global", "--non-persistent-save-interval", 5),
        *("--non-persistent-global-ckpt-dir", "fast"),
        *(
            "--profile",
            "--use-pytorch-profiler",
            "--profile-step-start",
            4,
            "--profile-step-end",
            5,
        ),
        *("--hotpath-audit-steps", 7, "--timers-interval", 2, "--hotpath-enable", "steady-gc"),
    ]
    jobs.run(tmp_path, *jobs.SMALL, *flags, ranks=1, forked=True)
    before = contents(tmp_path)
    result = verify(tmp_path, *OURS, *flags, options=("--steps", 6))
    assert (result["verdict"], result["first_step"], result["steps"]) == ("same", 4, 6)
    assert {"step-tail", "step-record", "timers", "steady-gc"} <= set(result["applied"])
    assert result["waits"]["patched"] == 1 and result["waits"]["stock"] > 10
    assert result["speedup"] > 0 and result["launches"] == 2
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.full
def test_the_demo_is_the_same(tmp_path):
    demo = (jobs.ROOT / "examples/demo.sh").read_text()
    for name in ("tools", "pretrain_gpt.py"):
        (tmp_path / name).symlink_to(jobs.ROOT / name)
    env = jobs.environment(PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin")
    preparing = demo[demo.index("run=runs/demo") : demo.index("# NCCL")]
    venvs.run("bash", "-ec", preparing, cwd=tmp_path, env=env)
    training = re.search(r"(?s)python -m torch\.distributed\.run.*?(?=2>&1)", demo)[0]
    variables = "\n".join(re.findall(r"(?m)^(?:run|tokenizer)=.*", demo))
    script = f"{variables}\nranks=2 device=cpu port={jobs.free_port()}\n{training}"
    result = verify(tmp_path, "bash", "-c", script, options=(), env=env)
    assert (result["verdict"], result["steps"], result["ranks"]) == ("same", 20, 2)
    assert result["waits"]["patched"] == 1 and not (tmp_path / "runs/demo/tensorboard").exists()


@pytest.mark.slow
@pytest.mark.full
def test_a_patch_forced_over_a_forks_edit_is_named(tmp_path):
    for package in ("core", "training"):
        shutil.copytree(venvs.SITE / "megatron" / package, tmp_path / "fork/megatron" / package)
    rope = tmp_path / "fork/megatron/core/models/common/embeddings/rope_utils.py"
    in_float32 = (
        "t.float() * freqs.cos() + _rotate_half(t.float(), rotary_interleaved) * freqs.sin()"
    )
    edited, count = re.subn(
        r"t = \(t \* cos_\) \+ .*", f"t = ({in_float32}).to(t)", rope.read_text()
    )
    assert count == 1
    rope.write_text(edited)
    flags = ("--position-embedding-type", "rope", "--hotpath-enable", "rope-tables")
    result = verify(tmp_path, *OURS, *flags, env=jobs.environment(first=[tmp_path / "fork"]))
    assert (result["verdict"], result["first_different_step"]) == ("different", 1)
    assert result["patches"] == result["forced"] == ["rope-tables"]
    assert (result["flag"], result["launches"]) == ("--hotpath-disable rope-tables", 4)


@pytest.mark.slow
def test_a_script_that_seeds_itself_from_the_clock_is_not_repeatable(tmp_path):
    seeding = "import sys, time\nsys.argv += ['--seed', str(time.time_ns() % 10**9)]\n"
    (script := tmp_path / "clock.py").write_text(seeding + jobs.SCRIPT.read_text())
    result = verify(tmp_path, *LAUNCHER, script, *jobs.SMALL, options=("--steps", 9))
    assert (result["verdict"], result["first_different_step"]) == ("not_repeatable", 1)
    assert result["steps"] == 6 and "ended by itself after 6 steps" in result["warnings"][0]


@pytest.mark.slow
def test_a_pipeline_with_a_script_of_the_users_own(tmp_path):
    script = ("-m", "megatron.hotpath.run", HERE / "plain_pretrain.py", *jobs.SMALL)
    flags = ("--pipeline-model-parallel-size", 2, "--hotpath-enable", "pipeline-waits")
    result = verify(tmp_path, *torchrun(2), *script, *flags, options=("--steps", 1))
    assert (result["verdict"], result["losses"], result["speedup"]) == ("same", ["lm loss"], None)
    assert "pipeline-waits" in result["applied"]


@pytest.mark.slow
def test_a_vendored_tree_is_the_same(tmp_path):
    venvs.run(sys.executable, "-m", "megatron.hotpath", "vendor", tree := tmp_path / "tree")
    shutil.copy(HERE / "plain_pretrain.py", tree / "pretrain_gpt.py")
    command = ("env", f"PYTHONPATH={tree}", *PYTHON, tree / "pretrain_gpt.py", *jobs.SMALL, *SAVING)
    result = verify(tmp_path, *command)
    assert result["verdict"] == "same" and str(tree) in result["megatron"]
    assert list(tmp_path.iterdir()) == [tree]


OWN_LOOP = """
import torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
while True:
    weight.sum().backward()
    optimizer.step()
    torch.save(weight, "saved")
"""
# No variable of verify's reaches it, and it prints nothing.
OUT_OF_REACH = """
import time, torch.distributed
torch.distributed.init_process_group("gloo")
time.sleep(500)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ((*PYTHON, HERE / "plain_pretrain.py", *jobs.SMALL, *SAVING), "hotpath is not installed"),
        (
            ("env", "-u", "HOTPATH_VERIFY", "-u", "PYTHONPATH", *PYTHON, "-c", OUT_OF_REACH),
            "beyond verify's reach",
        ),
        ((*PYTHON, "-c", f"from megatron import hotpath; hotpath.install(){OWN_LOOP}"), "outside"),
        ((*OURS, *SAVING, "--hotpath-disable", "all"), "no patch to verify"),
    ],
    ids=["not installed", "out of reach", "own loop", "no patches"],
)
def test_a_job_that_cannot_be_verified_is_stopped_before_it_writes(tmp_path, command, message):
    assert message in refusal(tmp_path, "bash", "-c", shlex.join(map(str, command)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_finished_job_has_nothing_to_verify(tmp_path):
    flags = (*SAVING, "--load", "saved", "--train-iters", 2)
    jobs.run(tmp_path, *jobs.SMALL, *flags, ranks=1, forked=True)
    assert "no step left to run: it is at step 2" in refusal(tmp_path, *OURS, *flags)
