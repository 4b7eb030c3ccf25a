"""Our pretrain_gpt.py with one NaN after another, so that one job tests many plants.

PLANTS is a JSON list of [how, module, rank]. Each is planted in microbatch 2 of a step of its own,
from the step FIRST. Rank 0 keeps each verdict in verdicts.json, and training goes on as if Megatron
had not stopped. Only the last plant ends the job. "once" before `how` spares the rerun.
"""

import contextlib
import json
import math
import os
import re
from pathlib import Path

import msgspec
import torch

from megatron import hotpath
from megatron.hotpath import gpt
from tests.step_number import step as step_number

hotpath.install()

from megatron.core.rerun_state_machine import RerunState  # noqa: E402
from megatron.core.utils import unwrap_model  # noqa: E402
from megatron.training import training  # noqa: E402

from megatron.hotpath.gpt import pretraining  # noqa: E402
from megatron.hotpath.job.monitors.watchdog import patch as watchdog  # noqa: E402

RANK, FIRST = int(os.environ["RANK"]), int(os.environ.get("FIRST", 2))
plants, verdicts = json.loads(os.environ["PLANTS"]), []
train_step, forward_step = training.train_step, pretraining.forward_step
passes = {}  # by chunk, in this step
now = {"due": False, "once": False, "loss": False}


def find(chunks, path):
    """Return a module by a name that counts layers over all stages."""
    for chunk in map(unwrap_model, chunks):
        if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.?(.*)", path):
            for each in chunk.decoder.layers:
                if each.layer_number == int(layer[1]) + 1:
                    return each.get_submodule(layer[2])
        elif path in dict(chunk.named_modules()):
            return chunk.get_submodule(path)
    raise LookupError(path)


def on_first(value, change):
    return (change(value[0]), *value[1:]) if isinstance(value, tuple) else change(value)


def spoil_one(tensor, value=math.nan):
    """Only one element, so that a TP peer's is not the same."""
    addend = torch.zeros(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    addend[-1] = value
    return tensor + addend.view(tensor.shape)


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, tensor):
        return tensor.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient * math.nan


def hook_gradient(tensor):
    if tensor.requires_grad:
        tensor.register_hook(spoil_one)
    return tensor


def masked(logits):
    """Legal: no label is among the last ids, which only pad the vocabulary."""
    keep = torch.arange(logits.shape[-1], device=logits.device) < logits.shape[-1] - 1
    return logits.masked_fill(~keep, -math.inf)


CHANGES = {
    "forward": spoil_one,
    "inf": lambda tensor: spoil_one(tensor, math.inf),
    "backward": hook_gradient,
    "function": BadBackward.apply,
    # A root of zero is fine, and its slope is not.
    "root": lambda tensor: tensor + (tensor * 0).sqrt(),
}


def plant(undo, how, module):
    def changed(output):
        return on_first(output, CHANGES.get(how, spoil_one)) if now["due"] else output

    if how == "wrapped":
        forward = module.forward
        module.forward = lambda *args, **kwargs: changed(forward(*args, **kwargs))
        undo.callback(delattr, module, "forward")
    elif how == "weight":
        undo.callback(module.weight.data.copy_, module.weight.data.clone())
        module.weight.data[..., 0] = math.nan
    elif how == "weight_gradient":
        undo.enter_context(module.weight.register_hook(spoil_one))
    elif how == "huge_gradient":
        undo.enter_context(module.weight.register_hook(lambda gradient: spoil_one(gradient, 1e30)))
    elif how == "loss":
        now["loss"] = True
    else:
        undo.enter_context(module.register_forward_hook(lambda _, __, output: changed(output)))


def planting_forward(loader, model, *rest):
    done = passes[id(model)] = passes.get(id(model), 0) + 1
    run, microbatch = divmod(done - 1, training.get_num_microbatches())
    now["due"] = microbatch == 1 and not (run and now["once"])
    output, loss = forward_step(loader, model, *rest)
    if now["loss"] and now["due"]:
        return output, lambda per_token: loss(per_token * 0 / 0)
    return output, loss


def planting_step(forward, data, model, *args, **kwargs):
    if step_number() == 1 and os.environ.get("MASKED_LOGITS") == str(RANK):
        find(model, "output_layer").register_forward_hook(lambda _, __, out: on_first(out, masked))
    if step_number() < FIRST:
        return train_step(forward, data, model, *args, **kwargs)
    how, path, rank = plants.pop(0)
    passes.clear()
    now["once"], undo = how.startswith("once "), contextlib.ExitStack()
    if rank == RANK:
        plant(undo, how.removeprefix("once "), find(model, path))
    result = train_step(forward, data, model, *args, **kwargs)
    if not plants:
        return result
    undo.close()
    now["loss"] = False
    verdicts.append(msgspec.to_builtins(watchdog.current.heartbeat.nan))
    if RANK == 0:
        Path("verdicts.json").write_text(json.dumps(verdicts))
    watchdog.current.heartbeat.nan = None
    training.get_rerun_state_machine().state = RerunState.NOT_RUNNING_YET
    return train_step(forward, data, model, *args, **kwargs)


if __name__ == "__main__":
    training.train_step, pretraining.forward_step = planting_step, planting_forward
    gpt.main()
