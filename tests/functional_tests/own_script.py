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


def announce_configs(frame, event, arg):
    """Not a wrapper, for which the patch would step aside."""
    if event == "call" and frame.f_code is TransformerConfig.__post_init__.__code__:
        print("config built")


def forward_step(loader, model):
    args = get_args()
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
    sys.setprofile(announce_configs)
    config = core_transformer_config_from_args(args)
    sys.setprofile(None)
    assert "mine" not in config.recompute_modules
    config.recompute_modules.append("mine")
    assert config.hidden_dropout == args.hidden_dropout
    config.hidden_dropout = None  # must not reach the next caller
    return step.forward_step(loader, model)


if __name__ == "__main__":
    print("started as", sys.argv[0], "beside", sys.path[0])
    pretraining.forward_step = forward_step
    pretraining.pretrain_gpt(time.time())
