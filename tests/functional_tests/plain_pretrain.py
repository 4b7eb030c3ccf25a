"""A user's script for Core 0.21. It knows nothing of hotpath, and imports Megatron first."""

from megatron.core.enums import ModelType

# isort: split
import itertools

import torch
from megatron.training import argument_utils, arguments, global_vars, pretrain


def batches(sizes, vp_stage=None):
    shape = (args.micro_batch_size, args.seq_length + 1)
    return itertools.repeat(torch.randint(args.vocab_size, shape)), None, None


def mean_loss(per_token):
    loss = per_token.float().mean()
    return loss, {"lm loss": loss.detach().view(1)}


def forward_step(loader, model):
    text = next(loader).cuda()
    positions = torch.arange(args.seq_length, device="cuda").expand(len(text), -1)
    return model(text[:, :-1], positions, None, labels=text[:, 1:]), mean_loss


args = arguments.parse_and_validate_args(args_defaults={"dataloader_type": "external"})
model = argument_utils.gpt_config_from_args(args)
config = argument_utils.pretrain_cfg_container_from_args(args, model)
global_vars.set_run_config(config)
pretrain(config, batches, ModelType.encoder_or_decoder, forward_step)
