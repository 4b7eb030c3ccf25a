"""A user's script that, like upstream's, builds the transformer config for every microbatch."""

import os
import signal
import sys
import time

from megatron.core.transformer import TransformerConfig
from megatron.training import get_args, training
from megatron.training.arguments import core_transformer_config_from_args

from megatron.hotpath.gpt import pretraining, step

validate = TransformerConfig.__post_init__


def announce_and_validate(config):
    print("config built")
    validate(config)


def forward_step(loader, model):
    args = get_args()
    TransformerConfig.__post_init__ = announce_and_validate
    if os.environ.get("SIGNAL_IN_STEP") == f"{args.curr_iteration + 1} rank {args.rank}":
        signal.raise_signal(signal.SIGTERM)
    if os.environ.get("CRASH_IN_STEP") == str(args.curr_iteration + 1):
        raise MemoryError
    when = f"STEP_{args.curr_iteration + 1}" if model.training else "EVALUATION"
    if minutes := os.environ.get(f"MINUTES_GONE_IN_{when}"):
        training._TRAIN_START_TIME = time.time() - 60 * float(minutes)
    if args.curr_iteration == 4:
        args.hidden_dropout = 0.25
    config = core_transformer_config_from_args(args)
    assert config.hidden_dropout == args.hidden_dropout
    config.hidden_dropout = None  # must not reach the next caller
    return step.forward_step(loader, model)


if __name__ == "__main__":
    print("started as", sys.argv[0], "beside", sys.path[0])
    pretraining.forward_step = forward_step
    pretraining.pretrain_gpt(time.time())
