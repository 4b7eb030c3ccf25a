"""A loop that hotpath does not know gets the record, the audit and the watchdog."""

import json

import pytest

from tests import asking, hanging, jobs, own_loops
from tests.own_loops import findings, line, losses, report, run

slow = pytest.mark.slow
WAYS = pytest.mark.parametrize(
    "shape", [{}, {"plain": True, "adams": 1}], ids=["schedule", "plain"]
)


@WAYS
def test_a_straggler_is_named_with_its_line_and_the_losses_are_stocks(tmp_path, shape):
    job = run(tmp_path, slow=0.06, **shape)
    assert losses(job) == losses(own_loops.stock(tmp_path / "stock", **shape))
    assert len(losses(job)[1]) == 12 and "not working" not in job.output
    found = report(tmp_path)
    assert (found["steps"], found["ranks"], found["loop"]) == (12, 2, "core")
    assert found["counts_per_step"]["microbatches"] == 2
    (straggler,) = findings(found, "straggler")
    assert straggler["ranks"] == [1] and line("the straggler") in straggler["evidence"]
    assert hanging.look(tmp_path)["state"] == "finished"


@slow
@pytest.mark.parametrize(
    ("shape", "phase"),
    [
        ({}, "forward"),
        ({"plain": True, "adams": 1, "thread": True}, "outside"),
        ({"rebuild": True, "where": "outside"}, "outside"),
    ],
    ids=["schedule", "plain", "rebuilt groups"],
)
def test_a_hang_is_named_with_its_line(tmp_path, shape, phase):
    seen = []

    def watch(_):
        seen.append(hanging.wait_for(tmp_path, "hung", "stopped", "finished"))
        return True

    run(tmp_path, *hanging.SOON, hang_at=7, with_={"meanwhile": watch}, **shape)
    ((culprit,),) = (found["culprits"] for found in seen)
    assert (seen[0]["state"], seen[0]["step"], seen[0]["failure"]["kind"]) == ("hung", 7, "hang")
    assert (culprit["rank"], culprit["phase"]) == (1, phase) and line("the hang") in culprit["line"]
    assert "awaited by rank 0" in culprit["collective"]


@slow
@pytest.mark.parametrize(
    ("shape", "microbatches"),
    [
        ({"schedules": 3, "thread": True}, 6),
        ({"stages": 2, "adams": 2}, 2),
        ({"plain": True, "adams": 1, "closure": True}, 2),
        ({"plain": True, "eval_mode": True, "first": 1}, 2),
        ({"rebuild": True}, 2),
        ({"plain": True, "teacher": True, "in_except": True}, 2),
    ],
    ids=["three schedules", "two optimizers", "closure", "eval mode", "rebuilt groups", "teacher"],
)
def test_each_update_is_one_step(tmp_path, shape, microbatches):
    job = run(tmp_path, **shape)
    assert losses(job) == losses(own_loops.stock(tmp_path / "stock", **shape))
    found = report(tmp_path)
    assert (found["steps"], found["last_step"], found["models"]) == (12, 12, [])
    assert found["counts_per_step"]["microbatches"] == microbatches
    assert found["counts_per_step"]["skipped_updates"] == 0 and found["phases"]["backward"]["ms"]
    assert hanging.look(tmp_path)["state"] == "finished"


@slow
def test_a_rank_that_never_trains_holds_no_rank_up(tmp_path):
    run(tmp_path, idle=True, rebuild=True, steps=8, with_={"timeout": 100})
    assert report(tmp_path)["steps"] == 8 and hanging.look(tmp_path)["state"] == "finished"


@slow
@pytest.mark.parametrize("way", ["warm-up", "own train"])
def test_a_script_of_megatron_lms_that_runs_passes_of_its_own(tmp_path, way):
    script = [*own_loops.LAUNCHER, own_loops.SCRIPT.with_name("own_passes.py")]
    options = {"script": script, "env": {"WAY": way}, "forked": True}
    flags = [*jobs.MODEL, *jobs.MOCK, "--no-check-for-nan-in-loss-and-grad", "--hotpath-dir", "run"]
    job = jobs.run(tmp_path, *flags, **options)
    found = report(tmp_path)
    assert (found["steps"], len(found["attempts"])) == (6, 1) and "not working" not in job.output
    assert found["loop"] == (None if way == "warm-up" else "core")
    assert ("patches skipped: grad-norm" in job.output) == (way == "own train")
    assert hanging.look(tmp_path)["state"] == "finished"


