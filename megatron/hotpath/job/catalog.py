"""Every patch. Where two share a target, the later one wraps the earlier."""

import dataclasses
from collections.abc import Callable, Sequence

from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.job.hosts.bridge import Bridge
from megatron.hotpath.job.hosts.common import (
    audit,
    late_logging,
    profiler,
    stack_room,
    startup,
    steady_gc,
    time_limit,
)
from megatron.hotpath.job.hosts.common import nvtx_ranges as loop_ranges
from megatron.hotpath.job.hosts.common import step_phases as loop_phases
from megatron.hotpath.job.hosts.common import step_record as loop_record
from megatron.hotpath.job.hosts.common import step_tail as loop_tail
from megatron.hotpath.job.hosts.common import timers as loop_timers
from megatron.hotpath.job.hosts.common import watchdog as loop_watchdog
from megatron.hotpath.job.hosts.host import Host
from megatron.hotpath.job.hosts.megatron_lm import MegatronLM, config_cache, local_layers
from megatron.hotpath.job.patches import (
    call_info,
    causal_mask,
    dataset_helpers,
    deferred_checks,
    grad_norm,
    graph_checks,
    nvtx_decorator,
    nvtx_names,
    nvtx_ranges,
    one_broadcast,
    optimizer_resume,
    pipeline_waits,
    random_reads,
    step_phases,
    step_record,
    step_tail,
    timers,
    watchdog,
)
from megatron.hotpath.job.patches.eager import (
    fusions,
    param_hooks,
    qkv_layout,
    rng_fork,
    rope_tables,
)
from megatron.hotpath.job.step import callers

HOSTS = (MegatronLM(), Bridge())
callers.loops.update({host.functions.train: host.onlooker for host in HOSTS})
callers.steps.update(host.functions.train_step for host in HOSTS)


def for_hosts(patch: Patch, common: Callable[[Host], Sequence[Swap]] = lambda host: ()) -> Patch:
    """The patch with what it changes in any training loop, and in each host's alone."""
    added = [
        dataclasses.replace(swap, loop=host.loop)
        for host in HOSTS
        for swap in (*host.swaps().get(patch.name, ()), *common(host))
    ]
    return dataclasses.replace(patch, swaps=(*patch.swaps, *added))


PATCHES = (
    dataset_helpers.PATCH,
    for_hosts(local_layers.PATCH),
    optimizer_resume.PATCH,
    call_info.PATCH,
    nvtx_names.PATCH,
    nvtx_decorator.PATCH,
    deferred_checks.PATCH,
    for_hosts(graph_checks.PATCH),
    for_hosts(step_tail.PATCH, loop_tail.swaps),
    for_hosts(late_logging.PATCH, late_logging.swaps),
    for_hosts(time_limit.PATCH, time_limit.swaps),
    for_hosts(pipeline_waits.PATCH),
    for_hosts(causal_mask.PATCH),
    one_broadcast.PATCH,
    for_hosts(stack_room.PATCH, stack_room.swaps),
    param_hooks.PATCH,
    fusions.PATCH,
    rng_fork.PATCH,
    qkv_layout.PATCH,
    rope_tables.PATCH,
    for_hosts(timers.PATCH, loop_timers.swaps),
    for_hosts(step_phases.PATCH, loop_phases.swaps),
    # These build on the phases.
    grad_norm.PATCH,
    for_hosts(config_cache.PATCH),
    for_hosts(nvtx_ranges.PATCH, loop_ranges.swaps),
    for_hosts(step_record.PATCH, loop_record.swaps),
    for_hosts(audit.PATCH, audit.swaps),
    for_hosts(profiler.PATCH, profiler.swaps),
    for_hosts(steady_gc.PATCH, steady_gc.swaps),
    for_hosts(watchdog.PATCH, loop_watchdog.swaps),
    random_reads.PATCH,
    for_hosts(startup.patch(HOSTS), startup.swaps),
)
