"""Works out a pipeline's layers from its settings, and the changes to them that Megatron takes."""

from megatron.hotpath.formats.advice.names import Changes
from megatron.hotpath.formats.advice.setup import Setup

_ENDS = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_COUNTED_AS_LAYERS = (
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
_LAYERS_PER_CHUNK = "num_layers_per_virtual_pipeline_stage"
_CHUNKS = "virtual_pipeline_model_parallel_size"
_MOST_LAYERS = 10_000  # more on one stage means a damaged record


def laid_out_by_hand(setup: Setup) -> bool:
    return setup.has("pipeline_model_parallel_layout", "is_hybrid_model")


def layers_by_stage(setup: Setup) -> list[int]:
    """Return each stage's layers, counting the embedding and the loss if the job does."""
    first, last = (int(setup.number(each)) for each in _ENDS)
    left = int(setup.number("num_layers")) + sum(map(setup.has, _COUNTED_AS_LAYERS)) - first - last
    each = left // max(1, setup.stages - bool(first) - bool(last))
    return [first or each, *[each] * (setup.stages - 2), last or each]


def chunks_halve(setup: Setup) -> bool:
    """Return whether the layers divide, and the microbatches if the batch's size was recorded.

    The replay checks the microbatches of the steps themselves, before the change is advised.
    """
    divide = all(layers % (2 * setup.chunks) == 0 for layers in layers_by_stage(setup))
    return setup.stages > 1 and divide and setup.microbatches % setup.stages == 0


def twice_the_chunks(setup: Setup) -> Changes:
    if setup.has(_LAYERS_PER_CHUNK):  # Megatron-LM takes only one of the two flags
        return {_LAYERS_PER_CHUNK: setup.size(_LAYERS_PER_CHUNK) // 2}
    # Two stages cannot batch their transfers. Megatron-LM and verl see to that themselves.
    if setup.loop not in ("megatron_lm", "verl"):
        return {_CHUNKS: 2 * setup.chunks, "overlap_p2p_comm": True, "batch_p2p_comm": False}
    return {_CHUNKS: 2 * setup.chunks}


def what_chunks_need(setup: Setup) -> str:
    # Core's config turns a layout into an object, which the record may leave out.
    chunks = " and the loop can build a model chunk for each" if setup.loop == "core" else ""
    return f", if the job has no pipeline layout{chunks}"


def refuses_chunks(setup: Setup) -> list[str]:
    """Return the flag with which two stages cannot be interleaved, if the job may have it."""
    may = setup.loop == "megatron_lm" and (setup.stages, setup.chunks) == (2, 1)
    return ["--no-overlap-p2p-communication"] if may else []


def _real_layers(setup: Setup) -> list[int]:
    layers = layers_by_stage(setup)
    layers[0] -= setup.has(_COUNTED_AS_LAYERS[0])
    layers[-1] -= setup.has(_COUNTED_AS_LAYERS[1])
    return layers


def slow_stage_has_a_layer_to_spare(setup: Setup) -> bool:
    stage, layers = setup.slow_stage, _real_layers(setup)
    is_sane = 0 <= min(layers) <= max(layers) < _MOST_LAYERS
    return is_sane and stage is not None and stage < len(layers) and layers[stage] > 1


def or_in_the_layout(setup: Setup) -> str:
    names_it = "pipeline_model_parallel_layout" in one_layer_fewer(setup)
    return "" if names_it else ", or in the job's pipeline layout if it has one"


def one_layer_fewer(setup: Setup) -> Changes:
    """Take a layer off the slow stage, by its own flag if the rest divide, or else by a layout."""
    stage, layers = setup.slow_stage or 0, _real_layers(setup)
    end = {0: _ENDS[0], setup.stages - 1: _ENDS[1]}.get(stage)
    if not setup.known:
        return {end or "pipeline_model_parallel_layout": 1}
    takers = setup.stages - 1 - sum(setup.has(each) for each in _ENDS if each != end)
    if end and takers == 1 and setup.chunks == 1 and not setup.has(*_COUNTED_AS_LAYERS):
        return {end: layers[stage] - 1}
    layers[stage] -= 1
    layers[stage - 1 if stage else 1] += 1
    chunks = range(setup.chunks)
    parts = ["t" * ((count + chunk) // setup.chunks) for chunk in chunks for count in layers]
    layout = f"E{'|'.join(parts)}{'m' * int(setup.number('mtp_num_layers'))}L"
    replaced = [*_ENDS, *_COUNTED_AS_LAYERS]
    if setup.loop == "megatron_lm":
        replaced.append(_LAYERS_PER_CHUNK if setup.has(_LAYERS_PER_CHUNK) else _CHUNKS)
    return {"pipeline_model_parallel_layout": layout, **dict.fromkeys(replaced)}
