"""Our script, which notes our frames above each of Megatron's calls, and fails in step 6."""

import itertools
import json
import sys
import time
from pathlib import Path

from megatron import hotpath

hotpath.install()

from megatron.hotpath.gpt import pretraining, step  # noqa: E402
from tests.step_number import step as step_number  # noqa: E402

OURS = ("megatron.hotpath.job", "megatron.hotpath.engine")
found = {}  # for each of Megatron's functions, the longest run of our frames that called it


def outwards(frame):
    while frame := frame.f_back:
        if not (module := frame.f_globals.get("__name__", "")).startswith("torch.utils._context"):
            yield f"{module}:{frame.f_code.co_name}"


def note(frame, event, arg):
    module = frame.f_globals.get("__name__", "")
    if event == "call" and module.startswith(("megatron.core", "megatron.training")):
        ours = list(itertools.takewhile(lambda name: name.startswith(OURS), outwards(frame)))
        name = frame.f_code.co_name
        found[name] = max(found.get(name, []), ours, key=len)


def forward_step(loader, model):
    if model.training and step_number() == 3:
        sys.setprofile(note)
    if model.training and step_number() == 6:
        sys.setprofile(None)
        Path("wrappers.json").write_text(json.dumps(found))
        raise LookupError("planted")
    return step.forward_step(loader, model)


pretraining.forward_step = forward_step
pretraining.pretrain_gpt(time.time())
