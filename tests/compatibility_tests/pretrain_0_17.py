"""A script for Core 0.17, whose `pretrain` parses the flags itself."""

import functools

from megatron.core.enums import ModelType
from megatron.training import pretrain

from megatron.hotpath.gpt import datasets, model


def forward_step(loader, gpt):
    batch = {key: value.cuda() for key, value in next(loader).items()}
    inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
    return gpt(*inputs, labels=batch["labels"]), functools.partial(mean_loss, batch["loss_mask"])


def mean_loss(mask, per_token):
    loss = (per_token.float() * mask).mean()
    return loss, {"lm loss": loss.detach().view(1)}


if __name__ == "__main__":  # a save spawns a process, which imports this file
    pretrain(datasets.build_datasets, model.build_model, ModelType.encoder_or_decoder, forward_step)
