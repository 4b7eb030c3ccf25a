"""pretrain_gpt.py with the faults that PLANTS names, as JSON: {name: [ranks]}."""

import json
import os
import time
from unittest import mock

from megatron import hotpath

hotpath.install()

import torch  # noqa: E402

from megatron.hotpath.gpt import main, pretraining  # noqa: E402
from tests.step_number import step  # noqa: E402

RANK = int(os.environ["RANK"])
PLANTS = {name for name, ranks in json.loads(os.environ["PLANTS"]).items() if RANK in ranks}
FROM_STEP = 5
INDEX_SECONDS, WRITE_SECONDS, TOKEN_SECONDS, SLOW_RANK_SECONDS = 17, 1.0, 0.0005, 0.3
BAD_ID = 50_000


def slowly(function, seconds):
    def slow(*args, **kwargs):
        time.sleep(seconds)
        return function(*args, **kwargs)

    return slow


def padded(rows, length):
    return torch.nn.functional.pad(rows, (0, length)).cumsum(0).sin()


with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"):  # the CPU mode turns it off
    padded = torch.compile(padded, backend="aot_eager", dynamic=False)


def leaning(gating):
    """From FROM_STEP the router comes to prefer the first half of the experts."""

    def scores(hidden):
        logits = gating(hidden)
        lean = torch.zeros(logits.shape[-1], device=logits.device)
        lean[: len(lean) // 2] = 0.1 * max(0, step() - FROM_STEP)
        return logits + lean

    return scores


def plant_in(model):
    for module in model.modules():
        if "hot_experts" in PLANTS and hasattr(module, "gating"):
            module.gating = leaning(module.gating)
        if "hot_experts" in PLANTS and hasattr(module, "local_experts"):  # as on a GPU: no core
            module.register_forward_pre_hook(lambda _, x: time.sleep(len(x[0]) * TOKEN_SECONDS))


def forward_step(loader, model, *rest, _original=pretraining.forward_step, **options):
    if not hasattr(model, "planted"):
        model.planted = plant_in(model)
    if "recompile" in PLANTS and model.training:
        torch._dynamo.config.recompile_limit = 99
        rows = torch.ones(8, device="cpu", requires_grad=True)
        padded(rows, max(step(), FROM_STEP - 1)).sum().backward()
    if "slow_rank" in PLANTS:
        time.sleep(SLOW_RANK_SECONDS)
    return _original(loader, model, *rest, **options)


def build_datasets(sizes, vp_stage=None, _original=pretraining.build_datasets):
    if "slow_index" in PLANTS:
        time.sleep(INDEX_SECONDS)
    return _original(sizes, vp_stage)


def plant_in_the_data():
    from megatron.core.datasets.gpt_dataset import GPTDataset

    def get_item(*args, _original=GPTDataset.__getitem__):
        sample = {name: value.clone() for name, value in _original(*args).items()}
        if "padding" in PLANTS:  # a pad id that no embedding has, which the loss leaves out
            sample["tokens"][-4:], sample["labels"][-5:], sample["loss_mask"][-5:] = BAD_ID, -100, 0
        if "bad_ids" in PLANTS and step() >= FROM_STEP:
            sample["tokens"][7] = BAD_ID
        return sample

    GPTDataset.__getitem__ = get_item


if "slow_disk" in PLANTS:  # the worker of an asynchronous save imports this file too
    os.fsync = slowly(os.fsync, float(os.environ.get("FSYNC_SECONDS", WRITE_SECONDS)))

if __name__ == "__main__":
    build_datasets.is_distributed = True
    pretraining.forward_step, pretraining.build_datasets = forward_step, build_datasets
    plant_in_the_data()
    if "slow_torch_save" in PLANTS:
        torch.serialization._save = slowly(torch.serialization._save, 1.5 * WRITE_SECONDS)
    main()
