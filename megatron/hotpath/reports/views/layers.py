"""The tables of `hotpath capture DIR modules`."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from megatron.hotpath.formats.request import Answer, Module
from megatron.hotpath.reports import Table
from megatron.hotpath.reports.document import Cell

_PARTS = ("attention", "mlp", "experts")
_FIGURES = ["Forward ms", "Backward ms", "Activations MiB"]


def tables(answers: Mapping[int, Answer]) -> list[Table]:
    """Return the tables by part and by layer.

    A figure is the mean over the ranks with that layer.
    """
    found: dict[tuple[int, str], list[Module]] = defaultdict(list)
    by_rank: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for rank, answer in answers.items():
        for each in answer.modules:
            found[each.layer, each.part].append(each)
            by_rank[each.layer][rank] += each.forward_ms + each.backward_ms
    means = {
        key: [
            statistics.fmean(each.forward_ms for each in modules),
            statistics.fmean(each.backward_ms for each in modules),
            statistics.fmean(each.activation_bytes for each in modules) / 2**20,
        ]
        for key, modules in found.items()
    }

    def total(keys: Sequence[tuple[int, str]]) -> list[float]:
        return [sum(column) for column in zip(*(means[key] for key in keys), strict=True)]

    parts = list(dict.fromkeys(part for _, part in sorted(means, key=lambda key: not key[0])))
    named = [part for part in _PARTS if part in parts]
    by_part: list[list[Cell]] = [[p, *total([k for k in means if k[1] == p])] for p in parts]
    by_layer: list[list[Cell]] = [
        [
            layer,
            *total([key for key in means if key[0] == layer]),
            *(sum(means[layer, part][:2]) if (layer, part) in means else None for part in named),
            max(ranks, key=lambda rank: ranks[rank]),
        ]
        for layer, ranks in sorted(by_rank.items())
        if layer
    ]
    columns = ["Layer", *_FIGURES, *(f"{part} ms" for part in named), "Slowest rank"]
    note = (
        "Times are per step, and memory is per microbatch. Recomputation counts as backward. "
        "With experts, mlp is the router, the dispatch and the shared experts."
    )
    return [
        Table("By part", ["Part", *_FIGURES], by_part),
        Table("By layer", columns, by_layer, note),
    ]
