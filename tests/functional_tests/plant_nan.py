"""Our pretrain_gpt.py with a NaN planted in it, and a look at the weights when it ends.

PLANT is "loss", "bucket" or "graph", the rank, the step, and "once" or "always" (on the rerun too).
SPIKE is a rank whose loss counts as a spike in that step.
"""

import json
import math
import os
from pathlib import Path

import torch

from megatron import hotpath
from megatron.hotpath import gpt
from tests.step_number import step as step_number

hotpath.install()

from megatron.training import training  # noqa: E402

where, rank, step, how_often = os.environ["PLANT"].split()
models, planted, factors = [], [], []
train_step = training.train_step


def poison(tensor):
    due = os.environ["RANK"] == rank and step_number() == int(step)
    if due and (how_often == "always" or not planted):
        planted.append(True)
        return tensor * math.nan
    return tensor


def planting_step(forward, data, model, *args, **kwargs):
    if not models:
        models.append(model[0])
        if where == "loss":
            model[0].register_forward_hook(lambda module, inputs, output: poison(output))
        elif where == "graph":  # a replay runs no hook, so the captured kernels read the poison
            factors.append(torch.ones((), device="cuda"))
            model[0].register_forward_hook(lambda module, inputs, output: output * factors[0])
        else:
            weights = dict(model[0].named_parameters())
            name = next(name for name in weights if name.endswith("0.mlp.linear_fc1.weight"))
            weights[name].register_hook(poison)
    if os.environ.get("SPIKE") == os.environ["RANK"] and step_number() == int(step):
        machine = training.get_rerun_state_machine()
        machine.large_value_counts["loss"], machine.max_values["loss"] = 100, 0.01
    for factor in factors:
        factor.fill_(poison(1.0))
    return train_step(forward, data, model, *args, **kwargs)


if __name__ == "__main__":
    training.train_step = planting_step
    try:
        gpt.main()
    finally:
        finite = all(bool(weight.isfinite().all()) for weight in models[0].parameters())
        Path(f"finite-{os.environ['RANK']}.json").write_text(json.dumps(finite))
