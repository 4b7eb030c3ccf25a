"""Keeps the lengths of packed sequences on the host.

A script uploads `cu_seqlens` and `max_seqlen` with its batch, and at once reads them back: to merge
the samples, to size attention, and to find each document in multi-token prediction and, up to Core
0.19, in unfused RoPE. We remember what was uploaded, and run upstream's code on that copy.

The script and the model get the same tensors on the GPU as on stock. Lengths that the script has
changed, or has made on the GPU, are read from there as before.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Call, NotNeeded, Patch, Swap
from megatron.hotpath.job.patches.batch import host_copies, peer_lengths
from megatron.hotpath.job.patches.batch.peer_lengths import KEYS
from megatron.hotpath.job.step import frames


@contextlib.contextmanager
def _loading(call: Call) -> Iterator[None]:
    yield
    if type(call.result) is dict and "cu_seqlens" in call.result:
        for key in KEYS:
            host_copies.watch_upload(call.result.get(key))


def _gate(call: Call) -> contextlib.AbstractContextManager[None] | None:
    after_the_passes = call.args[0].state is call.module.RerunState.INITIAL_RUN
    return host_copies.checked_by_the_gate() if after_the_passes else None


def _flatten(original: Function) -> Function:
    def flatten_batch_for_packed_sequences(batch: dict[str, Any]) -> Any:
        known = {key: host_copies.on_host(batch[key]) for key in KEYS if batch.get(key) is not None}
        if "cu_seqlens" not in known or any(values is None for values in known.values()):
            return original(batch)
        flat = original(batch | known)
        batch.update(flat | {key: host_copies.upload(flat[key]) for key in known})
        return batch

    return flatten_batch_for_packed_sequences


def _rope(original: Function) -> Function:
    if not frames.mentions(original, "tolist"):
        raise NotNeeded("this Core's RoPE works on the lengths where they are")

    def _apply_rotary_pos_emb_thd(t: Any, cu_seqlens: Any, *args: Any, **kwargs: Any) -> Any:
        values = host_copies.on_host(cu_seqlens)
        return original(t, cu_seqlens if values is None else values, *args, **kwargs)

    return _apply_rotary_pos_emb_thd


class _KeptOnHost(torch.Tensor):
    """Indices that ignore `to`, and are uploaded only when they meet a tensor on the GPU.

    Core 0.21's roll moves the lengths to the GPU, and then branches on what it derives from them.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.to:
            return args[0]
        if not any(not isinstance(arg, cls) and getattr(arg, "is_cuda", False) for arg in args):
            return super().__torch_function__(func, types, args, kwargs)
        args = [
            host_copies.upload(arg.as_subclass(torch.Tensor), remember=False)
            if isinstance(arg, cls)
            else arg
            for arg in args
        ]
        return func(*args, **kwargs or {})


def _with_host_lengths(params: Any, kind: type[torch.Tensor]) -> Any:
    """Return a copy of `PackedSeqParams` with its query lengths on the host, if they are known."""
    names = [n for n in ("cu_seqlens_q", "cu_seqlens_q_padded") if getattr(params, n) is not None]
    changed = copy.copy(params)
    for name in names:
        if (values := host_copies.on_host(getattr(params, name))) is None:
            return params
        setattr(changed, name, values.as_subclass(kind))
    return changed


def _roll(original: Function) -> Function:
    kind = _KeptOnHost if frames.mentions(original, "index_select") else torch.Tensor

    def _roll_tensor_packed_seq(*args: Any, **kwargs: Any) -> Any:
        given = [_with_host_lengths(a, kind) if hasattr(a, "cu_seqlens_q") else a for a in args]
        return original(*given, **kwargs)

    return _roll_tensor_packed_seq


PATCH = Patch(
    name="packed-lengths",
    reason="The lengths of packed sequences are uploaded, and then read back many times.",
    swaps=(
        Swap("megatron.core.rerun_state_machine:RerunDataIterator.__next__", hook=_loading),
        Swap(
            "megatron.core.rerun_state_machine:RerunStateMachine.should_run_forward_backward",
            hook=_gate,
            needs=("RerunState",),
        ),
        Swap(
            "megatron.core.utils:get_batch_on_this_tp_rank",
            hook=peer_lengths.share,
            parameters=("batch", "broadcast_src_rank", "broadcast_group", "tp_rank", "cp_size"),
            optional=True,
            stands_for=(ITSELF,),
        ),
        # These run upstream's code on CPU tensors, which a fork's might not take.
        Swap(
            "megatron.core.utils:flatten_batch_for_packed_sequences",
            _flatten,
            optional=True,
            stands_for=(ITSELF, "_merge_cu_seqlens_across_micro_batch"),
        ),
        Swap(
            "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_thd",
            _rope,
            stands_for=(ITSELF, "_get_thd_freqs_on_this_cp_rank"),
        ),
        Swap(
            "megatron.core.transformer.multi_token_prediction:_roll_tensor_packed_seq",
            _roll,
            optional=True,
            stands_for=(ITSELF,),
        ),
    ),
    fixed_once_training=True,
    on_uninstall=host_copies.clear,
)
