"""Our `get_batch` on two context-parallel ranks. Attention over them needs a GPU; this does not."""

from argparse import Namespace

import torch

from megatron import hotpath

hotpath.install()

from megatron.core import parallel_state  # noqa: E402
from megatron.training.global_vars import set_args  # noqa: E402

from megatron.hotpath.gpt.batch import get_batch  # noqa: E402

torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel(context_parallel_size=2)
set_args(Namespace(tensor_model_parallel_size=1, context_parallel_size=2, mtp_num_layers=None))
loaded = {key: torch.arange(8)[None] for key in ("tokens", "position_ids", "labels", "loss_mask")}
batch = get_batch(iter([loaded | {"dataset_id": torch.zeros(1)}]), None)
assert batch["attention_mask"] is None and loaded["tokens"].shape == (1, 8)
print(batch["labels"].tolist())
torch.distributed.destroy_process_group()
