"""examples/train_deepseek.sh: at full size without values, and tiny with them."""

import re

import pytest

from tests import recipes, simgpu
from tests.gpu_tests import gpu

RECIPE = "train_deepseek.sh"


@pytest.mark.skipif(not simgpu.active(), reason="only a simulated GPU runs without peers")
def test_it_fits_one_node(tmp_path):
    flags = recipes.training_flags(tmp_path, RECIPE, TRAIN_ITERS="2", GLOBAL_BATCH_SIZE="8")
    options = {"layers": "engine", "values": False, "env": {"SIMGPU_WORLD_SIZE": 8}}
    job = gpu.run(tmp_path, *flags, "--log-interval", 1, **options)
    (here,) = re.findall(r"number of parameters on .*: (\d+)\n", job.output)
    on_other_ranks = 27 * (64 - 8) * 3 * 2048 * 1408  # routed experts, MTP's included
    assert round((int(here) + on_other_ranks) / 1e9) == 16
    assert max(map(float, re.findall(r"max reserved: ([\d.]+)", job.output))) < 179 * 1024  # MiB
    assert "(after 2 iterations) memory" in job.output


def test_both_of_its_losses_fall(tmp_path):
    tiny = recipes.tiny() | {"NUM_EXPERTS": "8", "EXPERT_HIDDEN_SIZE": "32", "NUM_HEADS": "2"}
    tiny |= {"TRAIN_ITERS": "4", "GLOBAL_BATCH_SIZE": "2"}
    flags = [*recipes.training_flags(tmp_path, RECIPE, **tiny), "--lr", 3e-3, "--num-workers", 0]
    job = gpu.run(tmp_path, *flags, layers="engine", ranks=2)
    for name in ("lm loss", "mtp_1 loss"):
        assert 0 < float(job.logged(name)[4]) < float(job.logged(name)[1])
