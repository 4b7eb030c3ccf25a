"""A run as `hotpath compare` takes it."""

import numpy as np

from megatron.hotpath.analysis.records.figures import throughput
from megatron.hotpath.analysis.records.summary import overall
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.step_times import StepTimes
from megatron.hotpath.formats.record import Setting

_COUNTS = {
    "tokens": "tokens_per_step",
    "microbatches": "microbatches",
    "read_calls": "read_calls",
    "write_calls": "write_calls",
}


def step_times(run: Run) -> StepTimes:
    speed = throughput(run)
    figures = {
        "tokens_per_second": speed.tokens_per_second,
        "tflops_per_gpu": speed.tflops_per_gpu,
        "wait_ms": overall(run.ordinary_ms - run.own_ms()),
        **{key: overall(run.counts[name]) for name, key in _COUNTS.items() if run.has_count(name)},
    }
    figures["tokens_per_step"] = figures.get("tokens_per_step") or None
    return StepTimes(
        run.ranks,
        run.steps,
        run.total_ms,
        {name: ms for name, ms in run.phase_ms.items() if np.nanmax(ms) > 0},
        run.warnings,
        "device" if run.on_device else "host",
        {name: value for name, value in figures.items() if value is not None},
        _setup(run),
    )


def _setup(run: Run) -> dict[str, dict[str, Setting]]:
    """Only the kinds that the record tells of."""
    start = run.shown[-1].start
    setup: dict[str, dict[str, Setting]] = (
        {"setting": dict(start.settings)} if start.settings else {}
    )
    if start.versions:
        setup["version"], setup["variable"] = dict(start.versions), dict(start.environment)
        setup["machine"] = {"gpu": start.gpu or None, "cores of the first rank": start.cpus}
    return setup
