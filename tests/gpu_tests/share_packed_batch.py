"""Send a packed batch to a tensor-parallel peer as each kind of stage, patched and stock."""

import inspect
import itertools
import os

import torch

from megatron import hotpath

hotpath.install()

from megatron.core import parallel_state, utils  # noqa: E402

from megatron.hotpath.job.patches.batch import host_copies  # noqa: E402

torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
ROLES = ("is_pipeline_first_stage", "is_pipeline_last_stage", "mtp_on_this_rank", "middle")


def batch(known):
    ends = torch.tensor([[0, 4, 8, 8], [0, 8, 8, 8]], dtype=torch.int32)
    tokens = torch.arange(16).view(2, 8)
    loaded = {"tokens": tokens, "labels": tokens + 1, "position_ids": tokens + 2}
    loaded |= {"loss_mask": tokens / 2, "max_seqlen": ends[:, 1], "cu_seqlens": ends}
    loaded |= {"cu_seqlens_padded": ends * 2} if known else {}
    uploaded = {key: host_copies.upload(value, known) for key, value in loaded.items()}
    return {"cu_seqlens_padded": None, "attention_mask": None} | uploaded


def shared(function, role, context_ranks, known):
    result = function(
        batch(known) if rank == 0 else {},
        has_cu_seqlens=True,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=False,
        broadcast_src_rank=0,
        broadcast_group=parallel_state.get_tensor_model_parallel_group(),
        cp_size=context_ranks,
        tp_rank=rank,
        micro_batch_size=2,
        seq_length=8,
        pipeline_model_parallel_size=3,
        **{name: name == role for name in ROLES[:3]},
    )
    is_on_host = host_copies.on_host(result["cu_seqlens"]) is not None
    described = {
        key: value if value is None else (type(value), value.device, value.dtype, value.tolist())
        for key, value in result.items()
    }
    return described, is_on_host


for case in itertools.product(ROLES, (1, 2), (True, False)):
    patched, is_on_host = shared(utils.get_batch_on_this_tp_rank, *case)
    stock, _ = shared(inspect.unwrap(utils.get_batch_on_this_tp_rank), *case)
    assert patched == stock, (case, patched, stock)
    assert is_on_host or rank == 0
    print("the same", flush=True)
torch.distributed.destroy_process_group()
