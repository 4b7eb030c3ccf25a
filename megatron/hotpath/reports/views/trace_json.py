"""The keys of `hotpath trace --json`. Users' scripts depend on them."""

from collections.abc import Sequence
from typing import Any

from megatron.hotpath.analysis.results.trace import TraceResult
from megatron.hotpath.analysis.sources.traces.summary import CallSite, RankSummary
from megatron.hotpath.reports.views.budget import pipeline_json

# A call site's `phase` is documented as one of these, or `other`.
_SITE_PHASES = ("forward", "backward", "optimizer", "data")
_STEP_KEYS = ("total_us", "elapsed_us", "phase_us", "device")
_LATENESS_KEYS = ("step", "collectives", "last_at", "in_comm_us", "late_us")
_STALL_KEYS = ("count", "total_us", "longest_us", "cost_us")


def to_data(result: TraceResult) -> dict[str, Any]:
    return {
        "verdict": result.verdict,
        "ranks": [_rank(summary) for summary in result.summaries],
        "arrivals": [
            {"rank": rank.rank, "steps": [_pick(step, _LATENESS_KEYS) for step in rank.steps]}
            for rank in result.arrivals
        ],
        "warm_up_steps": result.warm_up_steps,
        "ideal_step_ms": result.budget.ms["ideal"] if result.budget else None,
        "budget": result.budget.ms if result.budget else None,
        **pipeline_json(result.pipeline),
    }


def _pick(source: object, keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(source, key) for key in keys}


def _rank(summary: RankSummary) -> dict[str, Any]:
    return {
        "rank": summary.rank,
        "rank_known": summary.rank_known,
        "file": summary.file,
        "has_stacks": summary.has_stacks,
        "device": summary.device,
        "missing_kernels": summary.lost_kernels,
        "steps": [
            {"step": s.number, **_pick(s, _STEP_KEYS)} for s in summary.steps if summary.has_steps
        ],
        "file_calls": [_site(site) for site in summary.file_calls if not site.background],
        "background_file_calls": [_site(site) for site in summary.file_calls if site.background],
        "host_waits": [
            _site(site) | {"background": site.background, "gpu_idle_us": site.cost_us}
            for site in summary.host_waits
        ],
        "gaps": summary.gaps,
        "loader": _pick(summary.loader, _STALL_KEYS),
        "gc": _pick(summary.gc, _STALL_KEYS),
        "allocator": _pick(summary.allocator, _STALL_KEYS),
    }


def _site(site: CallSite) -> dict[str, Any]:
    return {
        "call": site.call,
        "count": site.count,
        "total_us": site.total_us,
        "phase": site.phase if site.phase in _SITE_PHASES else "other",
        "stack": site.stack,
        "purpose": site.known and site.known.purpose,
        "patch": site.known and site.known.patch,
    }
