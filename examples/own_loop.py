"""A training loop of one's own on Megatron Core. It trains a tiny GPT on random tokens.

    torchrun --nproc-per-node 2 -m megatron.hotpath.run examples/own_loop.py --hotpath-dir runs/own

With no GPU, add --hotpath-device cpu. See docs/loops.md.
"""

import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from megatron import hotpath

STEPS, MICROBATCHES, SAMPLES, LENGTH, VOCABULARY = 20, 4, 2, 64, 256


def batches() -> Iterator[torch.Tensor]:
    source = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        yield torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1), generator=source)


def mean_loss(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return losses.mean(), losses.detach().mean()


def forward(data: Iterator[torch.Tensor], model: torch.nn.Module) -> tuple[torch.Tensor, Callable]:
    tokens = next(data).cuda(non_blocking=True)
    positions = torch.arange(LENGTH, device=tokens.device).expand(SAMPLES, -1)
    return model(tokens[:, :-1], positions, None, labels=tokens[:, 1:].contiguous()), mean_loss


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel()
    torch.manual_seed(1)
    model_parallel_cuda_manual_seed(1)

    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [model])
    data = batches()
    tokens = dist.get_world_size() * MICROBATCHES * SAMPLES * LENGTH

    for number in range(1, STEPS + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        with hotpath.step(number, tokens):  # optional: the step is found without it
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=data,
                model=[model],
                num_microbatches=MICROBATCHES,
                seq_length=LENGTH,
                micro_batch_size=SAMPLES,
            )
            optimizer.step()
        if dist.get_rank() == 0 and number % 5 == 0:
            print(f"step {number}: loss {torch.stack(losses).mean():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
