"""A user's script that, like upstream's, builds the transformer config for every microbatch."""

import os
import signal
import sys
import time

from megatron.core.transformer import TransformerConfig
from megatron.training import get_args, training
from megatron.training.arguments import core_transformer_config_from_args

from megatron.hotpath.gpt import pretraining, step
from tests.step_number import step as step_number

validate = TransformerConfig.__post_init__


def announce_and_validate(config):
    print("config built")
    validate(config)


def forward_step(loader, model):
    args = get_args()
    TransformerConfig.__post_init__ = announce_and_validate
    if os.environ.get("SIGNAL_IN_STEP") == f"{step_number()} rank {args.rank}":
        signal.raise_signal(signal.SIGTERM)
    if os.environ.get("CRASH_IN_STEP") == str(step_number()):
        raise MemoryError
    when = f"STEP_{step_number()}" if model.training else "EVALUATION"
    if minutes := os.environ.get(f"MINUTES_GONE_IN_{when}"):
        training._TRAIN_START_TIME = time.time() - 60 * float(minutes)
    if step_number() == 5:
        args.hidden_dropout = 0.25
    names = ("before", "after") if step_number() == 6 else ("after", "before")
    vars(args).pop(names[0], None)
    setattr(args, names[1], True)
    config = core_transformer_config_from_args(args)
    assert config.hidden_dropout == args.hidden_dropout
    config.hidden_dropout = None  # must not reach the next caller
    return step.forward_step(loader, model)


if __name__ == "__main__":
    print("started as", sys.argv[0], "beside", sys.path[0])
    pretraining.forward_step = forward_step
    pretraining.pretrain_gpt(time.time())
