import pytest

from megatron.hotpath.analysis.results.trace import analyze_traces
from tests.traces import TraceBuilder, steady


def with_a_gap(queued):
    """One step of 100 ms, in which the GPU is idle for 60."""
    trace = TraceBuilder().step(1, 0, 100_000).kernel(20, 19_980, launch=10)
    return trace.kernel(80_000, 19_990, launch=100 if queued else 79_990)


@pytest.mark.parametrize(
    ("trace", "verdict"),
    [
        (steady(), "healthy"),
        (
            steady().add("cuda_runtime", "cudaLaunchKernel", 50_000, 5, correlation=99),
            "incomplete",
        ),
        (TraceBuilder(world_size=2).step(1, 0, 1000), "waits_unseen"),
        (with_a_gap(queued=True), "gpu_shared"),
        (with_a_gap(queued=False), "gpu_starved"),
    ],
)
def test_the_verdict_is_a_field(tmp_path, trace, verdict):
    assert analyze_traces([trace.write(tmp_path)]).verdict == verdict


@pytest.mark.parametrize(
    ("caller", "patches"),
    [
        ("megatron/core/rerun_state_machine.py(9): _get_validation_call_info", ["call-info"]),
        ("hook.py(1): hook", []),
    ],
)
def test_the_patches_that_remove_a_finding_are_a_field(tmp_path, caller, patches):
    trace = steady()
    for step in range(3):
        trace.frames([caller, "<built-in function stat>"], step * 100_000 + 500, 10)
    result = analyze_traces([trace.write(tmp_path)])
    assert (result.verdict, result.patches) == ("findings", patches)
