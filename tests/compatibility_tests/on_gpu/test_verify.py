"""`hotpath verify` with Transformer Engine: the flags of a production job, and Bridge."""

import json
from pathlib import Path

import pytest

from tests import bridge, jobs, production, simgpu
from tests.comparing import PP, TP
from tests.gpu_tests import gpu, test_experts
from tests.verifying import PYTHON, torchrun, verify

pytestmark = pytest.mark.full

PRODUCTION = [*production.FLAGS, *TP, *PP, "--hotpath-enable", "pipeline-waits"]
PRODUCTION += ["--tensorboard-dir", "tb", "--save", "saved", "--save-interval", 1000]
PRODUCTION += ["--log-interval", 6]


def on_a_gpu(*path, **more):
    more |= {"PYTHONPATH": simgpu.in_front("PYTHONPATH", *path, jobs.ROOT), "SIMGPU_VALUES": 1}
    return jobs.environment("cuda", CUDA_DEVICE_MAX_CONNECTIONS=1, **more)


def test_the_production_flags(tmp_path):
    gpu.need("engine", ranks=4)
    # W&B would log in at this address, where nothing listens, if verify let it go online.
    wandb = {
        "WANDB_BASE_URL": f"http://127.0.0.1:{jobs.free_port()}",
        "WANDB_ERROR_REPORTING": "false",
    }
    env = on_a_gpu(production.client(), **wandb)
    result = verify(tmp_path, *torchrun(4), jobs.SCRIPT, *jobs.SMALL, *PRODUCTION, env=env)
    assert (result["verdict"], result["ranks"], result["deterministic"]) == ("same", 4, True)
    assert result["waits"]["patched"] == 1 and result["waits"]["stock"] > 15
    assert list(tmp_path.iterdir()) == []


def test_a_deepseek_style_model(tmp_path):
    gpu.need("engine", ranks=2)
    flags = [*test_experts.EXPERTS, *test_experts.DEEPSEEK, "--expert-model-parallel-size", 2]
    result = verify(tmp_path, *torchrun(2), jobs.SCRIPT, *flags, env=on_a_gpu())
    assert (result["verdict"], result["waits"]["patched"]) == ("same", 1 + test_experts.CALLS)


def test_bridge(tmp_path):
    gpu.need("engine")
    changes = {
        "checkpoint": {"save": "saved", "load": "saved", "save_interval": 2},
        "logger": {"log_progress": True, "save_config_filepath": "config.yaml"},
    }
    env = on_a_gpu(bridge.path(), jobs.core("0.21.0"), CHANGES=json.dumps(changes))
    result = verify(tmp_path, *PYTHON, Path(__file__).with_name("planted_bridge.py"), env=env)
    assert (result["verdict"], result["steps"], result["deterministic"]) == ("same", 4, True)
    assert result["waits"]["patched"] == 1 and result["waits"]["stock"] > 10
    assert list(tmp_path.iterdir()) == []