def test_what_is_only_imported_is_not_the_loop(tmp_path):
    flags = "--hotpath-audit-steps", "3"
    job = run(tmp_path, *flags, imports="megatron.training.training", with_={"ranks": 1})
    assert report(tmp_path)["steps"] == 12 and job.output.count("patches: ") == 1
    (skipped,) = (text for text in job.output.splitlines() if "patches skipped:" in text)
    assert "grad-norm" in skipped and "nan-origin" in skipped and "watchdog" not in skipped
    audit = job.output.partition("audit of step 3 on")[2]
    assert "item x1" in audit and "phase outside" in audit and line("the loop's own wait") in audit


def test_the_time_between_updates_is_accounted_for(tmp_path):
    run(tmp_path, rollout=[1.0, 2.0], extras=True, first=101)
    found = report(tmp_path)
    seconds = found["seconds"]
    # Rank 0 waits for the longer rollout in its next step, but after the last it only exits.
    assert seconds["outside"] + seconds["saves"] > 4.5 and seconds["saves"] >= 1.5
    assert seconds["evaluation"] > 0 and seconds["offload"] > 0
    assert (found["first_step"], found["last_step"]) == (103, 112) and found["tokens_per_second"]
    assert found["verdict"] == "findings" and not findings(found, "unexplained")
    (between,) = findings(found, "between_updates")
    assert line("the rollout") in between["evidence"]
    assert all(step["ms"] < 400 for step in found["slow_steps"])
    assert "rollouts and other work outside" in asking.text("report", tmp_path / "run")


@slow
def test_a_straggler_between_updates_is_named(tmp_path):
    run(tmp_path, slow=0.12, where="outside")
    (straggler,) = findings(report(tmp_path), "straggler")
    assert straggler["ranks"] == [1] and line("the straggler") in straggler["evidence"]


def test_a_critic_is_told_from_its_actor(tmp_path):
    run(tmp_path, critic=True, slow=0.06, where="critic")
    found, critics = report(tmp_path), report(tmp_path, "--model", "critic")
    assert [(each["name"], each["steps"], each["shown"]) for each in found["models"]] == [
        ("actor", 12, True),
        ("critic", 12, False),
    ]
    assert critics["median_step_ms"] > found["median_step_ms"] + 60
    (straggler,) = findings(found, "straggler")
    assert straggler["ranks"] == [1] and "steps of `critic`" in straggler["evidence"]
    assert found["goodput"] == pytest.approx(critics["goodput"], abs=0.05)
    assert sum(found["seconds"].values()) == pytest.approx(sum(critics["seconds"].values()), 0.01)
    compared = asking.document("compare", tmp_path / "run", tmp_path / "run")
    assert "--model critic" in compared["warnings"][-1] and "other_models" in compared["phases"]


@slow
def test_two_jobs_that_share_a_folder_keep_their_own_files(tmp_path):
    """The actor has finished by the time that the critic's hang shows."""
    seen = []

    def watch(_):
        hanging.wait_until(lambda: (tmp_path / "run/rank-00001.jsonl").exists())
        seen.append(run(tmp_path))
        seen.append(hanging.wait_for(tmp_path, "hung", "stopped"))
        return True

    faults = {"only_critic": True, "where": "critic", "hang_at": 9}
    run(tmp_path, *hanging.SOON, with_={"meanwhile": watch}, **faults)
    assert seen[1]["state"] == "hung" and "job-2. The job finished" in seen[1]["warnings"][0]
    models = report(tmp_path)["models"]
    assert [(each["name"], each["steps"]) for each in models] == [("actor", 12), ("critic", 8)]


@slow
def test_skipped_updates_are_counted(tmp_path):
    run(tmp_path, skips=[3, 5, 6, 7, 9], with_={"ranks": 1})
    (skipped,) = findings(report(tmp_path), "skipped_updates")
    assert "5 of 12 updates" in skipped["evidence"]


@slow
@pytest.mark.parametrize(
    ("fault", "kind", "step"),
    [
        ({"error_at": 6}, "error", 6),
        ({"error_at": 6, "where": "outside", "thread": True}, "error", 5),
        ({"nan_at": 6}, "nan", 6),
    ],
    ids=["error", "error on a thread, between steps", "nan"],
)
def test_a_failure_is_named(tmp_path, fault, kind, step):
    run(tmp_path, with_={"check": False}, **fault)
    failure = asking.failure(tmp_path / "run")
    assert (failure["kind"], failure["rank"], failure["step"]) == (kind, 1, step)
    assert kind == "nan" or line("the error") in failure["where"]
    assert " --" not in failure["advice"] and report(tmp_path)["steps"] == 5


