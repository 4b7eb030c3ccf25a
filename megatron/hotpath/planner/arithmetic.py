"""Counts what a layout holds, recomputes and sends, from the model's sizes alone.

The memory here is rough, and only decides which layouts are worth a dry run.
"""

from typing import NamedTuple

from megatron.hotpath.planner.messages import Layout, Model
from megatron.hotpath.planner.results import Counts

_WIDTH = 2  # bytes in an activation or a weight
_GRADIENT, _OPTIMIZER = 4, 12  # bytes for each parameter
_LOSS = 6  # bytes for each logit: its own, and a copy in float32
# A byte weighs as many FLOPs as a GPU does while it sends one, to the nearest power of ten.
FLOPS_PER_BYTE_WITHIN, FLOPS_PER_BYTE_BETWEEN = 1_000, 10_000


class Cluster(NamedTuple):
    gpus: int
    gpus_per_node: int
    global_batch: int


class Estimate(NamedTuple):
    state: float  # parameters, gradients and optimizer
    activations: float


def layers_by_stage(model: Model, layout: Layout) -> list[int]:
    if layout.ends is None:
        return [model.layers // layout.pipeline] * layout.pipeline
    middle = layout.pipeline - 2
    each = (model.layers - sum(layout.ends)) // max(middle, 1)
    return [layout.ends[0], *[each] * middle, layout.ends[1]]


class Arithmetic:
    """Every layer is taken as the model's average of its dense and expert layers."""

    def __init__(self, model: Model, layout: Layout, cluster: Cluster) -> None:
        self._model, self._layout, self._cluster = model, layout, cluster
        self._replicas = cluster.gpus // (layout.tensor * layout.pipeline)
        self._expert_replicas = cluster.gpus // (layout.expert * layout.pipeline)
        samples = layout.micro_batch * self._replicas // layout.context
        self._microbatches = cluster.global_batch // samples
        self._tokens = layout.micro_batch * model.sequence / layout.context  # in a microbatch
        self._sparse = model.expert_layers / model.layers
        routed = model.experts_per_token * model.expert_ffn
        self._dense_ffn = (1 - self._sparse) * model.ffn + self._sparse * model.shared_expert_ffn
        self._active_ffn = self._dense_ffn + self._sparse * routed
        self._matrices = 3 if model.gated else 2
        self._layers = layers_by_stage(model, layout)
        self._layers[-1] += model.mtp_layers

    def _parameters(self, stage: int) -> tuple[float, float]:
        """Return one GPU's parameters outside the experts, and those in them."""
        model, layout, layers = self._model, self._layout, self._layers[stage]
        ffn = self._matrices * model.hidden
        ends = (stage == 0) + (stage == layout.pipeline - 1)
        embeddings = (min(ends, 1) if model.tied else ends) * model.vocabulary * model.hidden
        dense = layers * (model.attention_parameters + ffn * self._dense_ffn) + embeddings
        experts = layers * self._sparse * model.experts * ffn * model.expert_ffn
        return dense / layout.tensor, experts / layout.expert

    def _activations(self, stage: int) -> float:
        model, layout, layers = self._model, self._layout, self._layers[stage]
        attention = 3 * model.hidden + 2 * model.query_width + model.key_value_width
        routed = 2 * self._sparse * model.experts_per_token * model.hidden
        whole = attention + model.hidden + self._matrices * self._active_ffn + routed
        kept = {"none": whole, "selective": attention + routed, "full": model.hidden}
        after = layout.pipeline - stage - 1
        passes: float = min(after + 1, self._microbatches)
        if layout.chunks > 1:
            chunks = 2 * after + (layout.chunks - 1) * layout.pipeline + 1
            passes = min(chunks / layout.chunks, self._microbatches)
        per_token = _WIDTH * (passes * layers * kept[layout.recompute] + whole)
        per_token += 0 if after else _LOSS * model.vocabulary * (1 + model.mtp_layers)
        return per_token * self._tokens / layout.tensor

    def memory(self, stage: int) -> Estimate:
        dense, experts = self._parameters(stage)
        state = (dense + experts) * (_WIDTH + _GRADIENT)
        state += _OPTIMIZER * (dense / self._replicas + experts / self._expert_replicas)
        return Estimate(state, self._activations(stage))

    def _split(self, sent: float, size: int, stride: int, ring: bool = True) -> tuple[float, float]:
        """Split what a GPU sends to its group into bytes within and between nodes."""
        local = min(max(self._cluster.gpus_per_node // stride, 1), size)
        if local == size:
            return sent, 0
        outside = 1 / local if ring else (size - local) / (size - 1)
        return sent * (1 - outside), sent * outside

    def _traffic(self) -> list[tuple[float, float]]:
        """Return the bytes of each kind of parallelism, on the stage with the most layers."""
        model, layout = self._model, self._layout
        tensor, context, expert = layout.tensor, layout.context, layout.expert
        stage = self._layers.index(max(self._layers))
        tokens, again = self._tokens * self._microbatches, layout.recompute == "full"
        per_layer = tokens * self._layers[stage] * _WIDTH
        # Attention and a dense MLP each gather and scatter in both passes, and gather once more.
        blocks = 2 - self._sparse * (not model.shared_expert_ffn)
        gathers = blocks * (5 + 2 * again) + (blocks - 1) * 2 * (layout.recompute == "selective")
        keys = (3 + again) * (context - 1) * per_layer * model.key_value_width / tensor
        routed = (4 + 2 * again) * self._sparse * model.experts_per_token * per_layer / tensor
        between_stages = 2 * layout.chunks * tokens * model.hidden * _WIDTH / tensor
        dense, experts = (size * (_WIDTH + _GRADIENT) for size in self._parameters(stage))
        stages, replicas, expert_replicas = layout.pipeline, self._replicas, self._expert_replicas
        return [
            self._split(gathers * per_layer * model.hidden * (1 - 1 / tensor), tensor, 1),
            self._split(keys, context, tensor),
            self._split(routed * model.hidden * (1 - 1 / expert), expert, 1, ring=False),
            self._split(between_stages * (stages > 1), stages, self._cluster.gpus // stages),
            self._split(dense * (1 - 1 / replicas), replicas, tensor),
            self._split(experts * (1 - 1 / expert_replicas), expert_replicas, expert),
        ]

    def counts(self) -> Counts:
        model, layout = self._model, self._layout
        # A forward pass's FLOPs for each token. The backward pass has twice as many.
        mlp = 2 * self._matrices * model.hidden
        layer = 2 * (model.attention_parameters + model.sequence * model.query_width)
        layer_and_mlp = layer + mlp * self._active_ffn
        work = [count * layer_and_mlp for count in self._layers]
        work[-1] += 2 * model.hidden * model.vocabulary * (1 + model.mtp_layers)
        again = {
            "none": 0,
            "selective": mlp * (1 - self._sparse) * model.ffn,
            "full": layer_and_mlp,
        }[layout.recompute]
        recomputed = again * model.layers / (3 * sum(work))
        # The pipeline fills and drains, and all stages keep the pace of the busiest.
        filling = (layout.pipeline - 1) / (layout.chunks * self._microbatches)
        bubble = max(work) * layout.pipeline / sum(work) - 1 + filling
        within, between = map(sum, zip(*self._traffic(), strict=True))
        flops = 3 * sum(work) * self._cluster.global_batch * model.sequence / self._cluster.gpus
        sending = (within * FLOPS_PER_BYTE_WITHIN + between * FLOPS_PER_BYTE_BETWEEN) / flops
        cost = bubble + recomputed + sending
        return Counts(bubble, recomputed, round(within), round(between), cost)
