"""The places where stock Megatron touches a file or waits for the GPU inside a step.

The in-job audit and `hotpath trace` both explain a stack from this table, so it imports no torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from megatron.hotpath.formats.advice import other_loops, table
from megatron.hotpath.formats.advice.remedy import Remedy, sentences
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.formats.frames import OUR_THREAD

Cause = Literal["file_io", "host_sync"]
Frame = tuple[str, str]  # file, function


@dataclass(frozen=True)
class KnownSite:
    cause: Cause
    files: tuple[str, ...]  # parts of a path; several where Megatron has moved the code
    functions: tuple[str, ...]
    purpose: str
    patch: str | None  # the patch that removes the call, if there is one
    otherwise: str = ""  # what to do where there is no patch
    direct: bool = False  # match only if the function makes the call itself, and not a callee
    # In a loop other than Megatron-LM's and Bridge's, these take the place of words with flags.
    purpose_elsewhere: str = ""
    advice_elsewhere: tuple[Remedy | str, ...] = ()

    def in_loop(self, loop: str) -> "KnownSite":
        """Return the site as it is in the loop that a start line names."""
        if not loop:
            return self
        site = replace(self, purpose=self.purpose_elsewhere or self.purpose)
        if self.patch in other_loops.IDLE_PATCHES:
            site = replace(site, patch=None, otherwise="No patch removes it in this loop.")
        advice = sentences(Setup(other_loop=loop), *self.advice_elsewhere)
        return replace(site, otherwise=advice or site.otherwise)

    @property
    def advice(self) -> str:
        if self.patch is None:
            return self.otherwise
        return (
            f"The `{self.patch}` patch removes it: start the job with "
            "`torchrun ... -m megatron.hotpath.run SCRIPT`, and see `hotpath patches`."
        )


_RERUN = ("rerun_state_machine.py",)
_TRAINING = ("training/training.py", "bridge/training/train.py")
_BRIDGE_UTILS = "bridge/training/utils/train_utils.py"
_OURS = "/".join(__name__.split(".")[:2]) + "/"
_ANY_JOB = Setup()  # a stack does not show the job's settings
_PADDING = ("No patch can remove that, but fixed sizes do.", table.PADDED_EXPERTS)
_FIXED_SIZES = sentences(_ANY_JOB, *_PADDING, table.RANK_CAPACITY, "docs/timing.md compares them.")
_ON_ITS_OWN_THREAD = "Nothing to do while it stays on its own thread."
_SAVES = (table.SAVE_LESS_OFTEN, table.ASYNC_SAVE)
_TRANSFERS = (table.PIPELINE_WAITS, "An interleaved pipeline does not batch them.")

SITES = (
    KnownSite(
        "file_io",
        _RERUN,
        ("_get_validation_call_info",),
        "Megatron's NaN check looks up its caller's source file, then discards the answer.",
        "call-info",
    ),
    KnownSite(
        "file_io",
        ("core/utils.py",),
        ("_nvtx_range_get_func_path",),
        "Megatron looks up the caller's source file to name an NVTX range, on every push and pop.",
        "nvtx-names",
    ),
    KnownSite(
        "file_io",
        ("training/arguments.py", "training/argument_utils.py"),
        ("core_transformer_config_from_args",),
        "The transformer config is rebuilt for every microbatch, which rereads its YAML files.",
        "config-cache",
    ),
    KnownSite(
        "file_io",
        ("event_file_writer.py", "record_writer.py"),
        ("_run", "run", "write", "flush"),
        "TensorBoard's writer appends the logged scalars to its event file.",
        None,
        f"{_ON_ITS_OWN_THREAD} For fewer writes, {table.FEWER_SCALARS.worded(_ANY_JOB)}.",
        advice_elsewhere=(_ON_ITS_OWN_THREAD,),
    ),
    KnownSite(
        "file_io",
        (_OURS,),
        (OUR_THREAD, "_write_steps"),  # a trace of hotpath 0.1 has only `_write_steps`
        "hotpath writes its step record and heartbeats.",
        None,
        "Nothing to do: hotpath does that on its own threads.",
    ),
    KnownSite(
        "file_io",
        ("datasets/indexed_dataset.py",),
        ("read",),
        "With --no-mmap-bin-files, Megatron opens the dataset again for every document.",
        None,
        "Drop that flag, unless this filesystem is slow to map: `hotpath storage` measures both.",
        purpose_elsewhere="Core opens a dataset that it does not map again for every document.",
        advice_elsewhere=(
            "Use BlendedMegatronDatasetConfig.mmap_bin_files=True, unless this filesystem is slow "
            "to map: `hotpath storage` measures both.",
        ),
    ),
    KnownSite(
        "file_io",
        ("training/checkpointing.py",),
        ("save_checkpoint",),
        "Megatron is saving a checkpoint.",
        None,
        sentences(_ANY_JOB, *_SAVES),
        advice_elsewhere=_SAVES,
    ),
    KnownSite(
        "host_sync",
        ("async_utils.py", "async_ckpt/core.py"),
        ("sync_all_async_calls", "maybe_finalize_async_calls", "maybe_finalize_async_save"),
        "While an --async-save is pending, the ranks agree in every step whether it has finished.",
        None,
        "It ends with the save. Faster storage shortens that.",
        purpose_elsewhere="The ranks agree whether a save in the background has finished.",
    ),
    KnownSite(
        "host_sync",
        _RERUN,
        ("should_run_forward_backward",),
        "Before the optimizer step, the ranks agree that no check has failed.",
        None,
        "One read here is needed, and stays: it keeps a NaN from reaching the weights.",
    ),
    KnownSite(
        "host_sync",
        _RERUN,
        ("validate_result",),
        "Megatron's NaN and Inf checks read each loss and gradient norm back from the GPU.",
        "deferred-checks",
    ),
    KnownSite(
        "host_sync",
        ("param_and_grad_buffer.py",),
        ("check_grads",),
        "Each gradient bucket is checked for NaN and Inf before its reduction may start.",
        "deferred-checks",
    ),
    KnownSite(
        "host_sync",
        ("clip_grads.py",),
        ("get_grad_norm_fp32", "clip_grad_by_total_norm_fp32"),
        "The gradient norm is read back from the GPU to work out the clipping factor.",
        "grad-norm",
    ),
    KnownSite(
        "host_sync",
        ("training/utils.py", "utils/common_utils.py", _BRIDGE_UTILS),
        ("logical_and_across_model_parallel_group", "reduce_max_stat_across_model_parallel_group"),
        "A Python number goes to the GPU and back to be agreed across the model-parallel group.",
        "step-tail",
    ),
    KnownSite(
        "host_sync",
        _TRAINING,
        ("_get_samples_seen_in_iteration",),
        "From Core 0.20, the last pipeline stage tells the others how many samples it saw.",
        "step-tail",
    ),
    KnownSite(
        "host_sync",
        _TRAINING,
        ("train",),
        "The loss scale is read back from the GPU after every step, for the log.",
        "step-tail",
        direct=True,
    ),
    KnownSite(
        "host_sync",
        (*_TRAINING, _BRIDGE_UTILS),
        ("training_log",),
        "The loss is read back from the GPU for the log and for TensorBoard.",
        "late-logging",
    ),
    KnownSite(
        "host_sync",
        ("core/timers.py",),
        ("start", "stop"),
        "Megatron's timers wait for the GPU at every start and stop.",
        "timers",
    ),
    KnownSite(
        "host_sync",
        _TRAINING,
        ("checkpoint_and_decide_exit",),
        "With --exit-duration-in-mins, the ranks agree after every step whether time is up.",
        "time-limit",
        direct=True,
    ),
    KnownSite(
        "host_sync",
        ("dist_signal_handler.py", "utils/sig_utils.py"),
        ("signals_received",),
        "With --exit-signal-handler, the ranks' signal flags are read after every step.",
        "exit-signal",
        purpose_elsewhere="The ranks' signal flags are read back from the GPU.",
    ),
    KnownSite(
        "host_sync",
        ("training/utils.py", "utils/common_utils.py", _BRIDGE_UTILS),
        ("calc_params_l2_norm",),
        "With --log-params-norm, the parameter norm is read back from the GPU for the log.",
        "logged-norms",
        purpose_elsewhere="The parameter norm is read back from the GPU.",
    ),
    KnownSite(
        "host_sync",
        ("clip_grads.py",),
        ("count_zeros_fp32",),
        "With --log-num-zeros-in-grad, the count is read back from the GPU for the log.",
        "logged-norms",
        purpose_elsewhere="The count of zeros in the gradients is read back from the GPU.",
    ),
    KnownSite(
        "host_sync",
        ("p2p_communication.py",),
        ("_communicate",),
        "Megatron waits for the GPU after each batched transfer between pipeline stages.",
        None,
        sentences(_ANY_JOB, *_TRANSFERS),
        advice_elsewhere=_TRANSFERS,
    ),
    KnownSite(
        "host_sync",
        ("moe/token_dispatcher.py",),
        ("_maybe_dtoh_and_synchronize",),
        "The all-to-all dispatcher reads how many tokens go to each expert, to size its buffers, "
        "once for each expert layer and microbatch.",
        None,
        _FIXED_SIZES,
        advice_elsewhere=_PADDING,
    ),
    KnownSite(
        "host_sync",
        ("moe/token_dispatcher.py",),
        ("dispatch_postprocess",),
        "The all-gather dispatcher reads how many tokens go to each expert, to size its buffers, "
        "once for each expert layer and microbatch (twice without the `gathered-probs` patch).",
        None,
        _FIXED_SIZES,
        advice_elsewhere=_PADDING,
        direct=True,
    ),
    KnownSite(
        "host_sync",
        ("moe/fused_a2a.py",),
        ("fused_dispatch", "hybrid_ep_dispatch"),
        "The flex dispatcher waits to learn how many tokens arrive, to size its buffers.",
        None,
        _FIXED_SIZES,
        advice_elsewhere=_PADDING,
    ),
    KnownSite(
        "host_sync",
        ("moe/paged_stash.py",),
        ("check_moe_overflow",),
        "With --moe-expert-rank-capacity-factor, the ranks agree whether a buffer overflowed.",
        None,
        "Nothing to do: these reads replace one in each expert layer and microbatch.",
        purpose_elsewhere="The ranks agree whether an expert buffer of fixed size overflowed.",
    ),
    KnownSite(
        "host_sync",
        ("moe/moe_utils.py",),
        ("sinkhorn",),
        "Sinkhorn routing reads its error after each iteration, to decide whether to stop.",
        None,
        "Only another kind of load balancing avoids that, and it changes the loss.",
    ),
)


def explain(stack: Sequence[Frame], cause: Cause, loop: str = "") -> KnownSite | None:
    """Return the innermost known site in a stack, or None. The stack is given outermost first.

    One function can be behind both causes (`validate_result` stats a file and waits for the GPU),
    so the caller says which it saw. Paths may be absolute, or shortened as the profiler does.
    `loop` is as in a start line.
    """
    direct, patched = True, False
    for file, function in reversed(stack):
        name = function.rpartition(".")[2]  # `co_qualname` is as good as `co_name`
        for site in SITES:
            if (
                site.cause == cause
                and name in site.functions
                and (direct or not site.direct)
                and not (patched and site.patch)
                and any(f"/{part}" in f"/{file}" for part in site.files)
                # Another loop may have a training/training.py of its own.
                and not (loop and site.files == _TRAINING)
            ):
                return site.in_loop(loop)
        if file.endswith(".py") and "/torch/" not in f"/{file}":  # torch only passes a call on
            direct = False
        # A call that comes from inside a patch is not one that the patch would remove.
        patched |= _OURS in file
    return None
