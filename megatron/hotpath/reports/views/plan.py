"""Words the result of `hotpath plan`."""

import dataclasses
import shlex
from collections.abc import Sequence

from megatron.hotpath.base.text import counted, name_numbers
from megatron.hotpath.planner.results import Candidate, Plan, Search
from megatron.hotpath.reports.document import Cell, Document, Table

_GIB = 2**30


def _gib(size: int | None) -> float | None:
    return None if size is None else size / _GIB


def _summary(plan: Plan) -> str:
    stage = plan.tightest
    room = f"{abs(stage.headroom_bytes) / _GIB:.1f} GiB"
    where = f" on stage {stage.stage}" if plan.stages[1:] else ""
    if plan.fits:
        text = f"It fits, with {room} to spare{where}."
    else:
        text = f"It does not fit: it is {room} too large{where}."
    if stage.imbalanced_reserved_bytes:
        text += f" That is if a rank's experts get {plan.imbalance:g} times their share of tokens."
    if plan.fits_if_balanced and not plan.fits:
        text += " With balanced routing (--imbalance 1) it fits."
    if plan.search and plan.layouts_that_fit:
        text += f" The search found {counted(len(plan.layouts_that_fit), 'layout')} to use."
    elif plan.search:
        text += " The search found no layout that fits these GPUs."
    return text


def _peaks(plan: Plan) -> Table:
    has_experts = any(stage.imbalanced_reserved_bytes for stage in plan.stages)
    columns = ["Stage", "Rank", "Allocated", "Peak in", "Reserved"]
    columns += [f"At {plan.imbalance:g}x"] if has_experts else []
    rows = []
    for stage in plan.stages:
        row: list[Cell] = [stage.stage, stage.rank, _gib(stage.peak_allocated_bytes)]
        row += [stage.peak_phase, _gib(stage.peak_reserved_bytes)]
        row += [_gib(stage.imbalanced_reserved_bytes)] if has_experts else []
        rows.append([*row, _gib(stage.allowance_bytes), _gib(stage.headroom_bytes)])
    note = "The allowance is for the CUDA context and NCCL, which are not simulated."
    if derived := [stage.stage for stage in plan.stages if stage.derived_from is not None]:
        note += (
            f" Not run: {name_numbers('stage', derived)}, worked out from an earlier stage with "
            "the same layers."
        )
    note += " For a job that will run without hotpath, add --hotpath-disable all to its flags."
    return Table("Peak GiB", [*columns, "Allowance", "Headroom"], rows, note)


def _parts(plan: Plan) -> Table:
    names = list(plan.stages[0].parts)
    rows = [[stage.stage, *map(_gib, stage.parts.values())] for stage in plan.stages]
    return Table("GiB allocated at the peak", ["Stage", *map(str.capitalize, names)], rows)


def _activations(plan: Plan) -> list[Table]:
    stage = plan.tightest
    rows = [(name, _gib(size)) for name, size in stage.activations.items()]
    title = f"Largest activations on stage {stage.stage}, by the module that made them"
    return [Table(title, ["Module", "GiB"], rows)] if rows else []


def _layouts(search: Search, fitting: list[Candidate]) -> Table:
    rows = [
        [
            f"{each.name} (tight)" if each.tight else each.name,
            _gib(each.headroom_bytes),
            100 * each.counts.bubble,
            100 * each.counts.recomputed_flops,
            each.counts.bytes_within_nodes / 1e9,
            each.counts.bytes_between_nodes / 1e9,
        ]
        for each in fitting
    ]
    columns = ["Layout", "Headroom GiB", "Bubble %", "Recomputed %", "GB in node", "GB between"]
    note = (
        f"Of {search.considered:,} layouts, arithmetic ruled out {search.pruned:,}, and "
        f"{len(search.layouts)} ran. The bytes are what one GPU sends in a step. These are counts, "
        "and no step time."
    )
    return Table("Layouts that fit, cheapest first", columns, rows, note)


def _changes(number: int, layout: Candidate) -> str:
    steps = [f"remove {' '.join(layout.remove)}"] if layout.remove else []
    steps += [f"add {shlex.join(layout.add)}"] if layout.add else []
    return f"{number}. {', and '.join(steps) or 'the job as it is'}"


def _next_command(plan: Plan, options: Sequence[str], flags: Sequence[str]) -> str:
    if not plan.search and not plan.fits:
        return shlex.join(["hotpath", "plan", *options, "--search", "--", *flags])
    if plan.fits or plan.layouts_that_fit:
        return "hotpath report DIR  # once the job has run, for its real peaks"
    more = ["--gpus", str(2 * plan.gpus), *options[2:]]
    return shlex.join(["hotpath", "plan", *more, "--search", "--", *flags])


def describe(plan: Plan, options: Sequence[str], flags: Sequence[str]) -> Document:
    """`options` begins with --gpus N, and `flags` are the job's."""
    tables = [_peaks(plan), _parts(plan), *_activations(plan)]
    if plan.search and plan.layouts_that_fit:
        tables.append(_layouts(plan.search, plan.layouts_that_fit))
    search = plan.search or Search([], 0, 0)
    return Document(
        title=f"{counted(plan.gpus, 'simulated GPU')} of {plan.memory_bytes / _GIB:.1f} GiB",
        summary=_summary(plan),
        tables=tables,
        warnings=plan.warnings,
        to_paste=[_changes(*each) for each in enumerate(plan.layouts_that_fit, 1)],
        next_command=_next_command(plan, options, flags),
        data={
            "fits": plan.fits,
            "fits_if_balanced": plan.fits_if_balanced,
            "gpus": plan.gpus,
            "gpu": plan.gpu,
            "memory_bytes": plan.memory_bytes,
            "imbalance": plan.imbalance,
            "stages": plan.stages,
            "layouts": [dataclasses.asdict(each) for each in search.layouts],
            "layouts_considered": search.considered,
        },
    )
