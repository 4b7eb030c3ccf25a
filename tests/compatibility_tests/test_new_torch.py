"""torch 2.16, which has no torch.jit.script. The other tests run on one that every Core allows."""

import sys

import pytest

from tests import jobs, venvs
from tests.comparing import BASE, DP, GATE, both, waits

pytestmark = pytest.mark.full

VERSION = "2.16.0"


@pytest.fixture(scope="module")
def path():
    return f"{jobs.fetched(f'torch/{VERSION}', f'torch=={VERSION}')}:{jobs.ROOT}"


def test_core_0_21_trains_saves_and_profiles(tmp_path, path):
    flags = [*BASE, *DP, "--bf16", "--save", "saved", "--save-interval", 6, "--profile"]
    flags += ["--use-pytorch-profiler", "--profile-step-start", 1, "--profile-step-end", 2]
    options = {"env": {"PYTHONPATH": f"{jobs.core('0.21.0')}:{path}"}, "forked": False, "ranks": 1}
    _, patched = both(tmp_path, *flags, **options)
    assert waits(patched) == [{GATE: 1}] and "[hotpath] warning" not in patched.output
    assert "skipped" not in patched.output.partition("[hotpath] megatron-hotpath")[2][:2000]
    assert (tmp_path / "patched/torch_profile/rank-0.json.gz").stat().st_size


@pytest.mark.parametrize(
    "command",
    [
        [jobs.SCRIPT, *jobs.SMALL],
        ["-m", "megatron.hotpath", "patches"],
        [jobs.ROOT / "tools/preprocess_data.py", "--input", "a", "--output-prefix", "b"],
    ],
    ids=["job", "patches", "preprocess"],
)
def test_an_earlier_core_gets_one_line(tmp_path, path, command):
    env = jobs.environment(PYTHONPATH=f"{jobs.core('0.20.1')}:{path}")
    done = venvs.run(sys.executable, *command, env=env, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "use Core 0.21 or later, or pip install 'torch<2.16'" in done.stderr.splitlines()[-1]
