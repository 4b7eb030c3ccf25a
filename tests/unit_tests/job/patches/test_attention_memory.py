from types import SimpleNamespace

import pytest
import torch

from megatron.hotpath.job.patches.startup.attention_memory import score_bytes

RECIPE = {
    "num_layers": 32,
    "num_attention_heads": 32,
    "seq_length": 8192,
    "micro_batch_size": 1,
    "params_dtype": torch.bfloat16,
    "tensor_model_parallel_size": 1,
    "transformer_impl": "transformer_engine",
    "recompute_granularity": None,
    "recompute_modules": None,
}


@pytest.mark.parametrize(
    ("backend", "changes", "gib"),
    [
        ("flash", {}, 0),
        ("auto", {}, 0),
        ("unfused", {}, 128),
        ("flash", {"transformer_impl": "local"}, 128),
        ("unfused", {"tensor_model_parallel_size": 4}, 32),
        ("unfused", {"recompute_granularity": "full"}, 0),
        ("unfused", {"recompute_granularity": "selective"}, 0),
        ("unfused", {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}, 128),
    ],
)
def test_the_scores_that_a_gpu_keeps(backend, changes, gib):
    args = SimpleNamespace(**RECIPE | changes, attention_backend=SimpleNamespace(name=backend))
    assert score_bytes(args) == gib * 2**30
