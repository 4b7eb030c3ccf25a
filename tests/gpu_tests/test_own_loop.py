"""A loop of one's own on the GPU: its times on the device, its last step and its memory."""

import functools
import json

from tests import asking, hanging, own_loops
from tests.gpu_tests import gpu
from tests.own_loops import findings, losses, report

# The loop builds its own layers, so no library need be hidden.
on_the_gpu = functools.partial(gpu.run, layers="engine")


def run(folder, *, with_=(), **options):
    return own_loops.run(folder, run=on_the_gpu, with_={"ranks": 1, **dict(with_)}, **options)


def test_a_killed_worker_keeps_its_last_step_with_the_gpus_times(tmp_path):
    options = {"critic": True, "rollout": [0.5], "extras": True, "steps": 6}
    job = run(tmp_path, ending="kill", with_={"check": False}, **options)
    stock = own_loops.stock(tmp_path / "stock", run=on_the_gpu, with_={"ranks": 1}, **options)
    assert losses(job) == losses(stock) and len(losses(job)[0]) == 12
    lines = map(json.loads, (tmp_path / "run/rank-00000.jsonl").read_text().splitlines())
    assert [each["step"] for each in lines if "device_us" in each] == list(range(1, 13))
    found = report(tmp_path)
    assert found["clock"] == "device" and found["seconds"]["outside"] >= 0.5


def test_a_leak_is_found_and_its_end_explained(tmp_path):
    run(tmp_path, steps=10**4, leak=6 << 30, with_={"check": False, "values": False})
    failure = asking.failure(tmp_path / "run")
    assert (failure["kind"], failure["phase"]) == ("gpu_memory", "outside")
    assert "own_loop.py" in failure["where"]
    assert " --" not in failure["advice"] and findings(report(tmp_path), "gpu_memory_growth")
    assert hanging.look(tmp_path)["state"] == "stopped"


COMPILED = """
import sys, torch, own_loop
(trainer,) = own_loop.start(own_loop.Options(plain=True, adams=1))
model = own_loop.GPTModel(trainer.gpt.config, own_loop.get_gpt_layer_local_spec(), 128, 32).cuda()
optimizer, compiled = torch.optim.SGD(model.parameters()), torch.compile(model, backend="eager")
update = torch.compile(lambda: optimizer.step(), backend="eager")
for trainer.number in range(1, 8):
    optimizer.zero_grad()
    trainer.forward(None, compiled)[0].mean().backward()
    update()
optimizer.zero_grad()
"""


def test_a_compiled_model_and_update_are_followed(tmp_path):
    (script := tmp_path / "compiled.py").write_text(COMPILED)
    env = {"first": [own_loops.SCRIPT.parent], "HOTPATH_DIR": "run"}
    on_the_gpu(tmp_path, script=[*own_loops.LAUNCHER, script], env=env, values=False)
    found = report(tmp_path)
    assert found["steps"] == 7 and found["phases"]["forward"]["ms"] > 0
    assert found["counts_per_step"]["skipped_updates"] == 0
