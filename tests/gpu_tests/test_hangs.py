"""A GPU that is stuck while its host runs ahead."""

from tests.gpu_tests import gpu
from tests.hanging import SOON, hang


def test_a_stuck_stream_is_named_though_all_stacks_are_alike(tmp_path):
    # One layer and one microbatch, so that the launch queue does not fill before the gate.
    flags = [*SOON, "--num-layers", 1, "--global-batch-size", 4]
    found, *_ = hang(tmp_path, "stream", 1, *flags, run=gpu.run, ranks=2, layers="engine")
    assert [(c["rank"], c["phase"]) for c in found["culprits"]] == [(1, "forward")]
    assert len({tuple(group["stack"]) for group in found["stacks"]}) == 1
    assert "its GPU has not finished forward" in found["evidence"]
