"""Every patch, in order. Where two change the same function, the later one runs outside."""

from megatron.hotpath.job.loops import phases
from megatron.hotpath.job.monitors.audit import patch as audit
from megatron.hotpath.job.monitors.capture import patch as capture
from megatron.hotpath.job.monitors.dashboard import patch as dashboard
from megatron.hotpath.job.monitors.nan import patch as nan
from megatron.hotpath.job.monitors.nvtx import nvtx_decorator, nvtx_names, nvtx_ranges
from megatron.hotpath.job.monitors.oom import patch as oom
from megatron.hotpath.job.monitors.profiler import patch as profiler
from megatron.hotpath.job.monitors.record import patch as record
from megatron.hotpath.job.monitors.timers import patch as timers
from megatron.hotpath.job.monitors.watchdog import patch as watchdog
from megatron.hotpath.job.patches.batch import (
    causal_mask,
    config_cache,
    one_broadcast,
    packed_flops,
    packed_lengths,
    random_reads,
)
from megatron.hotpath.job.patches.checks import call_info, deferred_checks, graph_checks
from megatron.hotpath.job.patches.eager import (
    flash_calls,
    fusions,
    norm_fusers,
    param_hooks,
    qkv_layout,
    rng_fork,
    rope_tables,
    stack_room,
    steady_gc,
)
from megatron.hotpath.job.patches.moe import chunk_sort, expert_counts, gathered_probs
from megatron.hotpath.job.patches.startup import dataset_helpers, local_layers, optimizer_resume
from megatron.hotpath.job.patches.startup import patch as startup
from megatron.hotpath.job.patches.waits import (
    ddp_stream,
    exit_signal,
    grad_norm,
    late_logging,
    logged_norms,
    pipeline_waits,
    step_tail,
    time_limit,
)

PATCHES = (
    dataset_helpers.PATCH,
    local_layers.PATCH,
    optimizer_resume.PATCH,
    call_info.PATCH,
    nvtx_names.PATCH,
    nvtx_decorator.PATCH,
    deferred_checks.PATCH,
    graph_checks.PATCH,
    step_tail.PATCH,
    late_logging.PATCH,
    time_limit.PATCH,
    exit_signal.PATCH,
    pipeline_waits.PATCH,
    causal_mask.PATCH,
    one_broadcast.PATCH,
    packed_lengths.PATCH,
    packed_flops.PATCH,
    stack_room.PATCH,
    ddp_stream.PATCH,
    param_hooks.PATCH,
    fusions.PATCH,
    rng_fork.PATCH,
    qkv_layout.PATCH,
    flash_calls.PATCH,
    norm_fusers.PATCH,
    gathered_probs.PATCH,
    chunk_sort.PATCH,
    expert_counts.PATCH,
    timers.PATCH,
    phases.PATCH,
    # These build on the phases.
    rope_tables.PATCH,
    grad_norm.PATCH,
    logged_norms.PATCH,
    config_cache.PATCH,
    nvtx_ranges.PATCH,
    record.PATCH,
    dashboard.PATCH,
    audit.PATCH,
    profiler.PATCH,
    steady_gc.PATCH,
    watchdog.PATCH.extended_by([*oom.SWAPS, *capture.SWAPS]),
    nan.PATCH,
    random_reads.PATCH,
    startup.PATCH,  # last, so that patches step aside before any of their hooks on `train` runs
)
