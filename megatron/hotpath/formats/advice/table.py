"""Every flag that we advise: the change, the jobs that it applies to, and what it conflicts with.

The variables that we advise taking away are in `variables`.
"""

from collections.abc import Callable

from megatron.hotpath.formats.advice import rules, stages
from megatron.hotpath.formats.advice.names import Changes
from megatron.hotpath.formats.advice.remedy import Remedy
from megatron.hotpath.formats.advice.rules import equals, experts, fsdp, has, on_gpu, over
from megatron.hotpath.formats.advice.setup import Setup

_NO_ROOM_FOR_GRAPHS = (
    "CUDA graphs would help, but they take GPU memory, and this job has none to spare."
)
_REFUSE_GRAPHS = [
    *(has("cuda_graph_impl"), rules.shapes_vary, rules.offloads, fsdp),
    has("moe_shortcut_connection", "enable_mhc_connections", "delay_wgrad_compute"),
    over("gtp_weight_remat_size", 1),
]


def _times(factor: int, setting: str) -> Callable[[Setup], Changes]:
    return lambda setup: {setting: factor * setup.size(setting)}


# Communication.
OVERLAP = Remedy(
    "overlap the data-parallel transfers with {set}",
    rules.overlaps,
    applies=[rules.shares_gradients],
    conflicts=[fsdp, rules.refuses_overlap, rules.lacks_cores_ddp],
    unchecked="if they are off, and the optimizer is distributed, use {set}",
    proviso=rules.what_overlap_needs,
)
_RAISE_THE_BATCH = (
    "raise {names}, if the training recipe allows it, for more microbatches in a step"
)
LARGER_BATCH = Remedy(
    _RAISE_THE_BATCH,
    _times(2, "global_batch_size"),
    conflicts=[rules.batch_varies],
    unchecked=_RAISE_THE_BATCH,
    unrecorded=_RAISE_THE_BATCH,
    plain=_RAISE_THE_BATCH.format(names="the batch's size"),
)
NCCL_LOG = Remedy(
    "check the network: with {set}, NCCL prints which links it uses",
    {"NCCL_DEBUG": "INFO"},
    applies=[on_gpu],
    conflicts=[lambda setup: str(setup.get("NCCL_DEBUG")).upper() in ("INFO", "TRACE")],
    unchecked="on GPUs, {set} prints which links NCCL uses",
)

# A host that is slower than its GPU.
WHOLE_GRAPH = Remedy(
    "capture the whole iteration in a CUDA graph with {set}",
    rules.graph_of_the_iteration,
    applies=[on_gpu],
    conflicts=[*_REFUSE_GRAPHS, experts, rules.checks_refuse_a_graph, rules.stages_wait_in_a_graph],
    takes="gpu",
    no_room=_NO_ROOM_FOR_GRAPHS,
    unchecked="a dense model with no packed sequences can use {set} (from Core 0.18, or from 0.21 "
    "with a pipeline)",
)
LAYER_GRAPHS = Remedy(
    "capture the layers in CUDA graphs with {set}",
    rules.graphs_of_layers,
    conflicts=[
        *(*_REFUSE_GRAPHS, WHOLE_GRAPH.fits, rules.old_engine, rules.recomputes_dropout),
        *(rules.local_layers, equals("recompute_granularity", "full")),
    ],
    takes="gpu",
    no_room=_NO_ROOM_FOR_GRAPHS,
    unchecked="with experts and Transformer Engine, {set} graphs only the attention",
)
LARGER_MICROBATCH = Remedy(
    "a larger {names} gives each kernel more work",
    _times(2, "micro_batch_size"),
    applies=[rules.batches_halve],
    conflicts=[rules.one_packed_sample_only, rules.batch_varies],
    takes="activations",
    unchecked="if memory allows, a larger {names} gives each kernel more work",
    unrecorded="if a step has several microbatches, a larger {names} gives each kernel more work",
    plain="if a step has several microbatches, fewer and larger ones give each kernel more work",
)

