"""Turns a job's validated `args` into those of a short run with the same peak on the GPU."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron.hotpath.job.monitors.verify.outputs import Redirection

# What a dry run cannot show: the name in `args`, and the reason.
_DATA_SIZED = "its shapes depend on the data"
_REFUSED = {
    "optimizer_cpu_offload": "it would really fill this machine's memory",
    "sequence_packing_scheduler": _DATA_SIZED,
    "use_varlen_dataset": _DATA_SIZED,
    "hybrid_context_parallel": _DATA_SIZED,
    "dynamic_context_parallel": _DATA_SIZED,
    "moe_use_upcycling": "it converts a real checkpoint. Plan the job that follows",
    "ckpt_convert_format": "it converts a checkpoint, and does not train",
    "perform_rl_step": "its rollouts depend on the model's output",
    "skip_train": "there is no step to run",
    "yaml_cfg": "its settings bypass the flags",
}
# These read data, write files, reach services or run beside the training.
_OFF = """
    data_path train_data_path valid_data_path test_data_path data_args_path per_split_data_args_path
    data_cache_path per_dataset_sequences_path dataloader_fast_cache_load fim_data
    dataloader_defer_npy_index_mmap full_validation multiple_validation_sets train_full_dataset
    start_eval_at_iter tensorboard_dir wandb_project log_progress log_energy log_straggler profile
    use_pytorch_profiler record_memory_history enable_ft_package run_workload_inspector_server
    check_weight_hash_across_dp_replicas_interval async_save
    use_persistent_ckpt_worker non_persistent_ckpt_type save_retain_interval save_params_interval
    save_wgrads_interval save_dgrads_interval save_activations_interval
    save_tokens_per_expert_interval exit_duration_in_mins exit_signal_handler iterations_to_skip
    exit_on_missing_checkpoint phase_transition_iterations rampup_batch_size
    step_batch_size_schedule distributed_timeout_seconds_after_init fake_process_group use_sharp
    sharp_enabled_group use_cpu_initialization test_mode
""".split()
_PACKED = "packed sequences are planned as one sequence of the full length in each sample"
# These are turned off too, and the user is told what that leaves out.
_OFF_WITH_A_WARNING = {
    "sft": _PACKED,
    "dataloader_inter_document_masking": _PACKED,
    "tp_comm_overlap": "--tp-comm-overlap is not simulated. An estimate of its buffers is in the "
    "allowance",
    "gpu_sniff_test_interval": "the memory of --gpu-sniff-test-interval is not in the peak",
    "nccl_ub": "--use-nccl-ub is not simulated. Its buffers are planned as ordinary ones",
}
_OFFLOADING = ("fine_grained_activation_offloading", "cpu_offloading_num_layers")
_OFFLOADS = (
    "activations are offloaded at once here. A real copy takes time, so more memory may be reserved"
)
_OVERLAP_BUFFERS = 12  # Transformer Engine has one for each product that it can overlap
_LEAST_MICROBATCHES = 3
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


class Refusal(Exception):
    """The job cannot be planned, and the message says why."""


class Run(NamedTuple):
    """What the real job's flags ask for, and how the dry run follows them."""

    steps: int
    global_batch: int | None
    microbatches: int
    loads_optimizer: bool
    packed: bool
    overlap_buffers: int
    warnings: list[str]


def before_validation(args: Any) -> list[str]:
    """Set the variable that Megatron asks for on older GPUs, which a job's own script would set."""
    splits = args.tensor_model_parallel_size > 1 or args.context_parallel_size > 1
    if not splits or _CONNECTIONS in os.environ or uses_fsdp(args):
        return []
    if torch.cuda.get_device_capability()[0] >= 10:
        return []
    os.environ[_CONNECTIONS] = "1"
    return [f"on this GPU, tensor and context parallelism need {_CONNECTIONS}=1 in the job"]


def uses_fsdp(args: Any) -> bool:
    return any(getattr(args, name, False) for name in ("use_megatron_fsdp", "use_torch_fsdp2"))


def group_size(args: Any) -> int:
    """Return how many microbatches pass one virtual stage before the next has its turn."""
    given = getattr(args, "microbatch_group_size_per_vp_stage", None)
    return int(given or args.pipeline_model_parallel_size)


def _is_packed(args: Any) -> bool:
    return bool(args.sft or getattr(args, "dataloader_inter_document_masking", False))


def _warnings(args: Any) -> list[str]:
    from megatron.training.checkpointing import checkpoint_exists

    texts = [text for name, text in _OFF_WITH_A_WARNING.items() if getattr(args, name, None)]
    if any(getattr(args, name, None) for name in _OFFLOADING):
        texts.append(_OFFLOADS)
    folders = args.load, args.pretrained_checkpoint
    if args.use_checkpoint_args and not any(map(checkpoint_exists, folders)):
        texts.append(
            "--use-checkpoint-args found no checkpoint here, so the flags alone give the model"
        )
    return texts


