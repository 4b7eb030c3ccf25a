"""Turns a NaN's origin into a rank, a place, evidence and advice.

The job's log and the `failure` of `status` and `report` all take their words from here.
"""

from typing import NamedTuple

from megatron.hotpath.base.text import name_numbers
from megatron.hotpath.formats.nan import LOSS_FUNCTION, MODEL_INPUT, Birth, Origin, Parameters
from megatron.hotpath.formats.phases import Phase

RESUME_TO_TELL = (
    "Resume from the last checkpoint: if the same step fails again, suspect its data or the "
    "learning rate, and otherwise a GPU."
)
_MOST_SAMPLES = 16


class Account(NamedTuple):
    rank: int | None  # None if the evidence leaves several suspects
    phase: str | None
    where: str | None
    module: str | None
    evidence: str
    advice: str


def of(origin: Origin) -> Account:
    birth, ranks = origin.birth, origin.ranks
    is_proven = origin.shown_by in ("rerun", "weights")
    rank = ranks[0] if ranks and (is_proven or not ranks[1:]) else None
    phase = where = module = None
    if birth:
        phase = (Phase.BACKWARD if birth.backward else Phase.FORWARD).key
        where = birth.parameter or birth.module
        module = None if birth.module in (LOSS_FUNCTION, MODEL_INPUT) else birth.module
    elif origin.shown_by == "loss":
        phase = Phase.FORWARD.key
    elif origin.parameters.names:
        phase = None if origin.shown_by == "weights" else Phase.BACKWARD.key
        where = origin.parameters.names[0]
        module = where.rpartition(".")[0] or None
    sentences = [
        _birth(birth) if birth else _first_run(origin),
        _other_ranks(origin, is_proven),
        _samples(origin),
        _rerun(origin),
    ]
    evidence = " ".join(filter(None, sentences))
    return Account(rank, phase, where, module, evidence, _advice(origin))


def _birth(birth: Birth) -> str:
    name, value = birth.module, birth.value
    after = f", after {birth.after} had returned" if birth.after else ""
    if name == MODEL_INPUT:
        return f"The script gave the model a tensor that already held {value}."
    if name == LOSS_FUNCTION:
        if birth.backward:
            return f"The loss was finite, but the loss function's gradient held {value}."
        return f"The model's output was finite, but the loss function made {value} of it."
    text = {
        "output": f"The output of {name} was the first to hold {value}.",
        "inside": f"The first {value} came from the code of {name} itself{after}.",
        "gradient": f"In backward, the gradient of {name} was the first to hold {value}.",
        "weight": f"{birth.parameter} already held {value} when the step began.",
        "weight_gradient": f"The gradient of {birth.parameter} was the first to hold {value}.",
    }.get(birth.what, f"The first {value} was in {name}.")
    if birth.local_name:
        text += (
            " Layers count from 0 over the whole model; on its own pipeline stage, this module is "
            f"{birth.local_name}."
        )
    return text


def _first_run(origin: Origin) -> str:
    found, check = origin.parameters, f'Megatron\'s check failed: "{origin.check}".'
    match origin.shown_by:
        case "log":
            when = f"from step {origin.step}" if origin.step else "since before the last steps"
            return (
                f"The gradient norm has been NaN {when}. No check stopped the job, so the updates "
                "from then on were made with such gradients."
            )
        case "weights":
            return f"When the step began, {_listed(found, 'weights', 'first')}."
        case "gradients":
            return (
                f"{check} Then {_listed(found, 'gradients', 'last')}. Backward runs from the last "
                "to the first, so it was born between that module and the next one with weights, "
                "or in either."
            )
        case "norm" if found.names:
            return (
                f"{check} Every gradient was finite, so their norm overflowed. The largest is that "
                f"of {found.names[0]}."
            )
        case "loss" if found.count:
            return (
                f"{check} Then {_listed(found, 'gradients', 'last')}. A bad loss spoils all "
                "gradients, so they do not show the module."
            )
    return check


def _listed(found: Parameters, noun: str, end: str) -> str:
    return (
        f"the {noun} of {found.count:,} of the rank's {found.total:,} parameters were not finite. "
        f"From the {end} in forward order: {', '.join(found.names)}"
    )


def _other_ranks(origin: Origin, is_proven: bool) -> str:
    if not origin.ranks[1:]:
        return ""
    ranks = name_numbers("rank", origin.ranks)
    if is_proven:
        return f"That holds for {ranks} alike."
    return f"Cannot tell on which of {ranks} it was born."


def _samples(origin: Origin) -> str:
    if origin.microbatch is None:
        return ""
    text = f"That was in microbatch {origin.microbatch}"
    if origin.samples:
        named = name_numbers("sample", origin.samples, _MOST_SAMPLES)
        text += f", which held {named} of the training dataset"
    return f"{text}."


def _rerun(origin: Origin) -> str:
    if origin.shown_by == "log":
        return ""
    if origin.came_back is None:
        return f"No rerun shows whether it comes back{_because(origin)}."
    rerun = "the rerun from the checkpoint" if origin.resumed else "a rerun of the step"
    text = f"It {'came' if origin.came_back else 'did not come'} back in {rerun}."
    if origin.untraced and origin.birth:
        text += f" It may have begun earlier: some hooks had stopped{_because(origin)}."
    elif origin.untraced:
        text += f" Hooks could not follow that rerun{_because(origin)}."
    if not origin.exact and not origin.came_back:
        text += " With --rerun-mode disabled, the rerun drew other random numbers, as for dropout."
    return text


def _because(origin: Origin) -> str:
    return f", because {origin.untraced}" if origin.untraced else ""


def _advice(origin: Origin) -> str:
    birth = origin.birth
    if origin.shown_by == "log":
        return (
            "Find the first NaN in the job's log, and use no checkpoint from after it. Turn the "
            "NaN checks on, and resume from an earlier one: the job then stops before the update, "
            "and names the module."
        )
    if origin.shown_by == "weights" or (birth and birth.what == "weight"):
        return (
            "An earlier update, the checkpoint or the initialisation spoiled the weights, and a "
            "checkpoint of this step holds them too. Resume from an earlier checkpoint."
        )
    if origin.came_back is None:
        return RESUME_TO_TELL
    if not origin.came_back:
        which = name_numbers("rank", origin.ranks)
        when = " in the attempt that saved the checkpoint" if origin.resumed else ""
        other = "" if origin.exact else " If it fails on other nodes too, suspect the model."
        return (
            f"Suspect the GPU of {which}{when}, or a kernel with a race. Check the node for Xid "
            f"and ECC errors, and resume on another.{other}"
        )
    if birth and birth.module == MODEL_INPUT:
        return "Look at those samples, and at the code that makes a batch of them."
    if birth and birth.module == LOSS_FUNCTION:
        return "Look in the loss function for a division by zero, as when all tokens are masked."
    return (
        "Suspect the data or the model. If the gradient norm was rising, resume from an earlier "
        "checkpoint with a lower learning rate. If not, look at this step's samples, and at that "
        "place's code. A GPU that fails every time looks the same: resuming on other nodes tells."
    )
