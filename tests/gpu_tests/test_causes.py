"""The counted causes on the GPU's path through the recorder."""

from megatron.hotpath.analysis.sources.records.reader import load_run
from tests import causes
from tests.gpu_tests import gpu


def train(folder, plants, *flags, **options):
    return causes.train(folder, plants, "--bf16", *flags, run=gpu.run, layers="engine", **options)


def test_a_compile_in_every_step_is_not_taken_for_other_causes(tmp_path):
    job = train(tmp_path, {"recompile": [0]}, "--global-batch-size", 2, values=False)
    found, budget = job.report["found"], job.report["budget"]
    assert job.report["clock"] == "device" and "`padded`" in found["recompile"]["evidence"]
    assert not found.keys() & {"launch_bound", "file_io"}
    assert budget["recompile"] > 3 * (budget["unexplained"] + budget.get("gc", 0))


def test_grouped_experts_are_counted_and_a_healthy_job_has_no_such_finding(tmp_path):
    flags = [*causes.EXPERTS, "--expert-model-parallel-size", 2, "--moe-grouped-gemm"]
    flags += ["--moe-token-dispatcher-type", "alltoall", *causes.SAVES, *causes.EVALUATES]
    job = train(tmp_path, {}, *flags, "--train-iters", 8, ranks=2)
    causes.assert_none_is_found(job)
    assert (load_run(tmp_path / "record").counts["expert_tokens"].sum(axis=0) == 2048).all()


def test_bad_ids_and_a_slow_writer_are_found(tmp_path):
    flags = ["--tensor-model-parallel-size", 2, *causes.SAVES, "--train-iters", 8]
    job = train(tmp_path, {"bad_ids": [0], "slow_disk": [1]}, *flags, ranks=2)
    assert causes.BAD_IDS in job.outputs[0] and causes.BAD_IDS in job.report["warnings"][0]
    assert job.report["save"]["write"]["slowest_rank"] == 1
    assert job.report["found"]["checkpoint"]["ranks"] == [1]
