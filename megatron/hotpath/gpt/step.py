"""Run the forward step, and compute and check the loss."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import StragglerDetector, get_attr_wrapped_model
from megatron.training import get_args, get_timers

from megatron.hotpath.gpt.batch import get_batch
from megatron.hotpath.gpt.packing import packed_params

# The rerun state machine identifies a check in a checkpoint partly by its message. These messages
# are the same as in upstream's script, so either script can finish a rerun that the other began.
_FINITE_CHECKS = tuple(
    (test, f"found {kind} in local forward loss calculation")
    for kind, test in (("NaN", torch.isnan), ("Inf", torch.isinf))
)
_SPIKE_MESSAGE = "Spiky loss"
_SPIKE_FACTOR = 10  # for Cores that have no --spiky-loss-factor

_stragglers = StragglerDetector()  # a singleton, idle without --log-straggler


def _check(loss: torch.Tensor) -> None:
    args, machine = get_args(), get_rerun_state_machine()
    if args.check_for_nan_in_loss_and_grad:
        for test, message in _FINITE_CHECKS:
            machine.validate_result(loss, test, message)
    if args.check_for_spiky_loss:
        factor = getattr(args, "spiky_loss_factor", _SPIKE_FACTOR)
        spiky = functools.partial(machine.is_unexpectedly_large, threshold=factor, context="loss")
        machine.validate_result(loss, spiky, _SPIKE_MESSAGE, fatal=False)


def masked_loss(
    mask: torch.Tensor, per_token: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Return what the schedule expects: the summed loss, the token count, and a log entry."""
    weights = mask.flatten().float()
    total = (per_token.flatten().float() * weights).sum()
    tokens = weights.sum()
    _check(total)
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(
    loader: Iterator[dict[str, Any]], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    timer = get_timers()("batch-generator", log_level=2)
    timer.start()
    with _stragglers(bdata=True):
        batch = get_batch(loader, get_attr_wrapped_model(model, "vp_stage"))
    options = {"labels": batch["labels"], "loss_mask": batch["loss_mask"]}
    if batch["cu_seqlens"] is not None:
        options["packed_seq_params"] = packed_params(batch)
    timer.stop()

    # The schedule that overlaps expert communication takes a plan of the forward pass, and runs it.
    run = model.build_schedule_plan if return_schedule_plan else model
    inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
    with _stragglers:
        output = run(*inputs, **options)
    return output, functools.partial(masked_loss, batch["loss_mask"])
