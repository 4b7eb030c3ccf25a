"""examples/bridge_pretrain.py with a user's timer and region. CHANGES is JSON, by section."""

import json
import math
import os
import runpy
import time

import torch

from megatron import hotpath
from tests import jobs

example = runpy.run_path(str(jobs.ROOT / "examples/bridge_pretrain.py"))

from megatron.bridge.training.callbacks import Callback  # noqa: E402
from megatron.bridge.training.mixed_precision import get_mixed_precision_config  # noqa: E402


def forward_step(state, data_iterator, model, return_schedule_plan=False):
    state.timers("mine").start()
    with hotpath.region("my-region"):
        if os.environ["RANK"] == os.environ.get("SLOW_RANK") and model.training:
            time.sleep(0.25)
    state.timers("mine").stop()
    output, loss = example["forward_step"](state, data_iterator, model, return_schedule_plan)
    return (output * factor if "NAN_IN_STEP" in os.environ else output), loss


config = example["small_gpt"]()
for section, values in json.loads(os.environ["CHANGES"]).items():
    if section == "mixed_precision":  # it is a recipe's name until then
        config.mixed_precision = get_mixed_precision_config(config.mixed_precision)
    vars(getattr(config, section) if section else config).update(values)


class PrintNorm(Callback):
    def on_train_step_end(self, context):
        print("norm in a callback:", json.dumps(context.grad_norm))


class PlantNan(Callback):
    """A replayed graph runs no Python, so its kernels read the NaN from a tensor."""

    def on_train_step_start(self, context):
        due = context.state.train_state.step + 1 == int(os.environ["NAN_IN_STEP"])
        factor.fill_(math.nan if due else 1)


callbacks = [PrintNorm()] if os.environ.get("CALLBACK") else None
if "NAN_IN_STEP" in os.environ:
    factor, callbacks = torch.ones((), device="cuda"), [PlantNan()]
example["pretrain"](config, forward_step, callbacks)
