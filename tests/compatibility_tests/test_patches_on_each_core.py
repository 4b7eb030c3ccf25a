import subprocess
import sys

import pytest

from tests import jobs

pytestmark = pytest.mark.full

# Core 0.16 has no megatron.training, which the other tests need.
CORE_ONLY = (
    "test_install",
    "monitors/test_nvtx",
    "patches/test_checks",
    "patches/test_cpu_generators",
    "patches/test_moe",
)


@pytest.mark.parametrize("version", sorted({*jobs.CORES} - {jobs.INSTALLED}))
def test_the_patches_on(version):
    env = jobs.environment(core_version=version, EXPECTED_CORE=version)
    env["CUDA_VISIBLE_DEVICES"] = ""
    folder = jobs.ROOT / "tests/unit_tests/job"
    command = [sys.executable, "-m", "pytest", "-q", *(folder / f"{n}.py" for n in CORE_ONLY)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert "skipped" not in done.stdout.splitlines()[-1]
