"""Multi-token prediction in our script, wherever the pipeline puts its layers."""

import pytest

from tests import jobs

MTP = [*jobs.SMALL, "--mtp-num-layers", 1, "--position-embedding-type", "rope", "--train-iters", 3]
MTP += ["--untie-embeddings-and-output-weights"]  # so only MTP shares the embeddings


@pytest.mark.parametrize(
    ("layout", "ranks", "version"),
    [
        ("Ett|m|L", 3, None),  # a middle stage, which otherwise reads no data
        pytest.param("E|t|t|mL", 2, "0.18.2", marks=pytest.mark.slow),  # we build this model
    ],
)
def test_its_stage_gets_the_tokens_and_its_loss_falls(tmp_path, layout, ranks, version):
    pipeline = ["--pipeline-model-parallel-size", ranks, "--pipeline-model-parallel-layout", layout]
    job = jobs.run(tmp_path, *MTP, *pipeline, ranks=ranks, core_version=version, forked=True)
    first, _, last = map(float, job.logged("mtp_1 loss").values())
    assert 0 < last < first