# GPU memory.
EXPANDABLE_SEGMENTS = Remedy(
    "add {set} to the environment",
    rules.expandable_segments,
    applies=[on_gpu],
    conflicts=[rules.expandable, rules.cudas_allocator, has("nccl_ub")],
    unchecked="add {set} to the environment, if it is not there (Transformer Engine's CUDA graphs "
    "then need NCCL_GRAPH_REGISTER=0)",
    proviso=lambda setup: ", unless a rollout engine on the same GPUs refuses that",
)
SMALLER_MICROBATCH = Remedy(
    "use a smaller {names}",
    {"micro_batch_size": 1},
    applies=[over("micro_batch_size", 1)],
    unchecked="use smaller microbatches",
    unrecorded="use a smaller {names} if a microbatch has several samples",
    plain="use smaller microbatches if they have several samples",
)
RECOMPUTATION = Remedy(
    "recompute the layers with {set}",
    {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    conflicts=[
        *(equals("recompute_granularity", "full"), rules.layer_graphs, rules.offloads),
        has("overlap_moe_expert_parallel_comm", "moe_layer_recompute", "moe_shortcut_connection"),
    ],
    drops=rules.overrides_recomputation,
    unchecked="recompute more",
)
DISTRIBUTED_OPTIMIZER = Remedy(
    "spread the optimizer's state over several data-parallel ranks with {set}",
    {"use_distributed_optimizer": True},
    conflicts=[fsdp, rules.other_optimizer, has("freeze_all_layers"), rules.lacks_cores_ddp],
    unchecked="use a distributed optimizer on more GPUs",
    proviso=lambda setup: rules.what_distributing_needs(setup) if setup.known else "",
)
KEEP_THE_CACHE = Remedy(
    "use {set}",
    {"empty_unused_memory_level": 0},
    applies=[has("empty_unused_memory_level")],
    unchecked="leave {names} at 0",
)

# Pipelines.
VIRTUAL_STAGES = Remedy(
    "use more virtual stages, with {set}",
    stages.twice_the_chunks,
    applies=[stages.chunks_halve],
    conflicts=[stages.laid_out_by_hand, rules.batch_varies],
    drops=stages.refuses_chunks,
    takes="gpu",
    no_room="The GPUs have no room for more virtual stages.",
    unchecked="use more virtual stages, if they divide each stage's layers",
    proviso=stages.what_chunks_need,
)
FEWER_LAYERS = Remedy(
    "give that stage fewer layers with {names}",
    stages.one_layer_fewer,
    applies=[stages.slow_stage_has_a_layer_to_spare],
    conflicts=[stages.laid_out_by_hand],
    unchecked="give that stage fewer layers with {names}",
    proviso=stages.or_in_the_layout,
)
PIPELINE_WAITS = Remedy(
    "{set} removes that, but has not run on real GPUs",
    {"patch pipeline-waits": "applied"},
    applies=[lambda setup: setup.stages > 1, equals("patch pipeline-waits", "disabled")],
    unchecked="{set} removes that, but has not run on real GPUs",
)

# Experts.
BALANCING_LOSS = Remedy(
    "balance the experts with {set}, which adds to the loss",
    rules.balancing_loss,
    applies=[experts],
    conflicts=[rules.has_balancing_loss, rules.routes_by_another_rule],
    unchecked="if the job has experts and no balancing loss, add {set}",
)
EXPERT_BIAS = Remedy(
    "in a new training run, {set} balances the experts with no loss term",
    {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
    applies=[experts],
    conflicts=[has("moe_router_enable_expert_bias"), rules.routes_by_another_rule],
)
MORE_BALANCING = Remedy(
    "raise {names}, which changes what the model learns",
    lambda setup: {"moe_aux_loss_coeff": 2 * setup.number("moe_aux_loss_coeff", 0.01)},
    applies=[experts, rules.has_balancing_loss],
)
FASTER_BIAS = Remedy(
    "raise {names}, so that the router's bias balances the experts sooner",
    lambda setup: {
        "moe_router_bias_update_rate": setup.number("moe_router_bias_update_rate") * 2 or 1e-3
    },
    applies=[experts, has("moe_router_enable_expert_bias")],
)
EXPERT_CAPACITY = Remedy(
    "limit each expert's tokens with {set}, which drops the rest and so changes the loss",
    {"moe_expert_capacity_factor": 1.25},
    applies=[experts],
    conflicts=[
        has("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor"),
        rules.routes_by_another_rule,
    ],
)
PADDED_EXPERTS = Remedy(
    "use {set}, which drops each expert's tokens over its capacity and so changes the loss",
    {
        "moe_token_dispatcher_type": "alltoall",
        "moe_expert_capacity_factor": 1.0,
        "moe_pad_expert_input_to_capacity": True,
    },
    applies=[experts],
    conflicts=[*EXPERT_CAPACITY.conflicts, has("batch_invariant_mode")],
    unchecked="unless the router uses Sinkhorn or quantiles, {set} drops each expert's tokens over "
    "its capacity, which changes the loss, and computes on padding",
    proviso=lambda setup: ". It needs the same number of tokens in every rank's microbatch",
)
RANK_CAPACITY = Remedy(
    "use {set}, which repeats a step that overflows",
    {
        "moe_token_dispatcher_type": "flex",
        "moe_flex_dispatcher_backend": "hybridep",
        "moe_grouped_gemm": True,
        "use_transformer_engine_op_fuser": True,
        "moe_expert_rank_capacity_factor": 1.5,
    },
    # Only a job that uses HybridEP is known to have it.
    applies=[
        *(equals("moe_token_dispatcher_type", "flex"), lambda setup: setup.core >= (0, 18)),
        equals("moe_flex_dispatcher_backend", "hybridep"),
    ],
    conflicts=EXPERT_CAPACITY.conflicts,
    unchecked="from Core 0.18, with HybridEP installed, {set} waits only at the end of the "
    "backward pass, and repeats a step that overflows",
)

# Precision.
BF16 = Remedy(
    "use {set}, since bf16 needs no loss scale",
    rules.bf16,
    applies=[has("fp16")],
    conflicts=[rules.before_ampere, has("fp16_lm_cross_entropy")],
    proviso=rules.what_bf16_needs,
)
LOWER_LOSS_SCALE = Remedy(
    lambda setup: (
        "start from a lower loss scale, with {set}"
        + (
            ", in a `MixedPrecisionConfig` and not a recipe's name"
            if setup.loop == "bridge"
            else ""
        )
    ),
    {"initial_loss_scale": 65536},
    applies=[has("fp16"), over("initial_loss_scale", 65536)],
    conflicts=[has("loss_scale")],
    unrecorded="if Core's optimizer scales the loss, start lower, as with {set}",
)
DYNAMIC_LOSS_SCALE = Remedy(
    "leave out {unset}, so that the loss scale can adapt",
    {"loss_scale": None},
    applies=[has("fp16"), has("loss_scale")],
)
LONGER_SCALE_WINDOW = Remedy(
    "if it goes up and down, raise {names}",
    _times(2, "loss_scale_window"),
    applies=[has("fp16")],
    conflicts=[has("loss_scale")],
    unrecorded="if Core's optimizer scales the loss, and the scale goes up and down, raise {names}",
)

# Start-up and errors.
GPU_INITIALIZATION = Remedy(
    "leave out {unset}: the GPU makes the weights faster, though from other random numbers",
    {"use_cpu_initialization": None},
    applies=[on_gpu, has("use_cpu_initialization")],
    conflicts=[fsdp, has("lazy_mpu_init")],
)
TRUE_LINE = Remedy(
    "run again with {set} for the true line",
    {"CUDA_LAUNCH_BLOCKING": "1"},
    applies=[on_gpu],
    conflicts=[has("cuda_graph_impl")],
    unchecked="unless it is set, run again with {set} for the true line",
)

# Data. A path is never recorded, so the words about the cache must be true with or without one.
MORE_WORKERS = Remedy(
    "raise {names}",
    _times(2, "num_workers"),
    takes="host",
    no_room="The host has no memory for more loader workers.",
    unchecked="raise {names}",
    plain="if the loader has workers, give it more",
)
FEWER_WORKERS = Remedy(
    "lower {names}",
    {"num_workers": 1},
    applies=[over("num_workers", 1)],
    unchecked="use fewer loader workers",
    unrecorded="lower {names} if it is above 1",
    plain="use fewer loader workers if there are several",
)
SHARED_CACHE = Remedy(
    "point {names} at a folder that every node can read",
    {"path_to_cache": "index-cache"},
    conflicts=[has("mock_data", "mock", "sft")],
    unchecked="point {names} at a folder that every node can read",
)
BUILDER_THREADS = Remedy(
    "for a blend of many datasets, build their indices in parallel with {set}",
    {"num_dataset_builder_threads": 4},
    applies=[equals("num_dataset_builder_threads", 1)],
    conflicts=SHARED_CACHE.conflicts,
)

# Saves, logs and garbage.
SAVE_LESS_OFTEN = Remedy(
    "use a longer {names}",
    _times(2, "save_interval"),
    applies=[has("save_interval")],
    unchecked="use a longer {names}",
    unrecorded="use a longer {names}",
    plain="save less often",
)
ASYNC_SAVE = Remedy(
    lambda setup: (
        "install nvidia-resiliency-ext 0.6 or later if it is missing, and save in the background "
        "with {set}"
        if setup.core >= (0, 20)
        else "save in the background with {set}"
    ),
    rules.background_saves,
    applies=[on_gpu],
    conflicts=[has("async_save"), equals("ckpt_format", "torch", "torch_dcp", "fsdp_dtensor")],
    restates=["async_strategy"],  # Megatron overwrites its default while the saves are synchronous
    takes="host",
    no_room="The host has no memory for the copy that an asynchronous save keeps.",
    unchecked="a job on GPUs that does not yet save in the background can add {set} (from Core "
    "0.17 that needs nvidia-resiliency-ext 0.6)",
    # Of the other loops, only ms-swift has the option.
    unrecorded="if it is off, {set} writes Megatron's checkpoint in the background, though not the "
    "safetensors. It does not work with FSDP or --save_total_limit",
)
LOG_LESS_OFTEN = Remedy("raise {names}", _times(10, "log_interval"), unchecked="raise {names}")
FEWER_SCALARS = Remedy(
    "raise {names}", _times(10, "tensorboard_log_interval"), unchecked="raise {names}"
)
STEADY_GC = Remedy(
    "add {set}, so that collections are short, and all ranks make them together",
    {"patch steady-gc": "applied"},
    conflicts=[equals("patch steady-gc", "skipped", "not needed")],
    unchecked="if it is off, add {set}, so that collections are short, and all ranks make them "
    "together",
)
MANUAL_GC = Remedy(
    "use {set}, so that all ranks collect in the same step",
    {"manual_gc": True, "manual_gc_interval": 100},
    conflicts=[has("manual_gc"), equals("patch steady-gc", "applied"), STEADY_GC.fits],
    unchecked="without hotpath, use {set}",
    unrecorded="if it is off, use {set}, so that all ranks collect in the same step",
    plain="if the loop does not do so yet, call gc.disable() once, and gc.collect() on all ranks "
    "every 100 steps, so that they pause together",
)
