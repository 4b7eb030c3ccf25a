"""examples/bridge_pretrain.py with a user's timer and region. CHANGES is JSON, by section."""

import json
import os
import runpy
import time

from megatron import hotpath
from tests import jobs

example = runpy.run_path(str(jobs.ROOT / "examples/bridge_pretrain.py"))

from megatron.bridge.training.callbacks import Callback  # noqa: E402


def forward_step(state, data_iterator, model, return_schedule_plan=False):
    state.timers("mine").start()
    with hotpath.region("my-region"):
        if os.environ["RANK"] == os.environ.get("SLOW_RANK") and model.training:
            time.sleep(0.25)
    state.timers("mine").stop()
    return example["forward_step"](state, data_iterator, model, return_schedule_plan)


config = example["small_gpt"]()
for section, values in json.loads(os.environ["CHANGES"]).items():
    vars(getattr(config, section)).update(values)


class PrintNorm(Callback):
    def on_train_step_end(self, context):
        print("norm in a callback:", json.dumps(context.grad_norm))


example["pretrain"](config, forward_step, [PrintNorm()] if os.environ.get("CALLBACK") else None)
