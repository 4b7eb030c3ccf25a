"""Lists the layouts that a job could have on its GPUs, and writes each as Megatron's flags."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron.hotpath.planner.arithmetic import Cluster
from megatron.hotpath.planner.messages import Layout, Shape

_MICRO_BATCHES = (1, 2, 4, 8)
_LEAST_TOKENS = 2048  # of a sequence, on each context-parallel rank
_MOST_CHUNKS = 8
# A layout sets these itself, or cannot have them.
_OURS = """
    --tensor-model-parallel-size --pipeline-model-parallel-size --context-parallel-size
    --expert-model-parallel-size --expert-tensor-parallel-size --micro-batch-size
    --global-batch-size --sequence-parallel --recompute-granularity --recompute-method
    --recompute-num-layers --recompute-modules --recompute-activations
    --distribute-saved-activations --num-layers-per-virtual-pipeline-stage
    --num-virtual-stages-per-pipeline-rank --pipeline-model-parallel-layout
    --microbatch-group-size-per-virtual-pipeline-stage --decoder-first-pipeline-num-layers
    --decoder-last-pipeline-num-layers --account-for-embedding-in-pipeline-split
    --account-for-loss-in-pipeline-split --hierarchical-context-parallel-sizes
    --cp-comm-type --eval-micro-batch-size
