"""Our script, with a warm-up pass in its set-up, or with a loop of its own around `train_step`."""

import os
import runpy

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.training import training

stock_setup = training.setup_model_and_optimizer


def setup_with_a_warm_up(*args, **kwargs):
    model, *rest = stock_setup(*args, **kwargs)
    tokens = torch.zeros(2, 64, dtype=torch.long)
    get_forward_backward_func()(
        forward_step_func=lambda _, chunk: (
            chunk(tokens, tokens, None, labels=tokens),
            lambda losses: (losses.mean(), {}),
        ),
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=64,
        micro_batch_size=2,
    )
    for chunk in model:
        chunk.finish_grad_sync()
    return model, *rest


def own_train(forward, model, optimizer, scheduler, data, config, *_, **_more):
    config.finalize_model_grads_func = training.finalize_model_grads
    config.no_sync_func = model[0].no_sync
    for step in range(6):
        training.get_args().curr_iteration = step
        schedule = get_forward_backward_func()
        training.train_step(forward, data, model, optimizer, scheduler, config, schedule, step)
    raise SystemExit


if os.environ["WAY"] == "warm-up":
    training.setup_model_and_optimizer = setup_with_a_warm_up
else:
    training.train = own_train
runpy.run_module("megatron.hotpath.gpt", run_name="__main__")
