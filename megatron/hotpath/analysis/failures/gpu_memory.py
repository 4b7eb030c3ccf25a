"""Says why a GPU ran out of memory: too large a job, growth, fragmentation, or another user."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from megatron.hotpath.analysis.failures import plan_command
from megatron.hotpath.analysis.failures.failure import Failure, GpuCause, GpuFigures
from megatron.hotpath.base.text import binary_size, counted
from megatron.hotpath.formats import advice, memory
from megatron.hotpath.formats.advice import rules, table
from megatron.hotpath.formats.advice.remedy import either
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.formats.memory import OutOfMemory
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.liveness.pulses import Job

if TYPE_CHECKING:
    from megatron.hotpath.analysis.failures.history import History

# Shares of the GPU. Every job has some memory in gaps, and some in CUDA's context and NCCL.
_MUCH_IN_GAPS, _MUCH_OUTSIDE = 0.05, 0.15
# A job that has never run a full step would have gone on to ask for more, so gaps prove less.
_MUCH_IN_GAPS_AT_FIRST = 0.15
_MOSTLY_AT_REST = 0.75  # then activations have too little room, however few they are
_LEAST_OUTSIDE_BYTES = 1 << 30
_FIRST_STEPS = 2  # by the end of these, a job has allocated all that an ordinary step needs
_BETWEEN_UPDATES = {
    Phase.OUTSIDE.key: "The loop's work between two updates needs more than training leaves free.",
    Phase.OFFLOAD.key: "The model or the optimizer does not fit beside what ran between updates.",
}

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"(\d+(?:\.\d+)?) ({'|'.join(_UNITS)})"
_TORCHS_MESSAGE = re.compile(r"torch\.(cuda\.)?OutOfMemoryError: CUDA out of memory")
_IN_THE_MESSAGE = (
    rf"Tried to allocate {_SIZE}",
    rf"total capacity of {_SIZE}",
    rf"{_SIZE} is free",
    rf"{_SIZE} is allocated by PyTorch",
    rf"{_SIZE} is reserved by PyTorch but unallocated",
)


def is_torchs_message(text: str) -> bool:
    return bool(_TORCHS_MESSAGE.match(text))


def explain(failure: Failure, job: Job) -> Failure:
    # Imported here, since numpy takes longer to import than a plain `status` takes to run.
    from megatron.hotpath.analysis.failures import history

    assert failure.rank is not None
    heartbeat, past = job.heartbeats[failure.rank], history.read(job, failure.rank)
    assert heartbeat.failure is not None
    state = heartbeat.failure.gpu or _from_the_message(heartbeat.failure.text)
    if state is None:
        unknown = "The GPU's state was not recorded. See what `nvidia-smi` shows on that node."
        return replace(failure, advice=unknown, memory=GpuFigures(None))

    cause = _cause(state, past, heartbeat.steps_done)
    setup = replace(past.setup, on_gpu=True)
    if setup.other_loop:  # `hotpath plan` cannot run it, even if it takes Megatron-LM's flags
        state = msgspec.structs.replace(state, launch=None)
    if state.launch and not setup.known:  # the job ended before its first step
        setup = Setup.of_flags(state.launch.flags)
    why, what = _diagnosis(cause, state, past, failure, heartbeat.steps_done, setup)
    asked = _request(state) if state.asked else failure.evidence.partition("\n")[0].rstrip(".")
    command = plan_command.for_job(state, job.world_size)
    if state.launch:
        what += f" {plan_command.introduction(state.launch, cause)}\n{command}"
    elif (
        heartbeat.failure.gpu is None and past.start and Setup.of(past.start).loop == "megatron_lm"
    ):
        what += f" {plan_command.without_flags(state, job.world_size)}"
    return replace(
        failure,
        evidence=f"{asked}. {_use(state)} {why}",
        advice=what,
        module=state.module or None,
        command=command,
        memory=GpuFigures(
            cause,
            state.asked,
            state.held,
            state.reserved,
            _outside(state),
            state.free,
            state.total,
            past.gpu.bytes_per_step if past.gpu else None,
        ),
    )


def _from_the_message(text: str) -> OutOfMemory | None:
    """Return the figures in torch's own message, for a rank that had no observer."""
    found = [match for pattern in _IN_THE_MESSAGE if (match := re.search(pattern, text))]
    if len(found) < len(_IN_THE_MESSAGE):
        return None
    asked, total, free, held, unused = (round(float(m[1]) * _UNITS[m[2]]) for m in found)
    state = OutOfMemory(total, held, held + unused, free, asked)
    if pools := re.search(rf"{_SIZE} allocated in private pools", text):
        state.in_private_pools = min(unused, round(float(pools[1]) * _UNITS[pools[2]]))
    return state