""".split()
_NEED_TENSOR_RANKS = ("--tp-comm-overlap",)
_NEED_CHUNKS = (
    "--overlap-param-gather-with-optimizer-step",
    "--overlap-p2p-communication-warmup-flush",
)
_EXPERT_OVERLAP = ("--overlap-moe-expert-parallel-comm", "--delay-wgrad-compute")
_NEED_STAGES = ("--defer-embedding-wgrad-compute", "--wgrad-deferral-limit")


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _splits(
    layers: int, stages: int, microbatches: int
) -> Iterator[tuple[int, tuple[int, int] | None]]:
    """Yield each way to place the layers, as the virtual stages and the two ends' layers."""
    if layers % stages == 0:
        yield 1, None
        if stages > 1 and microbatches % stages == 0:
            yield from ((n, None) for n in _divisors(layers // stages)[1:] if n <= _MOST_CHUNKS)
    # The first stage holds the most microbatches, and the last the logits: give those fewer layers.
    share = layers // stages
    if stages == 2:
        firsts = {layers - share + more for more in (-2, -1, 0, 1, 2)} & set(range(1, layers))
        yield from ((1, (first, layers - first)) for first in firsts if 2 * first != layers)
    elif stages > 2:
        left = layers - (share + 1) * (stages - 2)
        if left < 2 and layers % stages:  # the ends must take what is over instead
            left = layers - share * (stages - 2)
        if left >= 2:
            halves = left // 2, left - left // 2
            yield from ((1, ends) for ends in {halves, (halves[1], halves[0])})


def candidates(shape: Shape, cluster: Cluster) -> Iterator[Layout]:
    """Yield the layouts in which every size divides."""
    model, ranks = shape.model, _divisors(cluster.gpus)
    widths = (model.heads, model.query_groups, model.ffn, model.sequence, model.shared_expert_ffn)
    tensors = [n for n in ranks if n <= cluster.gpus_per_node and not any(w % n for w in widths)]
    pipelines = [1] if shape.fsdp else [n for n in ranks if n <= model.layers]
    most_context = max(model.sequence // _LEAST_TOKENS, 1) if shape.has_engine else 1
    contexts = [n for n in ranks if n <= most_context]
    micro_batches = [1] if shape.packed else sorted({*_MICRO_BATCHES, shape.layout.micro_batch})
    recomputes = ["none", "selective", "full"] if shape.recomputable else ["none", "full"]
    for tensor, pipeline, context in itertools.product(tensors, pipelines, contexts):
        replicas, left = divmod(cluster.gpus, tensor * pipeline * context)
        if left or (context > 1 and model.sequence % (2 * context * tensor)):
            continue
        experts = [n for n in _divisors(model.experts or 1) if cluster.gpus // pipeline % n == 0]
        for micro_batch in micro_batches:
            microbatches, left = divmod(cluster.global_batch, micro_batch * replicas)
            splits = () if left else _splits(model.layers, pipeline, microbatches)
            for split, expert, recompute in itertools.product(splits, experts, recomputes):
                yield Layout(tensor, pipeline, context, expert, micro_batch, recompute, *split)


def name(layout: Layout) -> str:
    sizes = {"TP": layout.tensor, "PP": layout.pipeline, "VP": layout.chunks}
    sizes |= {"CP": layout.context, "EP": layout.expert}
    words = [f"{kind}={size}" for kind, size in sizes.items() if size > 1]
    words.append(f"MBS={layout.micro_batch}")
    if layout.ends:
        words.append("ends={}/{}".format(*layout.ends))
    if layout.recompute != "none":
        words.append(f"recompute={layout.recompute}")
    return " ".join(words)


def _own_flags(layout: Layout, shape: Shape, global_batch: int) -> dict[str, list[str]]:
    model = shape.model
    flags: dict[str, object] = {
        "--tensor-model-parallel-size": layout.tensor,
        "--pipeline-model-parallel-size": layout.pipeline,
        "--context-parallel-size": layout.context,
        "--micro-batch-size": layout.micro_batch,
        "--global-batch-size": global_batch,
    }
    if model.experts:
        flags |= {"--expert-model-parallel-size": layout.expert, "--expert-tensor-parallel-size": 1}
    if layout.tensor > 1 and (shape.has_engine or model.experts):
        flags["--sequence-parallel"] = ""
    if shape.shards_optimizer and not shape.fsdp:
        flags["--use-distributed-optimizer"] = ""
    if layout.chunks > 1:
        flags["--num-virtual-stages-per-pipeline-rank"] = layout.chunks
    if layout.ends:
        flags["--decoder-first-pipeline-num-layers"] = layout.ends[0]
        flags["--decoder-last-pipeline-num-layers"] = layout.ends[1]
    if layout.recompute != "none":
        flags["--recompute-granularity"] = layout.recompute
    if layout.recompute == "full":
        flags |= {"--recompute-method": "uniform", "--recompute-num-layers": 1}
    if layout.recompute == "selective":
        flags["--recompute-modules"] = " ".join(shape.recomputable)
    return {flag: str(value).split() for flag, value in flags.items()}


def _grouped(words: Sequence[str]) -> list[list[str]]:
    """Split a command line into flags, each with its values."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return groups


class Changes(NamedTuple):
    flags: list[str]  # the whole job's
    add: list[str]  # to append to those given
    remove: list[str]  # those given that an appended flag cannot override


def as_flags(given: Sequence[str], layout: Layout, shape: Shape, global_batch: int) -> Changes:
    own = _own_flags(layout, shape, global_batch)
    dropped = {*_OURS, *own}
    dropped.update(_NEED_TENSOR_RANKS if layout.tensor == 1 else ())
    dropped.update(_NEED_CHUNKS if layout.chunks == 1 else ())
    dropped.update(_NEED_STAGES if layout.pipeline == 1 else ())
    if layout.expert == 1 or layout.recompute == "full" or layout.pipeline > layout.chunks == 1:
        dropped.update(_EXPERT_OVERLAP if _EXPERT_OVERLAP[0] in given else ())
    before = {flag: values for flag, *values in _grouped(given)}
    kept, is_kept = [], True
    for word in given:
        is_kept = word.partition("=")[0] not in dropped if word.startswith("--") else is_kept
        kept += [word] * is_kept
    # A size of 1 is Megatron's default, except for the experts' tensor parallelism.
    sizes = ("tensor-model", "pipeline-model", "context", "expert-model")
    has = {f"--{kind}-parallel-size": ["1"] for kind in sizes} | before
    add = [w for flag, values in own.items() if has.get(flag) != values for w in (flag, *values)]
    whole = [*kept, *(word for flag, values in own.items() for word in (flag, *values))]
    return Changes(whole, add, [flag for flag in before if flag in dropped and flag not in own])
