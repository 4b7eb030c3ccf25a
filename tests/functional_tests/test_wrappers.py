"""Users read stacks, so each of Megatron's functions has at most one wrapper of ours."""

import json
import re

import pytest

from megatron.hotpath.job import catalog
from tests import jobs
from tests.comparing import STOCK

FLAGS = [*jobs.SMALL, "--tensorboard-dir", "tb", "--save", "saved", "--save-interval", 4]
FLAGS += ["--eval-interval", 4, "--eval-iters", 1, "--exit-duration-in-mins", 99]
FLAGS += ["--exit-signal-handler", "--hotpath-enable", "steady-gc,pipeline-waits"]
WRAPPED = {"train_step", "forward_step", "backward_step", "step", "training_log", "evaluate"}
WRAPPED |= {"should_run_forward_backward", "save_checkpoint_and_time", "save_checkpoint"}
WRAPPED |= {"checkpoint_and_decide_exit", "maybe_finalize_async_save", "finalize_model_grads"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    script = [jobs.ROOT / "tests/functional_tests/print_stacks.py"]
    folder = tmp_path_factory.mktemp("wrappers")
    return jobs.run(folder, *FLAGS, script=script, ranks=1, forked=True, check=False)


def test_no_function_in_a_step_is_behind_two_wrappers(job):
    found = json.loads((job.folder / "wrappers.json").read_text())
    assert {name: len(found[name]) for name in WRAPPED} == dict.fromkeys(WRAPPED, 1)
    targets = {swap.qualname.rpartition(".")[2] for p in catalog.PATCHES for swap in p.swaps}
    targets -= {"get_args", "get_run_config"}  # our own code calls these, which is not wrapping
    assert {name: found[name] for name in targets if len(found.get(name, ())) > 1} == {}


def test_a_traceback_has_no_two_frames_of_ours_together(job):
    traceback = job.output.rpartition("Traceback (most recent call last)")[2]
    files = re.findall(r'File "(.*)", line \d+, in (.*)', traceback)
    ours = "".join("o" if re.search("/hotpath/(job|engine)/", file) else "-" for file, _ in files)
    assert "LookupError: planted" in traceback and ours.count("o") == 3 and "oo" not in ours
    assert [name for _, name in files].count("train") == 1


def test_a_scripts_callable_objects_still_run_under_our_hooks(tmp_path):
    script = [jobs.ROOT / "tests/functional_tests/wrap_with_objects.py"]
    stock, patched = (
        jobs.run(tmp_path / str(i), *jobs.SMALL, *more, script=script, ranks=1, forked=True)
        for i, more in enumerate([STOCK, ["--hotpath-dir", "run"]])
    )
    ran = [re.findall(r"the script's object ran (.*)", job.output) for job in (stock, patched)]
    assert ran[0] == ran[1] and ran[0].count("train") == 1 and ran[0].count("train_step") == 6
    assert patched.losses == stock.losses and len(stock.losses) == 6