@slow
@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_a_process_that_is_killed_or_gives_up_keeps_its_last_step(tmp_path, ending):
    run(tmp_path, ending=ending, with_={"check": False, "ranks": 1})
    found = hanging.wait_for(tmp_path, "stopped", "finished")
    assert found["state"] == "stopped" and report(tmp_path)["steps"] == 12
    assert ending == "kill" or "exit code 5" in found["evidence"]


IN_A_CHILD = """
def work(): main(); 1 / 0
if __name__ == "__main__":
    import multiprocessing
    multiprocessing.get_context("spawn").Process(target=work).start()
"""


@slow
@pytest.mark.parametrize(
    ("code", "state", "evidence"),
    [
        ("main(); raise SystemExit(3)", "stopped", "exit code 3"),
        ("Trainer.plant = lambda self, _: self.number>1 and exit(4)\nmain()", "stopped", "code 4"),
        ("main(); raise SystemExit(0)", "finished", ""),
        ("try: main(); sys.exit(3)\nexcept SystemExit: pass", "finished", ""),
        ("try: main(); 1 / 0\nexcept Exception: exit(1)", "stopped", "ZeroDivisionError"),
        ("try: main(); sys.exit(0)\nfinally: sys.exit(3)", "stopped", "exit code 3"),
        ("try: main(); raise KeyboardInterrupt\nexcept: sys.exit(130)", "stopped", "code 130"),
        ("main(); import atexit; atexit.register(lambda: sys.exit(3))", "finished", ""),
        (IN_A_CHILD, "stopped", "ZeroDivisionError"),
    ],
    ids=["code", "pass", "zero", "caught", "error", "twice", "interrupt", "atexit", "child"],
)
def test_an_exit_is_read_without_the_launcher(tmp_path, code, state, evidence):
    (plugin := tmp_path / "plugin.py").write_text(
        f"import sys, megatron.hotpath.auto\nfrom own_loop import Trainer, main\n{code}"
    )
    env = {"HOTPATH_DIR": "run", "first": [own_loops.SCRIPT.parent]}
    # Not forked, so that the script's frame is the outermost.
    jobs.run(tmp_path, '{"steps": 3}', script=[plugin], env=env, ranks=1, forked=False, check=False)
    found = hanging.wait_for(tmp_path, "stopped", "finished")
    assert found["state"] == state and evidence in json.dumps(found)


@slow
@pytest.mark.full
def test_a_running_loop_answers_captures(tmp_path):
    found = {}

    def ask(_):
        hanging.wait_until(lambda: (hanging.look(tmp_path).get("step") or 0) > 12)
        for kind in ("audit", "profile"):
            found[kind] = asking.document("capture", tmp_path / "run", kind, "--timeout", 90)
        return True

    run(tmp_path, steps=10**6, rollout=[1.0], with_={"meanwhile": ask, "ranks": 1})
    (audit,) = found["audit"]["answers"]
    assert line("the loop's own wait") in "".join(audit["audit"])
    traced = asking.document("trace", found["profile"]["directory"])
    assert "--" not in "".join(finding["advice"] for finding in traced["findings"])
    assert traced["budget"]["ideal"] > 0


@pytest.mark.parametrize("words", [["-m"], ["-m", "no.such_module"], ["-m", "json.nothing"]])
def test_the_launcher_names_a_missing_module(tmp_path, words):
    job = jobs.run(tmp_path, *words, script=own_loops.LAUNCHER, ranks=1, forked=True, check=False)
    assert job.codes == [2] and "Traceback" not in job.output and "[hotpath]" in job.output


@slow
@pytest.mark.parametrize("way", ["module", "auto", "nothing trains"])
def test_the_other_ways_in(tmp_path, way):
    env = {"HOTPATH_DIR": "run", "first": [own_loops.SCRIPT.parent]}
    script = [*own_loops.LAUNCHER, "-m", "own_loop"]
    if way == "auto":
        (plugin := tmp_path / "plugin.py").write_text(
            "import megatron.hotpath.auto, own_loop\nown_loop.main()"
        )
        script = [plugin]
    steps = 0 if way == "nothing trains" else 6
    job = jobs.run(
        tmp_path, json.dumps({"steps": steps}), script=script, env=env, ranks=1, forked=True
    )
    if steps:
        assert report(tmp_path)["steps"] == steps and "not working" not in job.output
    else:
        assert "step-record is not working: this process ran no training step" in job.output
