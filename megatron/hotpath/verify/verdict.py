"""Decides which launches to make, and what they prove."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.formats.verification import SKIPPED, PatchState, Report, Request
from megatron.hotpath.verify import comparison
from megatron.hotpath.verify.bisection import Bisection
from megatron.hotpath.verify.comparison import Difference, Speed
from megatron.hotpath.verify.launch import LaunchFailed

type Launch = Callable[[str, Request], list[Report]]


@dataclass(frozen=True)
class WaitCounts:
    step: int
    prints: bool
    stock: int  # on the rank with the most
    patched: int


@dataclass(frozen=True)
class Blame:
    patches: list[str]
    together: list[list[str]] = field(default_factory=list)
    forced: list[str] = field(default_factory=list)
    disable: list[str] | None = None  # the value for --hotpath-disable, if a launch confirmed it
    unfinished: str = ""  # why the search ended early


@dataclass(frozen=True)
class VerifyResult:
    verdict: Literal["same", "different", "not_repeatable"]
    steps: list[int]
    steps_asked: int
    skipped_updates: int
    ranks: int
    megatron: str
    device: str
    losses: list[str]
    applied: list[str]
    unused: list[str]  # applied, but this job never called them
    stepped_aside: list[str]
    difference: Difference | None  # of the two stock runs, if they are not repeatable
    blame: Blame
    speed: Speed | None
    waits: WaitCounts | None
    deterministic: bool
    failed_if_deterministic: bool
    turned_off: list[str]
    record_dir: str | None


def verify(launch: Launch, request: Request) -> VerifyResult:
    """Run the job stock and patched. Only a difference costs further launches."""
    asked = request
    try:
        stock = _stock(launch, "stock", request)
    except LaunchFailed as failure:
        if not (failure.crashed and request.deterministic):
            raise
        # Some attention backends and NCCL set-ups have no deterministic form.
        request = msgspec.structs.replace(request, deterministic=False)
        stock = _stock(launch, "stock failed; again, without deterministic kernels", request)
    patched = _patched(launch, request)
    patches = _merged(patched)

    verdict: Literal["same", "different", "not_repeatable"] = "same"
    blame = Blame([])
    if difference := comparison.first_difference(stock, patched):
        again = _stock(launch, "the numbers differ; stock again", request)
        if between_stocks := comparison.first_difference(stock, again):
            verdict, difference = "not_repeatable", between_stocks
        else:
            verdict, blame = "different", _blame(launch, request, stock, patches)
    first = patched[0]
    skipped = sum(step.values.get(SKIPPED) == "1.0" for step in first.steps)
    if verdict == "same" and skipped == len(first.steps):
        raise HotpathError(
            "the job skipped every update, so no gradient or weight was compared. With --fp16, "
            "raise --steps or lower --initial-loss-scale"
        )
    return VerifyResult(
        verdict=verdict,
        steps=[step.number for step in first.steps],
        steps_asked=request.steps,
        skipped_updates=skipped,
        ranks=len(patched),
        megatron=first.megatron,
        device=first.device,
        losses=list(dict.fromkeys(name for report in stock for name in report.losses)),
        applied=[patch.name for patch in patches if patch.applied],
        unused=[patch.name for patch in patches if patch.applied and patch.unused],
        stepped_aside=[p.name for p in patches if p.stepped_aside and not p.applied],
        difference=difference,
        blame=blame,
        speed=comparison.speed(stock, patched),
        waits=_waits(stock, patched),
        deterministic=request.deterministic,
        failed_if_deterministic=asked.deterministic and not request.deterministic,
        turned_off=first.turned_off,
        record_dir=first.record_dir,
    )


def _merged(reports: Sequence[Report]) -> list[PatchState]:
    """Return rank 0's patches, each as applied or used if it was on any rank."""
    applied = [patch for report in reports for patch in report.patches if patch.applied]
    names, used = {p.name for p in applied}, {p.name for p in applied if not p.unused}
    return [
        msgspec.structs.replace(patch, applied=patch.name in names, unused=patch.name not in used)
        for patch in reports[0].patches
    ]


def _in_run(which: str, failure: LaunchFailed) -> LaunchFailed:
    return LaunchFailed(f"{which}: {failure}", failure.log, failure.crashed)


def _stock(launch: Launch, label: str, request: Request) -> list[Report]:
    try:
        reports = launch(label, msgspec.structs.replace(request, stock=True))
    except LaunchFailed as failure:
        raise _in_run("in the stock run", failure) from None
    if applied := [patch.name for patch in _merged(reports) if patch.applied]:
        raise HotpathError(f"the stock run was not stock: it had {', '.join(applied)}")
    if not any(report.losses for report in reports):
        raise HotpathError("no rank's `train_step` returned a loss, so there is nothing to compare")
    return reports


def _patched(launch: Launch, request: Request) -> list[Report]:
    try:
        reports = launch("patched", request)
    except LaunchFailed as failure:
        raise _in_run("the stock run passed, but the patched run failed", failure) from None
    if not any(patch.applied for patch in _merged(reports)):
        raise HotpathError(
            "no patch applied in the patched run, so there is nothing to verify. "
            "`hotpath patches` says why"
        )
    return reports


def _blame(
    launch: Launch, request: Request, stock: list[Report], patches: list[PatchState]
) -> Blame:
    applied = [patch.name for patch in patches if patch.applied]

    def differs(off: list[str]) -> bool:
        on = [name for name in applied if name not in off]
        label = f"without {', '.join(off)}" if len(off) < len(on) else f"with only {', '.join(on)}"
        reports = launch(label, msgspec.structs.replace(request, disable=off))
        if {patch.name for patch in _merged(reports) if patch.applied} != set(on):
            raise HotpathError(f"the run {label} had other patches than those")
        return comparison.first_difference(stock, reports) is not None

    search = Bisection(patches, differs)
    blame = Blame(search.at_fault, search.together)
    try:
        # A flag overrides HOTPATH_DISABLE, so it must repeat what that holds.
        disable = list(dict.fromkeys([*stock[0].user_disables, *search.run()]))
        blame = dataclasses.replace(blame, disable=disable)
    except HotpathError as error:
        blame = dataclasses.replace(blame, unfinished=str(error))
    forced = [patch.name for patch in patches if patch.forced and patch.name in blame.patches]
    return dataclasses.replace(blame, forced=forced)


def _waits(stock: Sequence[Report], patched: Sequence[Report]) -> WaitCounts | None:
    before, after = ([each.waits for each in run if each.waits] for run in (stock, patched))
    if not (before and after):
        return None
    most = (max(waits.count for waits in run) for run in (before, after))
    return WaitCounts(after[0].step, after[0].prints, *most)
