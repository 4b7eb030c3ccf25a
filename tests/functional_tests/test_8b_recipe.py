import json
import sys
from pathlib import Path

from tests import jobs, recipes, venvs


def test_the_full_size_flags_are_valid_and_make_8b_parameters(tmp_path):
    words = recipes.torchrun_arguments(tmp_path, "train_8b.sh")
    ranks = words[words.index("--nproc-per-node") + 1]
    flags = words[words.index("megatron.hotpath.gpt") + 1 :]
    script = Path(__file__).with_name("count_parameters.py")
    env = jobs.environment(RANK=0, WORLD_SIZE=ranks)
    venvs.run(sys.executable, script, *flags, cwd=tmp_path, env=env)
    args = json.loads((tmp_path / "result.json").read_text())

    hidden, ffn, keys_and_values, vocabulary = 4096, 21504, 2 * 8 * 128, 131072
    layer = hidden * (2 * hidden + keys_and_values + 2 * ffn + 2)
    assert args["parameters"] == 32 * layer + 2 * vocabulary * hidden + hidden == 8_053_329_920
    sizes = [args[f"{kind}_parallel_size"] for kind in ("tensor_model", "pipeline_model", "data")]
    assert sizes == [1, 1, 8]
    assert args["use_distributed_optimizer"] and args["mock_data"] and args["num_workers"] == 1
    assert args["overlap_grad_reduce"] and args["overlap_param_gather"]
    assert args["attention_backend"] == "AttnBackend.flash"
