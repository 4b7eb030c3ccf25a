"""Mixture-of-experts jobs: stock's losses, and no wait but the gate and the token counts."""

import re

import pytest

from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.setup import Setup
from tests import comparing, jobs
from tests.gpu_tests import gpu
from tests.printed import audit

EXPERTS = """
    --bf16 --train-iters 5 --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 32
    --disable-bias-linear --swiglu
""".split()
EXPERTS = [*comparing.BASE, *jobs.OVERLAP, *EXPERTS]
DEEPSEEK = """
    --moe-layer-freq [0,1] --moe-shared-expert-intermediate-size 32 --moe-grouped-gemm
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4
    --moe-token-dispatcher-type alltoall --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-dtype fp32 --multi-latent-attention
    --q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 16 --v-head-dim 32
    --qk-layernorm --no-rope-fusion --position-embedding-type rope --normalization RMSNorm
    --mtp-num-layers 1 --mtp-loss-scaling-factor 0.1
""".split()
GATHERED = """
    --moe-token-dispatcher-type allgather --moe-router-load-balancing-type aux_loss
    --moe-aux-loss-coeff 1e-2 --moe-z-loss-coeff 1e-3
""".split()
PADDED = table.PADDED_EXPERTS.spelled(Setup())
CALLS = 2 * 2  # of an expert layer in a step, on two ranks: layers (MTP's too) by microbatches


def waits(job):
    """The runtime's counts on all ranks, in the steps that are neither the first nor audited."""
    return {step["runtime_waits"] for steps in job.steps for step in steps[1:3]}


@pytest.mark.parametrize(
    ("layers", "flags", "dispatcher"),
    [("engine", DEEPSEEK, "all-to-all"), ("local", GATHERED, "all-gather")],
    ids=["deepseek", "all-gather"],
)
def test_only_the_token_counts_wait_and_the_audit_says_why(tmp_path, layers, flags, dispatcher):
    flags = [*EXPERTS, *flags, "--expert-model-parallel-size", 2]
    options = {"layers": layers, "ranks": 2, "plan": {}, "ours": ["--hotpath-audit-steps", 4]}
    stock, patched = gpu.stock_and_patched(tmp_path, *flags, **options)
    assert all(step["grad_norm"] > comparing.CLIP and step["loss"] > 1 for step in stock.steps[-1])
    assert jobs.numbers(patched) == jobs.numbers(stock)
    assert waits(patched) == {1 + CALLS} and min(waits(stock)) > 10 + CALLS

    sites = [site for site in audit(patched, "host waits") if "phase gate" not in site]
    assert sum(int(re.search(r" x(\d+) \|", site)[1]) for site in sites) == CALLS
    for site in sites:
        assert f"The {dispatcher} dispatcher" in site and PADDED in site


def test_the_flags_that_the_audit_names_leave_one_wait(tmp_path):
    flags = [*EXPERTS, *DEEPSEEK, *PADDED.split()]
    assert waits(gpu.probe(tmp_path, *flags, layers="engine", plan={})) == {1}