def _refuse_what_is_not_simulated(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise Refusal(f"--{name.replace('_', '-')} cannot be planned: {reason}")
    if args.num_experts and args.moe_token_dispatcher_type not in ("alltoall", "allgather"):
        raise Refusal(
            f"--moe-token-dispatcher-type {args.moe_token_dispatcher_type} cannot be planned: "
            "DeepEP and its kin are not simulated. Plan with alltoall, and add their buffers to "
            "--allowance-gib"
        )
    if max(getattr(args, f"{kind}gtp_weight_remat_size", 1) for kind in ("", "expert_")) > 1:
        raise Refusal("weights sharded beyond tensor parallelism (GTP) cannot be planned")
    if _is_packed(args) and args.micro_batch_size > 1 and args.pipeline_model_parallel_size > 1:
        raise Refusal("packed sequences need --micro-batch-size 1 with pipeline parallelism")
    if getattr(args, "fp8_dot_product_attention", False):
        raise Refusal("attention in fp8 cannot be planned: only its 16-bit kernels are simulated")


def _has_graphs(args: Any) -> bool:
    old = getattr(args, "enable_cuda_graph", False) or getattr(args, "external_cuda_graph", False)
    return bool(old) or getattr(args, "cuda_graph_impl", "none") != "none"


def _shortened(args: Any, batch: int, micro_batch: int) -> int:
    """Return a global batch with only as many microbatches as it takes to reach the peak."""
    samples, group = micro_batch * args.data_parallel_size, group_size(args)
    microbatches, left = divmod(batch, samples)
    # Megatron has yet to refuse a batch that does not divide. The others keep every microbatch.
    if left or _has_graphs(args) or getattr(args, "defer_embedding_wgrad_compute", False):
        return batch
    if args.virtual_pipeline_model_parallel_size:
        enough = 2 * max(group, args.pipeline_model_parallel_size) + microbatches % group
    else:
        enough = args.pipeline_model_parallel_size + _LEAST_MICROBATCHES - 1
    return min(microbatches, enough) * samples


def adapt(args: Any, scratch: Path) -> Run:
    _refuse_what_is_not_simulated(args)
    samples = args.micro_batch_size * args.data_parallel_size
    if scheduled := getattr(args, "step_batch_size_schedule", None):  # it may grow to any size
        args.global_batch_size = samples * group_size(args) * _LEAST_MICROBATCHES
    if args.sft:  # its samples can have a length of their own, and have no mask
        length = getattr(args, "max_seq_length_per_sample", None) or args.seq_length
        args.seq_length = args.encoder_seq_length = length
        args.max_position_embeddings = max(args.max_position_embeddings, length)
        args.create_attention_mask_in_dataloader = False
    warm_up = args.cuda_graph_warmup_steps if _has_graphs(args) else 0
    evaluates = args.eval_iters or getattr(args, "full_validation", False)
    tokens = args.seq_length * args.micro_batch_size // args.context_parallel_size
    run = Run(
        steps=2 + warm_up,
        global_batch=None if scheduled or args.rampup_batch_size else args.global_batch_size,
        microbatches=args.global_batch_size // samples,
        loads_optimizer=bool(args.load and not args.finetune and not args.no_load_optim),
        overlap_buffers=args.tp_comm_overlap * _OVERLAP_BUFFERS * tokens * args.hidden_size * 2,
        packed=_is_packed(args),
        warnings=_warnings(args),
    )

    for name in (*_OFF, *_OFF_WITH_A_WARNING):
        if value := getattr(args, name, None):
            empty = isinstance(value, bool) or name == "iterations_to_skip"
            setattr(args, name, type(value)() if empty else None)
    args.mock_data, args.num_workers, args.split = True, 0, "1,1,1"
    args.global_batch_size = _shortened(args, args.global_batch_size, args.micro_batch_size)
    if batch := getattr(args, "eval_global_batch_size", None):
        args.eval_global_batch_size = _shortened(args, batch, args.eval_micro_batch_size)
    # Evaluation and the save come before the last step, which then meets what they leave behind.
    args.eval_interval = args.save_interval = run.steps - 1
    args.eval_iters = 1 + warm_up if evaluates else 0
    if args.train_samples:
        args.train_samples = max(args.train_samples, (run.steps + 1) * args.global_batch_size)
    elif args.train_iters:
        args.train_iters = max(args.train_iters, run.steps + 1)
    Redirection(scratch).apply([args], resumed=True)
    return run
