"""The loop in which own_cost.py measures us: step_cases.py's medium model, on Megatron Core alone.

    python -m megatron.hotpath.run core_loop.py WARM_UP STEPS [LIBRARY]

After the warm-up, it calls the library's `next_step` as each step begins. At the end, it prints the
CPU time of Python's other threads over that of the rest of the process.
"""

import ctypes
import sys
import threading
import time

import torch
from megatron.core import distributed, optimizer, parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

LENGTH, VOCABULARY, SAMPLES, MICROBATCHES = 512, 32768, 2, 2


def other_threads_seconds() -> float:
    # The threads that Python did not start, such as autograd's, are not daemons of this class.
    ours = (t for t in threading.enumerate() if t.daemon and type(t) is threading.Thread)
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident or 0)) for t in ours)


def forward(tokens: torch.Tensor, model: torch.nn.Module) -> tuple[torch.Tensor, object]:
    return model(tokens, None, None, labels=tokens), lambda losses: (losses.mean(), {})


def main(warm_up: int, steps: int, library: str = "") -> None:
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(1)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(
        num_layers=24,
        hidden_size=1024,
        num_attention_heads=16,
        finalize_model_grads_func=distributed.finalize_model_grads,
        **precision,
    )
    layers = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    gpt = GPTModel(config, layers, VOCABULARY, LENGTH, position_embedding_type="rope").cuda()
    sharing = distributed.DistributedDataParallelConfig(
        overlap_grad_reduce=True, use_distributed_optimizer=True, check_for_nan_in_grad=True
    )
    model = distributed.DistributedDataParallel(config, sharing, Float16Module(config, gpt))
    config.no_sync_func = model.no_sync
    adam = optimizer.get_megatron_optimizer(
        optimizer.OptimizerConfig(lr=1e-4, use_distributed_optimizer=True, **precision), [model]
    )
    tokens = torch.zeros(SAMPLES, LENGTH, dtype=torch.long, device="cuda")
    for step in range(-warm_up, steps):
        if step == 0:
            began, others_began = time.process_time(), other_threads_seconds()
        if library and step >= -1:
            ctypes.CDLL(library).next_step()
        model.zero_grad_buffer()
        adam.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=tokens,
            model=[model],
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=SAMPLES,
        )
        adam.step()
    others = other_threads_seconds() - others_began
    print("other threads:", others / (time.process_time() - began - others))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
