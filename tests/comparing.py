"""Runs a job stock and patched, and compares every loss and gradient norm, bit for bit."""

from tests import jobs

CLIP = 0.05
BASE = [*jobs.MODEL, *jobs.MOCK, "--ddp-bucket-size", 10000, "--clip-grad", CLIP]
BASE += ["--log-interval", 100, "--tensorboard-dir", "tb"]
DP = jobs.OVERLAP
TP = ["--tensor-model-parallel-size", 2]
PP = ["--pipeline-model-parallel-size", 2]
STOCK = ["--hotpath-disable", "all"]
COUNT = {2: {"count_waits": True}}
GATE = "megatron.hotpath.job.step.lazy.read"
P2P = "megatron.core.pipeline_parallel.p2p_communication._communicate"
SAMPLES = "megatron.training.training._get_samples_seen_in_iteration"


def waits(job):
    """Per rank, in a steady step that prints nothing."""
    return [steps[3]["waits"] for steps in job.steps]


def both(folder, *flags, **options):
    stock = jobs.probe(folder / "stock", *flags, *STOCK, plan=COUNT, **options)
    patched = jobs.probe(folder / "patched", *flags, plan=COUNT, **options)
    assert jobs.numbers(patched) == jobs.numbers(stock)
    assert len(patched.steps[-1]) == 6
    return stock, patched


def assert_same_numbers_and_one_read(folder, *flags, **options):
    stock, patched = both(folder, *BASE, *flags, **options)
    assert all(step["grad_norm"] > CLIP and step["loss"] for step in stock.steps[-1])
    for before, after in zip(waits(stock), waits(patched), strict=True):
        assert sum(before.values()) > 20
        if P2P in before:  # docs/patches.md lists what a pipeline keeps
            for site in (P2P, SAMPLES):
                assert after.pop(site, 0) == before.get(site, 0)
        assert after == {GATE: 1}
    return stock, patched
