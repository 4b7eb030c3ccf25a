"""A planted NaN is named with its module and its rank, and the job ends as it would have."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests import asking, jobs, nans
from tests.functional_tests import planting
from tests.nans import FC1

LAYER_0, LAYER_1 = "decoder.layers.0", "decoder.layers.1"
OFF = ["--hotpath-disable", "nan-origin"]


@pytest.mark.parametrize(
    "layout", ["tp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dp", "pp"))]
)
def test_each_module_rank_and_pass(tmp_path, layout):
    plants = [
        *nans.matrix(layout),
        ("wrapped", FC1, 1),
        ("inf", f"{LAYER_0}.self_attention.linear_proj", 0),
        ("function", f"{LAYER_1}.self_attention.core_attention", 1),
        ("root", f"{LAYER_0}.mlp", 0),
        ("loss", "", 1),
        ("weight_gradient", FC1, 1),
    ]
    once = [("once backward", FC1, 1), ("once forward", f"{LAYER_0}.mlp", 0)]
    job = nans.plant(tmp_path, [*plants, *once], *nans.LAYOUTS[layout])
    nans.assert_traced(job, plants)
    assert job.codes == [17, 17]

    # Every plant takes two batches of 8: one for itself, and one for the step that follows.
    for index, ((how, _, rank), failure) in enumerate(zip(plants, job.failures, strict=False)):
        before = (2 * rank if layout == "dp" else 0) + 8 + 16 * index
        before += 0 if how == "weight_gradient" else 4 if layout == "dp" else 2
        assert failure["nan"]["samples"] == [before, before + 1]

    backward, forward = job.failures[-2:]
    assert (backward["rank"], backward["module"]) == (1, FC1)
    # Once the loss is bad, nothing tells the ranks of one model apart.
    assert forward["nan"]["ranks"] == ([0] if layout == "dp" else [0, 1])
    assert (forward["rank"], forward["where"]) == (0 if layout == "dp" else None, None)
    for failure in (backward, forward):
        assert failure["nan"]["came_back"] is False and "Suspect the GPU" in failure["advice"]
    assert "did not come back" in job.outputs[0]
    history = forward["nan"]["history"]
    assert {row["step"]: f"{row['loss']:.3f}" for row in history} == {
        step: f"{float(job.losses[step]):.3f}" for step in range(forward["step"])[-8:]
    }
    assert all(row["grad_norm"] > 0 and row["loss_scale"] == 1 for row in history)


def test_weights_masked_logits_and_a_stop_with_no_folder_to_save_in(tmp_path):
    plants = [
        ("weight", FC1, 1),
        ("loss", "", 0),
        ("forward", "", 1),
        ("backward", FC1, 0),
        ("huge_gradient", FC1, 1),
        ("forward", FC1, 1),
    ]
    flags = ["--vocab-size", 300, "--tensor-model-parallel-size", 2]
    flags += "--recompute-granularity full --recompute-method uniform".split()
    job = nans.plant(
        tmp_path, plants, *flags, "--recompute-num-layers", 2, env={"MASKED_LOGITS": 1}
    )
    places = [f"{FC1}.weight", "the loss function", "GPTModel", FC1, f"{FC1}.weight", FC1]
    assert [(each["where"], each["rank"]) for each in job.failures] == [
        (where, rank) for where, (_, _, rank) in zip(places, plants, strict=True)
    ]
    assert "earlier checkpoint" in job.failures[0]["advice"]
    assert "norm overflowed" in job.failures[4]["evidence"]

    page = tmp_path / "page.html"
    shown = asking.text("status", tmp_path / "run")
    shown += asking.text("report", tmp_path / "run", "--html", page)
    assert "TypeError" in job.output and "TypeError" not in shown + page.read_text()
    assert page.read_text().index(FC1) < page.read_text().index("Gradient norm")


@pytest.mark.slow
def test_virtual_stages(tmp_path):
    plants = [
        (how, f"decoder.layers.{layer}.mlp.linear_fc1", layer % 2)
        for layer in range(4)
        for how in ("forward", "backward")
    ]
    flags = [*nans.LAYOUTS["pp"], "--num-layers", 4, "--num-layers-per-virtual-pipeline-stage", 1]
    job = nans.plant(tmp_path, [*plants, ("once backward", FC1, 1)], *flags)
    nans.assert_traced(job, plants)
    assert f"this module is {LAYER_0}.mlp.linear_fc1" in job.failures[4]["evidence"]
    assert (job.failures[-1]["rank"], job.failures[-1]["module"]) == (1, FC1)


@pytest.mark.slow
def test_experts(tmp_path):
    expert = f"{LAYER_0}.mlp.experts.local_experts.1.linear_fc2"
    plants = [(how, expert, rank) for how in ("forward", "backward") for rank in (0, 1)]
    plants += [(how, f"{LAYER_1}.mlp.router", 1) for how in ("weight_gradient", "function")]
    flags = "--num-experts 4 --expert-model-parallel-size 2 --moe-router-topk 2".split()
    flags += "--moe-token-dispatcher-type alltoall --disable-bias-linear".split()
    nans.assert_traced(nans.plant(tmp_path, plants, *flags), plants)


@pytest.mark.parametrize(
    ("step", "flags", "code"),
    [(1, nans.LAYOUTS["pp"], 17), (3, [*nans.LAYOUTS["tp"], "--rerun-mode", "disabled"], 1)],
    ids=["first-step", "reruns-disabled"],
)
def test_where_megatron_would_not_run_the_step_again(tmp_path, step, flags, code):
    plants = [("backward", FC1, 1)]
    job = nans.plant(tmp_path, plants, *flags, env={"FIRST": step})
    nans.assert_traced(job, plants)
    assert job.codes == [code, code] and "First rerun" not in job.output
    assert job.failures[0]["nan"]["samples"] == [8 * step - 6, 8 * step - 5]


@pytest.mark.slow
def test_the_checkpoint_is_the_same_and_a_resume_traces_it_again(tmp_path):
    flags = ["--save", "saved", "--load", "saved", "--save-interval", 100, "--hotpath-dir", "run"]
    saved = {}
    for name, more in ("with", []), ("without", OFF):
        job = planting.plant(tmp_path / name, "bucket 1 3 always", *flags, *more)
        failure = asking.failure(job.folder / "run")
        assert (job.codes, failure["kind"], failure["rank"]) == ([16, 16], "nan", 1)
        dcp_to_torch_save(job.folder / "saved/iter_0000002", job.folder / "all.pt")
        state = torch.load(job.folder / "all.pt", weights_only=False)
        tensors = {k: v.tolist() for k, v in state.items() if isinstance(v, torch.Tensor)}
        objects = {k: repr(v) for k, v in state.items() if k.startswith(("rng", "rerun"))}
        assert tensors and objects
        saved[name] = tensors, objects, job.tracked
    assert saved["with"] == saved["without"]

    job = planting.plant(tmp_path / "with", "bucket 1 3 always", *flags)
    failure = asking.failure(job.folder / "run")
    assert (failure["rank"], failure["where"]) == (1, f"{LAYER_0}.mlp.linear_fc1.weight")
    assert "from the checkpoint" in failure["evidence"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "flags", "kind"),
    [
        ("bucket 0 3 always", ["--hotpath-disable", "deferred-checks"], "nan"),
        ("bucket 0 9 always", ["--error-injection-rate", 1], "error"),
    ],
    ids=["stocks-checks", "a-finite-value"],
)
def test_the_watchdog_alone_knows_why_megatron_stopped(tmp_path, what, flags, kind):
    job = planting.plant(tmp_path, what, *flags, "--hotpath-dir", "run", ranks=1)
    failure = asking.failure(tmp_path / "run")
    assert job.codes != [0] and (failure["kind"], failure["rank"]) == (kind, 0)
    assert "found NaN" in failure["evidence"] and "TypeError" not in failure["evidence"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kind"), [(["--no-check-for-nan-in-loss-and-grad"], "nan"), (["--fp16"], None)]
)
def test_with_no_check_it_is_a_failure_only_if_it_reached_the_weights(tmp_path, flags, kind):
    small = [word for word in jobs.SMALL if word != "--bf16"]
    env = {"PLANT": "bucket 0 4 always"}
    flags = [*small, *flags, "--train-iters", 4, "--hotpath-dir", "run"]
    jobs.run(tmp_path, *flags, script=[planting.SCRIPT], env=env, ranks=1, forked=True)
    failure = asking.failure(tmp_path / "run")
    assert (failure and (failure["kind"], failure["step"])) == (kind and (kind, 4))


@pytest.mark.slow
def test_a_nan_that_is_older_than_the_kept_steps_gets_no_step(tmp_path):
    flags = [*jobs.SMALL, "--no-check-for-nan-in-loss-and-grad", "--train-iters", 14]
    options = {"script": [planting.SCRIPT], "env": {"PLANT": "bucket 0 2 always"}, "forked": True}
    jobs.run(tmp_path, *flags, "--hotpath-dir", "run", ranks=1, **options)
    failure = asking.failure(tmp_path / "run")
    assert (failure["kind"], failure["step"]) == ("nan", None) and "log" in failure["advice"]


@pytest.mark.slow
def test_a_bad_loss_that_only_the_rerun_checks_is_not_taken_for_a_bad_gradient(tmp_path):
    job = nans.plant(tmp_path, [("forward", FC1, 1)], "--rerun-mode", "report_stats")
    assert [job.failures[0][key] for key in ("kind", "rank", "phase")] == ["nan", 1, "forward"]
