"""Each rank's place in the job: from its process groups, or else from its transfers."""

import itertools
from collections.abc import Sequence
from statistics import median_low

from megatron.hotpath.analysis.sources.traces.model import RankSummary, Transfers
from megatron.hotpath.formats.record import COUNTS, Start
from megatron.hotpath.formats.schedule import Schedule


def places(summaries: Sequence[RankSummary]) -> list[Start]:
    """One for each summary. No rank may come twice."""
    ranks = [summary.rank for summary in summaries]
    talks = any(any(step.work.wait_us.values()) for s in summaries for step in s.steps)
    told = [rank + 1 for s in summaries for group in s.groups.values() for rank in group]
    world_size = max(ranks[-1] + 1, *told, *(s.world_size or 1 + talks for s in summaries))
    block = _first_stage(summaries)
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
    stages = max(start.stages for start in starts)
    last = max(range(len(starts)), key=lambda row: starts[row].stage)
    works = [step.work for step in summaries[last].steps]
    passes = median_low(len(work.pass_us[0]) for work in works)
    ahead = float(median_low(work.ahead for work in works))
    if stages == 1:
        return Schedule(1, max(1, passes))
    if not passes and (transfers := _transfers(summaries[last])):
        passes, ahead = transfers.passes, transfers.ahead + 0.5
    # The passes that a stage runs ahead tell how many virtual stages it has.
    for chunks in (n for n in range(2, passes // stages + 1) if passes % n == 0):
        each = Schedule(stages, passes // chunks, chunks)
        if abs([back for back, _ in each.order(starts[last].stage)].index(True) - ahead) < 1:
            return each
    return Schedule(stages, max(1, passes))


def _transfers(summary: RankSummary) -> Transfers | None:
    """Of its last whole step."""
    return summary.steps[-2 if summary.steps[2:] else -1].work.transfers


def _first_stage(summaries: Sequence[RankSummary]) -> int:
    """How many ranks it has. Megatron's stages are blocks of ranks, and only the first leads."""
    transfers = [each for summary in summaries if (each := _transfers(summary))]
    runs = [(leads, len(list(run))) for leads, run in itertools.groupby(t.leads for t in transfers)]
    if len(transfers) == len(summaries) and [leads for leads, _ in runs] == [True, False]:
        return runs[0][1] if len(summaries) % runs[0][1] == 0 else len(summaries)
    return len(summaries)
