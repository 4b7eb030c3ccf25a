"""Finds ranks that are late because the router gives their experts more than their share of tokens.

Such a rank looks like a straggler, but another node would be just as slow in its place. Tokens are
blamed only for the time that they can account for, so a slow node in such a job is still found.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from megatron.hotpath.analysis.diagnosis import trends
from megatron.hotpath.analysis.diagnosis.candidates import Candidate, name_rank, ranks_of
from megatron.hotpath.analysis.diagnosis.thresholds import MIN_RECURRENCES, Thresholds
from megatron.hotpath.analysis.grids import (
    Grid,
    Series,
    max_over_ranks,
    mean,
    peer_baseline,
    peer_mean,
    quantile,
    rows_by_group,
)
from megatron.hotpath.analysis.model.replay import StepModel
from megatron.hotpath.analysis.model.work import Fix, Work
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import sentences

_PASSES = ("forward", "backward")
_STANDARD_ERRORS = 5  # by which time must be seen to follow tokens
_CLEAR_EXCESS = 0.15  # a share of tokens above the mean that counts even if it never varies
_SLACK = 0.35  # the share by which a rank's time may stray from what its tokens predict


class _Excess(NamedTuple):
    ms: Grid  # what each rank would gain with the mean load. It is negative for an idle rank
    by_rank: Series  # each rank's blame
    evidence: str


def imbalance(model: StepModel, work: Work, thresholds: Thresholds) -> Candidate | None:
    """Return the candidate whose fix gives each rank of an expert group the same load."""
    run = model.run
    groups = [
        (start.rank,) if start.expert_group is None else start.expert_group for start in run.starts
    ]
    if run.traced or len(set(groups)) == len(groups) or len(run.steps) < MIN_RECURRENCES:
        return None
    own = np.asarray(sum(work.ms[part] for part in _PASSES))
    if run.has_count("expert_tokens"):
        excess = _from_tokens(model, own, groups, thresholds)
    else:
        excess = _from_times(run, own, groups, thresholds)
    if excess is None or run.per_step(max_over_ranks(excess.ms)) < thresholds.cost:
        return None
    # Take the time from the direction in which it shows.
    shown = [((work.ms[p] - peer_mean(work.ms[p], groups)) * excess.ms).sum() for p in _PASSES]
    weights = np.clip(shown, 0, None) if max(shown) > 0 else [work.ms[p].sum() for p in _PASSES]
    saved = {p: excess.ms * float(w / sum(weights)) for p, w in zip(_PASSES, weights, strict=True)}
    return Candidate(
        "expert_imbalance",
        ranks_of(run, excess.by_rank >= excess.by_rank.max() / 2),
        excess.evidence,
        _advice(run),
        Fix(saved),
    )


def _from_tokens(
    model: StepModel, own: Grid, groups: Sequence[Hashable], thresholds: Thresholds
) -> _Excess | None:
    run = model.run
    tokens = run.counts["expert_tokens"]
    fair = peer_mean(tokens, groups)
    if not (extra := np.nan_to_num(tokens - fair)).any():
        return None
    # A token cannot cost more than if the experts were all of a rank's work.
    per_token = quantile(np.where(tokens > 0, own / np.fmax(tokens, 1), np.nan), 0.5, axis=1)
    most = float(np.nanquantile(per_token, 0.25, method="lower"))
    behind = own - peer_mean(own, groups)
    slopes = [_slope_over_steps(extra, behind)]
    # If the load never varies, all that shows is that the loaded rank is the late one.
    if run.per_step(max_over_ranks(extra / np.fmax(fair, 1))) >= _CLEAR_EXCESS:
        slope = float((extra * behind).sum() / (extra**2).sum())
        if slope * run.per_step(max_over_ranks(extra)) >= thresholds.steady:
            slopes.append(slope)
    if slope := next((min(each, most) for each in slopes if 0 < each <= 1.5 * most), 0):
        ms: Grid = slope * extra
        stray = behind - ms - peer_baseline(behind - ms, groups, 0.5)
        ms += stray.clip(-_SLACK * abs(ms), _SLACK * abs(ms))
    elif run.on_device:
        # Until its waits have been sampled, a whole group is as slow as its most loaded member.
        peak = peer_baseline(extra, groups, 1.0)
        if (
            not 0
            < (slope := _slope_over_steps(peak, peer_baseline(own, groups, 1.0)))
            <= 1.5 * most
        ):
            return None
        ms = min(slope, most) * peak
    else:
        return None
    by_rank = run.per_step_by_rank(extra.clip(0))
    top = int(by_rank.argmax())
    ratio = run.in_each_step(np.where(fair[top] > 0, tokens[top] / np.fmax(fair[top], 1), np.nan))
    evidence = (
        f"{name_rank(run, top)} holds experts that got {mean(ratio, axis=0):.2f} times the mean of "
        f"its expert group's tokens, and up to {np.fmax.reduce(ratio):.2f} times. The others wait "
        "for it, and would for any node in its place."
    )
    return _Excess(ms, by_rank, evidence)


def _slope_over_steps(tokens: Grid, ms: Grid) -> float:
    """Return the time that a token adds as each rank's load varies, or 0 if that is not clear."""
    x, y = (grid - grid.mean(axis=1, keepdims=True, dtype=np.float64) for grid in (tokens, ms))
    if not (spread := float((x**2).sum())):
        return 0.0
    slope = float((x * y).sum()) / spread
    # A group's members mirror each other, so only the steps count as independent.
    error = np.sqrt(((y - slope * x) ** 2).sum() / spread / max(1, x.shape[1] - 2))
    return slope if slope >= _STANDARD_ERRORS * error else 0.0


def _from_times(
    run: Run, own: Grid, groups: Sequence[Hashable], thresholds: Thresholds
) -> _Excess | None:
    """Look for work that moved to one rank from its group, in a record that counts no tokens.

    A slow node does not make its peers faster.
    """
    behind = own - peer_mean(own, groups)
    top = int(run.per_step_by_rank(behind).argmax())
    if (rise := trends.growth(run.in_each_step(behind[top]), thresholds)) is None:
        return None
    rows = next(rows for rows in rows_by_group(groups) if top in rows)
    since = np.asarray(run.steps) >= run.all_steps[rise.column]
    if since.all() or not since.any():
        return None
    working = own - (0 if run.on_device else np.nan_to_num(run.counts["cpu_wait_us"]) / 1000)
    change = working[rows][:, since].mean(axis=1) - working[rows][:, ~since].mean(axis=1)
    gained, shed = change.clip(0).sum(), -change.clip(None, 0).sum()
    if min(gained, shed) < max(thresholds.steady, max(gained, shed) / 2):
        return None
    ms = np.zeros_like(own)
    ms[rows] = behind[rows] * since
    return _Excess(
        ms,
        run.per_step_by_rank(ms.clip(0)),
        f"{name_rank(run, top)} came to work {change[rows.index(top)]:,.0f} ms longer in a step, "
        f"while others of its expert group worked {shed:,.0f} ms less. So tokens have moved to its "
        "experts, though a record of this format does not count them.",
    )


def _advice(run: Run) -> str:
    setup = setup_of(run)
    # A router that has a bias or a loss needs more of that, and not a second kind of balancing.
    ways = (table.FASTER_BIAS, table.MORE_BALANCING, table.BALANCING_LOSS)
    first = next((way for way in ways if way.fits(setup)), "Balance the router's load.")
    others = [table.EXPERT_BIAS] if first is table.BALANCING_LOSS else []
    return sentences(setup, first, *others, table.EXPERT_CAPACITY)
