"""Infers each rank's place in the job, from its process groups or else from its transfers."""

import itertools
from collections.abc import Sequence
from statistics import median_low

from megatron.hotpath.analysis.sources.traces.summary import RankSummary, Transfers
from megatron.hotpath.formats.record import COUNTS, Start
from megatron.hotpath.formats.schedule import Schedule


def rank_starts(summaries: Sequence[RankSummary]) -> list[Start]:
    """Return the start line that a step record would have for each summary.

    The summaries must be ordered by rank, with no rank twice.
    """
    ranks = [summary.rank for summary in summaries]
    communicates = any(any(step.work.wait_us.values()) for s in summaries for step in s.steps)
    sizes_seen = [rank + 1 for s in summaries for group in s.groups.values() for rank in group]
    world_size = max(
        ranks[-1] + 1, *sizes_seen, *(s.world_size or 1 + communicates for s in summaries)
    )
    block = _first_stage_size(summaries)
    starts = []
    for row, summary in enumerate(summaries):
        pipeline = summary.groups.get("pipeline", ())
        if summary.rank not in pipeline:
            pipeline = tuple(ranks[row % block :: block])
        tensor = summary.groups.get("tensor", ())
        firsts = {kind: group[0] for kind, group in summary.groups.items() if group[1:]}
        starts.append(
            Start(
                time=0,
                first_step=summary.steps[0].number,
                rank=summary.rank,
                world_size=world_size,
                stage=pipeline.index(summary.rank),
                stages=len(pipeline),
                tensor_rank=tensor.index(summary.rank) if summary.rank in tensor else 0,
                counts=COUNTS,
                tensor_group=firsts.get("tensor"),
                context_group=firsts.get("context"),
                expert_group=firsts.get("expert"),
                pipeline_group=pipeline[0],
            )
        )
    return starts


def schedule(summaries: Sequence[RankSummary], starts: Sequence[Start]) -> Schedule:
    """Infer the numbers of stages, microbatches and virtual stages from the last stage's passes."""
    stages = max(start.stages for start in starts)
    last = max(range(len(starts)), key=lambda row: starts[row].stage)
    works = [step.work for step in summaries[last].steps]
    passes = median_low(len(work.pass_us[0]) for work in works)
    ahead = float(median_low(work.ahead for work in works))
    if stages == 1:
        return Schedule(1, max(1, passes))
    if not passes and (transfers := _transfers(summaries[last])):
        passes, ahead = transfers.passes, transfers.ahead + 0.5
    # The number of forward passes before the first backward pass gives the virtual stages.
    for chunks in (n for n in range(2, passes // stages + 1) if passes % n == 0):
        each = Schedule(stages, passes // chunks, chunks)
        if abs([back for back, _ in each.order(starts[last].stage)].index(True) - ahead) < 1:
            return each
    return Schedule(stages, max(1, passes))


def _transfers(summary: RankSummary) -> Transfers | None:
    """Return the transfers of the rank's last whole step."""
    return summary.steps[-2 if summary.steps[2:] else -1].work.transfers


def _first_stage_size(summaries: Sequence[RankSummary]) -> int:
    """Return how many ranks the first stage has, or the number of all ranks if that is unclear.

    Megatron's stages are blocks of consecutive ranks, and only the first stage works before it
    receives.
    """
    transfers = [each for summary in summaries if (each := _transfers(summary))]
    runs = [(leads, len(list(run))) for leads, run in itertools.groupby(t.leads for t in transfers)]
    if len(transfers) == len(summaries) and [leads for leads, _ in runs] == [True, False]:
        return runs[0][1] if len(summaries) % runs[0][1] == 0 else len(summaries)
    return len(summaries)
