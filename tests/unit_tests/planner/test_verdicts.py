"""When a job fits, and which layouts the search runs, given what dry runs measure."""

import re
import threading

import pytest

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.planner import search, stages
from megatron.hotpath.planner.messages import Outcome, Parts, Peak, Request
from tests.unit_tests.planner.shapes import shape

GIB = 2**30


def measured(state=10, activations=10, reserved=None, **more):
    parts = Parts(state * GIB, 0, 0, activations * GIB, 0)
    peaks = {"step": Peak("step", (state + activations) * GIB, parts)}
    reserved = (reserved or state + activations) * GIB
    return Outcome(finished=True, peaks=peaks, reserved=reserved, communicators=2, **more)


class Runner:
    jobs = 1

    def __init__(self, answer, stages=1):
        self.answer, self.stages, self.runs, self.cancelled = answer, stages, [], threading.Event()

    def run(self, request, device, on_shape=lambda _: None):
        self.runs.append((device.rank, device.memory_gib, request.flags))
        on_shape(shape(stages=self.stages))
        return self.answer(request.flags, device)


def job(memory_gib):
    return stages.Job(Request(None, ["--lr", "1"], 1.25, True), 8, "b200", memory_gib * GIB)


def plan(runner, memory_gib):
    return stages.plan(job(memory_gib), runner, print).plan


@pytest.mark.parametrize(("memory", "fits"), [(22, True), (21, False)])
def test_the_allowance_counts(memory, fits):
    result = plan(Runner(lambda *_: measured()), memory)
    assert (result.fits, result.stages[0].headroom_bytes) == (fits, (memory - 22) * GIB)


def test_the_imbalance_counts():
    sizes = {"imbalanced_allocated": 24 * GIB, "imbalanced_reserved": 25 * GIB}
    result = plan(Runner(lambda *_: measured(**sizes)), 23)
    assert result.fits_if_balanced and not result.fits
    assert result.stages[0].peak_allocated_bytes == 20 * GIB


@pytest.mark.parametrize("survives", [True, False])
def test_where_only_the_cache_is_too_large_a_gpu_of_the_real_size_decides(survives):
    def answer(flags, device):
        if device.memory_gib > 1000:
            return measured(reserved=30)
        return measured(reserved=23) if survives else Outcome(out_of_memory=True)

    result = plan(runner := Runner(answer), 25)
    assert runner.runs[1][1] == 23 and result.fits == survives
    assert ("gives back its cache" if survives else "expandable_segments") in result.warnings[0]


def test_a_run_that_ended_early_never_fits():
    early = measured(out_of_memory=True)
    early.finished = False
    assert not plan(Runner(lambda *_: early), 80).fits


def test_stages_that_are_alike_run_once():
    runner = Runner(lambda *_: measured(kept_by_a_pass=2 * GIB), stages=5)
    result = plan(runner, 19)
    assert sorted(rank for rank, *_ in runner.runs) == [0, 1, 4]
    middle = [(each.peak_allocated_bytes / GIB, each.fits) for each in result.stages[1:4]]
    assert middle == [(20, False), (18, False), (16, True)]


def searched(answer, memory_gib, wanted=2, activations=42, as_given=None):
    runner, given = Runner(answer), job(memory_gib)
    planned = stages.plan(given, Runner(as_given or (lambda *_: measured(56, activations))), print)
    options = {"wanted": wanted, "gpus_per_node": 8, "progress": print}
    return search.search(given, planned, runner, **options), runner.runs


def test_the_search_stops_at_the_cheapest_layouts_of_different_parallelism():
    result, runs = searched(lambda *_: measured(), 80)
    first, second = result.layouts_that_fit
    assert len(runs) == 2 and first.counts.cost <= second.counts.cost
    assert first.name.split(" MBS")[0] != second.name.split(" MBS")[0]


def test_the_search_runs_nothing_that_cannot_hold_its_parameters():
    result, runs = searched(lambda *_: measured(), 12)
    assert runs == [] and result.search.pruned == result.search.considered > 100


def test_a_tight_fit_is_listed_last_and_the_search_goes_on():
    answers = iter([measured(reserved=77), measured()])
    result, _ = searched(lambda *_: next(answers), 80, wanted=1)
    assert [each.tight for each in result.layouts_that_fit] == [False, True]


def test_no_microbatch_or_recomputation_is_tried_where_the_load_is_too_large():
    def answer(flags, device):
        outcome = measured(reserved=99)
        outcome.peaks["loading"] = Peak("loading", 99 * GIB, Parts(0, 0, 0, 0, 99 * GIB))
        return outcome

    result, _ = searched(answer, 80, wanted=1, as_given=answer)
    families = [re.findall(r"[TPC]P=\d+", each.name) for each in result.search.layouts]
    assert len(families) == len(set(map(tuple, families))) == 5


def test_a_wasteful_job_does_not_make_every_layout_look_large():
    names = [
        [each.name for each in searched(lambda *_: measured(), 80, activations=n)[0].search.layouts]
        for n in (42, 4200)
    ]
    assert names[0] == names[1]


def test_a_layout_that_megatron_refuses_is_named_and_the_search_goes_on():
    def answer(flags, device):
        if "--sequence-parallel" not in flags:
            raise UsageError("Megatron refuses these flags: no")
        return measured()

    result, _ = searched(answer, 80, wanted=1)
    assert "TP=" in result.layouts_that_fit[0].name
    assert result.warnings[0].endswith("left out: Megatron refuses these flags: no")
