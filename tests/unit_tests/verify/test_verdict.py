"""Which launches verify makes, and what it concludes, with a model of a job in place of one."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.formats.verification import SKIPPED, PatchState, Report, Request, Step, Waits
from megatron.hotpath.reports.as_json import to_json
from megatron.hotpath.reports.views.verify import describe
from megatron.hotpath.verify.launch import LaunchFailed
from megatron.hotpath.verify.verdict import verify

NAMES = [f"p{number}" for number in range(24)]
REQUIRES = {"p15": ["p10"], "p16": ["p10"], "p20": ["p16"]}


class Job:
    """Two ranks, whose numbers change from step 3 on if all patches of one of `faults` are on."""

    def __init__(self, *faults, forced=(), edit=lambda report, request: None):
        self.faults, self.forced, self.edit = faults, forced, edit
        self.requests = []

    def is_wrong(self, off):
        return any(set(fault).isdisjoint(off) for fault in self.faults)

    def __call__(self, label, request):
        self.requests.append(request)
        off = NAMES if request.stock else request.disable
        assert all(name in off for name in REQUIRES if REQUIRES[name][0] in off)
        reports = [self._report(rank, off, request) for rank in range(2)]
        for report in reports:
            self.edit(report, request)
        return reports

    def _report(self, rank, off, request):
        def values(step):
            loss = "2.0000000000000004" if step >= 3 and self.is_wrong(off) else "2.0"
            return {"grad norm": "nan"} | ({"lm loss": loss} if rank else {})

        seconds = 0.3 if request.stock else 0.2
        return Report(
            rank=rank,
            world_size=2,
            megatron="0.21.0",
            device="cuda",
            steps=[Step(n, values(n), seconds if n > 2 else None) for n in range(1, 9)],
            losses=["lm loss"] * rank,
            digests={"weights": "a"},
            waits=Waits(7, 30 + rank if request.stock else 1, False),
            patches=[
                PatchState(
                    name,
                    applied=name not in off,
                    disabled=name in off,
                    enabled=name in self.forced,
                    forced=name in self.forced,
                    requires=REQUIRES.get(name, []),
                )
                for name in NAMES
            ],
        )


def run(job):
    return to_json(describe(verify(job, Request(steps=8)), len(job.requests)))


def test_the_same_numbers_take_two_launches():
    result = run(Job())
    assert (result["verdict"], result["steps"], result["launches"]) == ("same", 8, 2)
    assert (result["first_different_step"], result["patches"], result["flag"]) == (None, [], None)
    assert (result["speedup"], result["speed"]["within_noise"]) == (1.5, False)
    assert (result["waits"]["stock"], result["waits"]["patched"]) == (31, 1)


def test_a_forced_patch_is_found_in_one_more_launch_than_stock_twice():
    result = run(Job(["p15"], forced=["p15"]))
    assert (result["verdict"], result["first_different_step"]) == ("different", 3)
    assert result["patches"] == result["forced"] == ["p15"] and result["launches"] == 4
    assert (result["difference"]["name"], result["difference"]["ranks"]) == ("lm loss", [1])


@pytest.mark.parametrize("name", NAMES)
def test_any_one_patch_is_found(name):
    result = run(Job([name]))
    assert result["patches"] == [name] and result["launches"] <= 3 + 7


def test_the_flag_takes_dependants_along_and_keeps_what_the_user_disabled():
    job = Job(["p10"], edit=lambda report, request: report.user_disables.append("mine"))
    assert run(job)["flag"] == "--hotpath-disable mine,p10,p15,p16,p20"


def test_independent_and_joint_faults_are_all_named():
    result = run(Job(["p2"], ["p5", "p12"], ["p22"], forced=["p22"]))
    assert result["patches"] == ["p2", "p5", "p12", "p22"]
    assert result["together"] == [["p5", "p12"]]
    assert result["flag"] == "--hotpath-disable p2,p12,p22"


_some = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3)


@given(st.lists(_some, min_size=1, max_size=3), st.lists(st.sampled_from(NAMES), max_size=3))
def test_the_flag_was_tried_and_no_innocent_patch_is_named(faults, forced):
    job = Job(*faults, forced=forced)
    result = run(job)
    off = result["flag"].split()[1].split(",")
    tried = [request.disable for request in job.requests[3:]]
    assert not job.is_wrong(off) and off in tried
    assert len(set(map(tuple, tried))) == len(tried)
    assert result["patches"] and set(result["patches"]) <= set(itertools.chain(*faults))


def test_a_launch_that_fails_in_the_search_leaves_the_verdict_and_gives_no_flag():
    def edit(report, request):
        if request.disable:
            raise LaunchFailed("the node went down")

    result = run(Job(["p3"], edit=edit))
    assert (result["verdict"], result["patches"], result["flag"]) == ("different", [], None)
    assert "the node went down" in result["warnings"][0]


def test_weights_alone_make_a_difference():
    def edit(report, request):
        if report.rank == 1 and not request.stock and "p7" not in request.disable:
            report.digests["weights"] = "b"

    result = run(Job(edit=edit))
    assert (result["patches"], result["first_different_step"]) == (["p7"], 8)
    assert (result["difference"]["step"], result["difference"]["name"]) == (None, "weights")


def test_a_job_that_differs_from_itself_is_not_bisected():
    clock = itertools.count()
    result = run(Job(edit=lambda report, _: report.steps[1].values.update(x=str(next(clock)))))
    assert (result["verdict"], result["first_different_step"]) == ("not_repeatable", 2)
    assert (result["patches"], result["launches"]) == ([], 3)


def test_a_job_that_cannot_be_deterministic_runs_as_it_is():
    def edit(report, request):
        if request.deterministic:
            raise LaunchFailed("no attention backend", crashed=True)

    result = run(Job(edit=edit))
    assert (result["verdict"], result["deterministic"], result["launches"]) == ("same", False, 3)
    assert "deterministic" in result["warnings"][0]


def crash(report):
    raise LaunchFailed("the command exited with code 1", crashed=True)


@pytest.mark.parametrize(
    ("stock", "edit", "message"),
    [
        (False, crash, "the stock run passed, but the patched run failed: the command exited"),
        (False, lambda report: report.patches.clear(), "no patch applied"),
        (False, lambda report: report.steps.pop(), "steps 1-8, and another steps 1-7"),
        (False, lambda report: report.steps.pop(0), "newer checkpoint"),
        (True, lambda report: report.patches.append(PatchState("x", True)), "was not stock"),
        (True, lambda report: report.losses.clear(), "nothing to compare"),
    ],
)
def test_runs_that_prove_nothing_are_errors(stock, edit, message):
    with pytest.raises(HotpathError, match=message):
        run(Job(edit=lambda report, request: request.stock == stock and edit(report)))


def skipping(steps):
    def edit(report, request):
        for step in report.steps[:steps]:
            step.values[SKIPPED] = "1.0"

    return Job(edit=edit)


def test_skipped_updates_prove_less_and_nothing_but_skips_is_an_error():
    assert any("skipped 7 updates" in warning for warning in run(skipping(7))["warnings"])
    with pytest.raises(HotpathError, match="skipped every update"):
        run(skipping(8))
