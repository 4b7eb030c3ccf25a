"""Decides where a NaN was born, from what each rank saw. The ranks call this before they stop.

A NaN spreads through every collective, so most ranks that saw one are innocent.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from megatron.hotpath.formats.nan import Origin, Sighting


def decide(step: int, sightings: Sequence[Sighting], *, rerun: bool) -> Origin:
    """Return the origin. `rerun` says whether the step's passes have run a second time."""
    alarmed = [each for each in sightings if each.check]
    origin = Origin(
        step,
        "check",
        [each.rank for each in alarmed],
        alarmed[0].check if alarmed else "",
        came_back=any(each.repeated for each in sightings) if rerun else None,
        untraced=next((each.untraced for each in sightings if each.untraced), ""),
    )
    return (
        _from_the_rerun(origin, sightings)
        or _from_the_weights(origin, sightings)
        or _from_the_loss(origin, sightings)
        or _from_the_gradients(origin, alarmed)
        or origin
    )


def _from_the_rerun(origin: Origin, sightings: Sequence[Sighting]) -> Origin | None:
    births = [(each.birth, each) for each in sightings if each.birth]
    if not births or not origin.came_back:  # a value that failed no check is not the cause
        return None
    first, owner = min(births, key=lambda pair: pair[0].order)
    # The last number of `order` counts hooks, of which one rank may have more than another.
    ranks = [
        each.rank
        for birth, each in births
        if (birth.order[:-1], birth.module) == (first.order[:-1], first.module)
    ]
    origin = replace(origin, shown_by="rerun", ranks=ranks, birth=first)
    if first.what == "weight":  # no sample is to blame
        return replace(origin, parameters=owner.weights)
    named = next(each for each in sightings if each.rank == ranks[0])
    return _with_samples(origin, sightings, named.replica, first.microbatch)


def _from_the_weights(origin: Origin, sightings: Sequence[Sighting]) -> Origin | None:
    holders = [each for each in sightings if each.weights.count]
    if not holders or origin.came_back is False:  # bad weights would have brought it back
        return None
    first = min((each.weights for each in holders), key=lambda weights: weights.order)
    ranks = [each.rank for each in holders if each.weights.order == first.order]
    return replace(origin, shown_by="weights", ranks=ranks, parameters=first)


def _from_the_loss(origin: Origin, sightings: Sequence[Sighting]) -> Origin | None:
    """Explain a bad loss, which spoils every gradient, so that those cannot show its place."""
    last = [each for each in sightings if "loss" in each.check.lower()]
    if not last:
        return None
    first, with_loss = last[0], {each.rank for each in last}
    suspects = [
        each.rank
        for each in sightings
        if each.rank in with_loss
        or (each.check and (each.stage < first.stage or each.shares_experts))
    ]
    origin = replace(
        origin, shown_by="loss", ranks=suspects, check=first.check, parameters=first.gradients
    )
    if len({(each.replica, each.check_number) for each in last}) > 1 or not first.check_number:
        return origin
    return _with_samples(origin, sightings, first.replica, first.check_number)


def _from_the_gradients(origin: Origin, alarmed: Sequence[Sighting]) -> Origin | None:
    """Blame the bad gradient that is nearest to the loss, since backward spoils all before it.

    Megatron checks gradients before it reduces them. So a rank that only received a NaN from its
    data-parallel peers is not among `alarmed`.
    """
    if spoiled := [each for each in alarmed if each.gradients.count]:
        last = max((each.gradients for each in spoiled), key=lambda gradients: gradients.order)
        ranks = [each.rank for each in spoiled if each.gradients.order == last.order]
        return replace(origin, shown_by="gradients", ranks=ranks, parameters=last)
    sizes = {each.largest_gradient: each for each in alarmed if each.largest_gradient}
    if not sizes or "Inf" not in origin.check or "grad" not in origin.check:
        return None
    largest = max(sizes)
    ranks = [each.rank for each in alarmed if each.largest_gradient == largest]
    parameters = replace(sizes[largest].gradients, names=[largest[1]])
    return replace(origin, shown_by="norm", ranks=ranks, parameters=parameters)


def _with_samples(
    origin: Origin, sightings: Sequence[Sighting], replica: int, microbatch: int
) -> Origin:
    """Add a microbatch's samples. Only some ranks of a replica read data, and so know them."""
    known = (each.samples for each in sightings if each.replica == replica)
    samples = next((each[microbatch - 1] for each in known if len(each) >= microbatch), [])
    return replace(origin, microbatch=microbatch, samples=samples)