def _outside(state: OutOfMemory) -> int | None:
    return None if state.free is None else max(0, state.total - state.free - state.reserved)


def _in_gaps(state: OutOfMemory) -> int:
    return max(0, state.reserved - state.held - state.in_private_pools)


def _is_much_outside(state: OutOfMemory) -> bool:
    return (_outside(state) or 0) >= max(_MUCH_OUTSIDE * state.total, _LEAST_OUTSIDE_BYTES)


def _cause(state: OutOfMemory, past: "History", steps_done: int) -> GpuCause:
    """Return the largest of the causes without which the request would have fitted."""
    outside, gaps = _outside(state) or 0, _in_gaps(state)
    room = state.free or 0
    if state.allowed:  # then it does not matter what others hold, unless they leave less than that
        outside *= room < state.allowed - state.reserved
        room = min(room, max(0, state.allowed - state.reserved))
    lacking = (state.asked or 0) - room
    grown = past.gpu.grown_bytes if past.gpu else 0
    sizes: dict[GpuCause, float] = {}
    if grown and grown + gaps >= lacking:
        sizes["growth"] = grown
    if state.asked is None:
        is_large = grown >= _MUCH_IN_GAPS * state.total and grown > outside
        return "growth" if is_large else "outside_torch"
    much = _MUCH_IN_GAPS if steps_done >= _FIRST_STEPS else _MUCH_IN_GAPS_AT_FIRST
    if gaps >= max(lacking, much * (state.allowed or state.total)):
        sizes["fragmentation"] = gaps
    if _is_much_outside(state) and outside + gaps >= lacking and outside:
        sizes["outside_torch"] = outside
    return max(sizes, key=lambda cause: sizes[cause], default="too_large")


def _request(state: OutOfMemory) -> str:
    text = f"It asked for {binary_size(state.asked or 0)}"
    if state.operation:
        text += f" in {state.operation}"
    if state.module:
        joint = ", which follows" if state.module_is_before else " of" if state.operation else " in"
        text += f"{joint} {state.module}"
    return text


def _use(state: OutOfMemory) -> str:
    text = (
        f"Of the GPU's {binary_size(state.total)}, tensors held {binary_size(state.held)}, and "
        f"torch had reserved {binary_size(state.reserved)}"
    )
    if state.in_private_pools:
        text += f", with {binary_size(state.in_private_pools)} kept for CUDA graphs or other pools"
    if state.free is not None:
        text += (
            f"; {binary_size(_outside(state) or 0)} was in use outside torch's allocator, and "
            f"{binary_size(state.free)} was free"
        )
    if state.allowed:
        text += f". The job's memory fraction allows torch only {binary_size(state.allowed)}"
    return f"{text}."


def _diagnosis(
    cause: GpuCause,
    state: OutOfMemory,
    past: "History",
    failure: Failure,
    steps_done: int,
    setup: Setup,
) -> tuple[str, str]:
    """Return the sentence that names the cause, and the advice for it."""
    expand = "" if state.expandable else table.EXPANDABLE_SEGMENTS.worded(setup)
    if cause == "growth" and past.gpu:
        return f"Memory grew {past.gpu.words}.", advice.FIND_GPU_LEAK
    if cause == "fragmentation":
        why = (
            f"Memory is fragmented: {binary_size(_in_gaps(state))} of what torch reserved was "
            "unused, but in no piece that was large enough."
        )
        if state.expandable:
            return why, (
                "Expandable segments are on already, so leave more memory free. Blocks that are "
                "cached for one stream cannot serve another."
            )
        return why, f"To close the gaps, {expand}." if expand else "Leave more memory free."
    if cause == "outside_torch":
        return _outside_torch(state)
    why, what = _too_large(state, failure, steps_done, setup)
    if state.allowed and (state.free or 0) >= (state.asked or 0):
        what = f"Raise the memory fraction, since the GPU itself had room. If it must stay: {what}"
    if _in_gaps(state) >= _MUCH_IN_GAPS * state.total and expand:
        gaps = binary_size(_in_gaps(state))
        what += f" Up to {gaps} in gaps can be won back: {expand}."
    return why, what


