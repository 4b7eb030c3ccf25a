"""Words the result of `hotpath verify`. The user's command is never shown: it may hold secrets."""

import shlex
from collections.abc import Iterator

from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.reports import Document, Table
from megatron.hotpath.reports.document import Cell
from megatron.hotpath.verify.comparison import Difference, Speed
from megatron.hotpath.verify.verdict import Blame, VerifyResult

_TITLES = {
    "same": "same: the patches change none of this job's numbers",
    "different": "different: the patches change this job's numbers",
    "not_repeatable": "not_repeatable: two stock runs differ, so the patches cannot be judged",
}
_VALUE_LENGTH = 40


def describe(result: VerifyResult, launches: int) -> Document:
    blame, speed = result.blame, result.speed
    return Document(
        title=_TITLES[result.verdict],
        summary="\n".join(_summary(result)),
        tables=[table] if (table := _figures(result)).rows else [],
        warnings=list(_warnings(result)),
        next_command=_next_command(result),
        data={
            "verdict": result.verdict,
            "steps": len(result.steps),
            "first_different_step": _first_different_step(result),
            "patches": blame.patches,
            "speedup": speed and speed.speedup,
            "flag": _flag(blame),
            "forced": blame.forced,
            "together": blame.together,
            "difference": result.difference,
            "speed": speed,
            "waits": result.waits,
            "first_step": result.steps[0],
            "ranks": result.ranks,
            "losses": result.losses,
            "applied": result.applied,
            "unused": result.unused,
            "stepped_aside": result.stepped_aside,
            "deterministic": result.deterministic,
            "megatron": result.megatron,
            "launches": launches,
        },
    )


def _first_different_step(result: VerifyResult) -> int | None:
    """Return that step, which is the last one if only the weights after it differ."""
    return (result.difference.step or result.steps[-1]) if result.difference else None


def _flag(blame: Blame) -> str | None:
    return f"--hotpath-disable {','.join(blame.disable)}" if blame.disable else None


def _summary(result: VerifyResult) -> Iterator[str]:
    yield (
        f"Ran {name_numbers('step', result.steps)} on {counted(result.ranks, 'rank')}, "
        f"with Megatron Core {result.megatron}."
    )
    if result.difference is None:
        yield (
            f"Equal bit for bit on every rank: each step's {', '.join(result.losses)} and gradient "
            "norm, and the final weights and optimizer state."
        )
        used = [name for name in result.applied if name not in result.unused]
        yield f"Patches that ran: {', '.join(used) or 'none'}."
        if result.unused:
            yield f"Applied, but never called in these steps: {', '.join(result.unused)}."
    elif result.verdict == "not_repeatable":
        yield _difference(result.difference, "in one stock run", "in the other")
        yield (
            "Look for a seed taken from the clock, data in a changing order, or a kernel that adds "
            "in no fixed order. Megatron's --deterministic-mode names the flags that have one."
        )
    else:
        yield _difference(result.difference, "on stock", "patched") + " Two stock runs agree."
        yield from _blame(result.blame)


def _difference(difference: Difference, first: str, second: str) -> str:
    ranks = name_numbers("rank", difference.ranks)
    if difference.step is None:
        return f"Every step's numbers agree, but not the final {difference.name} of {ranks}."
    a, b = ((text or "absent")[:_VALUE_LENGTH] for text in (difference.expected, difference.found))
    return (
        f"The first difference is in step {difference.step}, on {ranks}: "
        f"{difference.name} is {a} {first}, and {b} {second}."
    )


def _blame(blame: Blame) -> Iterator[str]:
    if blame.patches:
        yield f"At fault: {', '.join(blame.patches)}."
    for group in blame.together:
        yield f"{' and '.join(group)} change the numbers only together."
    for name in blame.forced:
        yield (
            f"{name} is forced by your --hotpath-enable, over code that this Megatron has changed. "
            "Without that it steps aside."
        )
    if flag := _flag(blame):
        yield f"A run with this flag had stock's numbers: {flag}"


def _figures(result: VerifyResult) -> Table:
    rows: list[list[Cell]] = []
    notes = []
    if speed := result.speed:
        rows.append(["Median step, ms", speed.stock_ms, speed.patched_ms])
        notes += [_speed_sentence(speed), "It is rough: one launch can differ from the next."]
        if result.deterministic and result.device == "cuda":
            notes.append("Both runs had deterministic kernels, which can be slower and wait more.")
    if waits := result.waits:
        kind = "which prints" if waits.prints else "a quiet one"
        rows.append([f"Waits in step {waits.step}, {kind}", waits.stock, waits.patched])
        notes.append("Waits are those of the rank with the most.")
        if result.device == "cpu":
            notes.append("This ran on a CPU, so they are the calls that would wait for a GPU.")
    return Table("", ["", "Stock", "Patched"], rows, " ".join(notes))


def _speed_sentence(speed: Speed) -> str:
    sentence = (
        f"Speed-up: {speed.speedup:.2f} times, over {counted(speed.timed_steps, 'steady step')}"
    )
    if speed.low is None or speed.high is None:
        return f"{sentence}."
    noise = ", which is within the noise" if speed.within_noise else ""
    return f"{sentence} ({speed.low:.2f} to {speed.high:.2f} between their quartiles){noise}."


def _warnings(result: VerifyResult) -> Iterator[str]:
    if result.blame.unfinished:
        yield f"The search for the patches at fault ended early: {result.blame.unfinished}."
    if len(result.steps) < result.steps_asked:
        yield f"The job ended by itself after {counted(len(result.steps), 'step')}."
    if result.skipped_updates:
        yield f"The job skipped {counted(result.skipped_updates, 'update')}, which proves less."
    if result.stepped_aside:
        names = ", ".join(result.stepped_aside)
        yield f"These stepped aside, as they will in the real job, and were not tested: {names}."
    if result.failed_if_deterministic:
        yield "Stock failed with deterministic kernels, so the runs were made without them."
    if result.turned_off:
        yield (
            f"Turned off, to keep the runs out of your logs: {', '.join(result.turned_off)}. "
            "The real job may wait more."
        )
    if result.speed is None:
        yield "No step was steady enough to time. Raise --steps for a speed-up."
    elif result.speed.within_noise is None:
        yield "The speed-up is from too few steps to tell it from noise. Raise --steps."


def _next_command(result: VerifyResult) -> str:
    if result.verdict == "not_repeatable":
        return "hotpath verify -- COMMAND --deterministic-mode"
    if flag := _flag(result.blame):
        return f"COMMAND {flag}"
    if result.verdict == "different":
        return "COMMAND --hotpath-disable all"
    if result.record_dir:
        return f"COMMAND && hotpath report {shlex.quote(result.record_dir)}"
    return "COMMAND --hotpath-dir record && hotpath report record"
