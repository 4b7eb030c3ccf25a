"""Every patch. Where two share a target, the later one wraps the earlier."""

from megatron.hotpath.patches import (
    audit,
    call_info,
    config_cache,
    dataset_helpers,
    deferred_checks,
    grad_norm,
    late_logging,
    local_layers,
    nvtx_decorator,
    nvtx_names,
    nvtx_ranges,
    profiler,
    random_reads,
    startup,
    step_phases,
    step_record,
    step_tail,
    timers,
)

PATCHES = (
    dataset_helpers.PATCH,
    local_layers.PATCH,
    startup.PATCH,
    call_info.PATCH,
    nvtx_names.PATCH,
    nvtx_decorator.PATCH,
    deferred_checks.PATCH,
    step_tail.PATCH,
    late_logging.PATCH,
    timers.PATCH,
    step_phases.PATCH,
    # These build on the phases.
    grad_norm.PATCH,
    config_cache.PATCH,
    nvtx_ranges.PATCH,
    step_record.PATCH,
    audit.PATCH,
    profiler.PATCH,
    random_reads.PATCH,
)