def _outside_torch(state: OutOfMemory) -> tuple[str, str]:
    if _is_much_outside(state):
        return "Much of the GPU is held by something other than torch's allocator.", (
            "Run `nvidia-smi` on that node, and look for a process left from another job, or for "
            "other ranks on this GPU. If this rank is alone there, suspect NCCL's buffers, which "
            "grow with the number of process groups, or a library with its own allocator."
        )
    why = "The request was not torch's, so it could not use the memory that torch has cached."
    if _in_gaps(state) >= _MUCH_IN_GAPS * state.total:
        return why, (
            "Leave room for CUDA, cuBLAS and NCCL: call "
            "`torch.cuda.set_per_process_memory_fraction(0.9)` at the start of your script."
        )
    if state.free is not None and state.free >= _MUCH_OUTSIDE * state.total:
        return "The request was not torch's, and its size is not known.", (
            "The GPU was far from full, so look for one very large request at that line, or one "
            "for pinned host memory or for another GPU."
        )
    return why, "The job leaves too little for CUDA, cuBLAS and NCCL, so make it a few GiB smaller."


def _too_large(
    state: OutOfMemory, failure: Failure, steps_done: int, setup: Setup
) -> tuple[str, str]:
    kinds = "tensor" if rules.local_layers(setup) else "tensor or context"
    split = f"use more {kinds} parallelism"
    fewer_activations = either(setup, table.SMALLER_MICROBATCH, table.RECOMPUTATION, split)
    spread = table.DISTRIBUTED_OPTIMIZER.worded(setup) or "use more GPUs"
    less_state = f"use more tensor or pipeline parallelism, or {spread}"
    if (state.asked or 0) > state.total:
        why = "That one request is larger than the GPU."
    elif failure.phase in _BETWEEN_UPDATES:
        return _BETWEEN_UPDATES[failure.phase], (
            "Give less of the GPU to what runs between updates, such as a rollout engine's cache, "
            f"or move the optimizer off the GPU meanwhile. Or hold less: {less_state}."
        )
    elif failure.phase == Phase.EVALUATION.key and setup.other_loop:
        return "A forward-only pass needs more than the job leaves free.", (
            f"Give the forward-only passes smaller microbatches, or free memory: {less_state}."
        )
    elif failure.phase == memory.LOADING:
        why = "The model fits, but loading the checkpoint needs more."
    elif failure.phase == Phase.CHECKPOINT.key:
        why = "Saving a checkpoint needs more than the job leaves free."
    elif failure.phase == Phase.EVALUATION.key:
        why = "Evaluation needs more than the job leaves free."
    elif steps_done < _FIRST_STEPS:
        why = "The job is too large for this GPU from the start."
    else:
        why = (
            f"The job is too large for this GPU in this step, after {counted(steps_done, 'step')} "
            "that fitted. No steady growth was recorded."
        )
        return why, (
            "Look for what differs in this step, such as longer sequences, more tokens for this "
            f"rank's experts, or a callback. Or leave room for it: {fewer_activations}."
        )
    if failure.phase == Phase.EVALUATION.key:
        return why, f"Evaluate with smaller microbatches, or free memory: {less_state}."
    less = f"Hold less of the model and the optimizer's state on each GPU: {less_state}."
    if failure.phase not in (Phase.FORWARD.key, Phase.BACKWARD.key, Phase.DATA.key):
        return why, f"{less} Smaller microbatches and recomputation do not help here."
    if state.at_rest:
        why += f" It held {binary_size(state.at_rest)} before the step began."
    if state.at_rest >= _MOSTLY_AT_REST * state.total:
        return why, f"{less} Or, for a smaller gain, {fewer_activations}."
    return why, f"Hold fewer activations: {fewer_activations}."
