"""Timers, the audit and the step record, on CUDA events and autograd's thread."""

import json
import re
import statistics
import time

import pytest
import torch

from megatron.hotpath.commands import main
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.monitors.timers.region import region, timers
from megatron.hotpath.job.step.clock import device_clock
from tests import jobs
from tests.gpu_tests import gpu
from tests.hanging import look, wait_until
from tests.printed import audit, pair, tables
from tests.recorded_steps import lines, ms, recording, step, within

SCRIPTS = jobs.ROOT / "tests/functional_tests"
both_layers = pytest.mark.parametrize("layers", gpu.LAYERS)


def timed(folder, *flags, values=False, **options):
    script = [SCRIPTS / "timed_gpt.py"]
    return gpu.run(folder, *jobs.SMALL, *flags, script=script, values=values, **options)


@both_layers
def test_timers_keep_both_times_and_add_no_wait(tmp_path, layers):
    flags = ["--log-interval", 3, "--timing-log-level", 2, "--hotpath-audit-steps", "8"]
    job = timed(tmp_path, *flags, "--train-iters", 9, layers=layers)
    table = tables(job)["4-6"]
    host, device = pair(table["busy"], "host ")[1], pair(table["busy"], "device ")[1]
    assert device > 4 * 30 and host < device / 4
    assert "| device (" in table["in-backward"]  # on autograd's thread
    assert device < float(job.logged("elapsed time per iteration (ms)")[6]) < 3 * device
    (gate,) = audit(job, "host waits")
    assert re.match(r"  tolist x1 \| [\d.]+ ms \| phase gate", gate)
    assert "file calls: none" in job.output


def test_a_region_behind_a_full_launch_queue_prints_its_device_time():
    x = torch.zeros(1, device="cuda").add_(1)
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)  # cycles: over a second
    with region("queued"):
        for _ in range(3000):  # more launches than the queue holds
            x.add_(1)
    totals = timers["queued"].totals()
    assert totals.time == pytest.approx(totals.device) and totals.device < totals.host / 2


def test_a_region_under_graph_capture_keeps_host_time_only(values):
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with region("around capture"), torch.cuda.graph(graph), region("captured"):
        total += 1
    graph.replay()
    assert total.item() == 1
    assert timers["captured"].totals().calls == 1 and timers["captured"].totals().device == 0
    assert timers["around capture"].totals().device > 0


@both_layers
def test_the_audit_finds_each_kind_of_wait_once(tmp_path, layers):
    flags = ["--log-interval", 6, "--hotpath-audit-steps", 4]
    job = timed(tmp_path, *flags, env={"STRAY_CALLS": 1}, layers=layers)
    sites = audit(job, "host waits")
    planted = {s.split(" x4 | ")[0].strip(): s for s in sites if "in keep_the_gpu_busy" in s}
    kinds = {"implicit read", "cuda", "Stream.synchronize", "synchronize", "Event.synchronize"}
    assert set(planted) == kinds
    assert float(re.search(r"([\d.]+) ms", planted["implicit read"])[1]) > 4 * 30
    in_hook = [site for site in (*sites, *audit(job, "file calls")) if "user_hook" in site]
    assert sorted(site.split()[0] for site in in_hook) == ["item", "open", "read", "stat"]
    assert all("phase backward | thread autograd" in site for site in in_hook)


def test_the_audit_and_the_timers_change_no_loss(tmp_path):
    flags = ["--hotpath-audit-steps", 2, "--timing-log-level", 2, "--train-iters", 3]
    audited = timed(tmp_path / "a", *flags, env={"STRAY_CALLS": 1}, values=True)
    stock = gpu.run(tmp_path / "b", *jobs.SMALL, "--train-iters", 3, *gpu.STOCK)
    assert "audit of step 2" in audited.output
    assert len(stock.losses) == 3 and audited.losses == stock.losses


def test_the_recorder_times_the_gpu_without_waiting_for_it(tmp_path, values):
    x = torch.ones(8, device="cuda")
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with recording(tmp_path, device_clock()):
        with step(), torch.cuda.graph(graph), within(Phase.FORWARD):
            x += 1
        for _ in range(3):
            with step():
                with within(Phase.FORWARD):
                    torch.cuda._sleep(400_000_000)  # cycles: about 0.2 s
                with within(Phase.BACKWARD):
                    time.sleep(0.02)
                with within(Phase.GATE):
                    pass
        assert not torch.cuda.current_stream().query()
    graph.replay()
    assert x.tolist() == [2] * 8
    captured, *_, last = lines(tmp_path)
    assert "device_us" not in captured
    host, device = ms(last["host_us"]), ms(last["device_us"])
    assert device["forward"] > 100 > host["forward"]
    assert device.get("backward", 0) < 5 < host["backward"]


@both_layers
def test_a_job_is_recorded_in_device_time(tmp_path, capsys, layers):
    flags = [*jobs.SMALL, "--train-iters", 20, "--global-batch-size", 4, "--tensorboard-dir", "tb"]
    options = {"env": {"FAULTS": json.dumps({"read": [0, 8, 12]})}, "layers": layers}
    gpu.run(tmp_path, *flags, script=[SCRIPTS / "planted_faults.py"], values=False, **options)
    assert main(["report", str(tmp_path / "tb"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["clock"], result["steps"]) == ("device", 20)
    assert all("device_us" in line for line in lines(tmp_path / "tb/hotpath"))

    # The reads are made on autograd's thread.
    planted = json.loads((tmp_path / "planted-0.json").read_text())["read"]
    finding = result["findings"][0]
    assert finding["cause"] == "file_io"
    assert finding["ms_per_step"] == pytest.approx(sum(planted.values()) / 18, rel=0.25)


def test_a_running_job_gives_its_speed_memory_and_layers(tmp_path, capsys):
    def ask(verb, *words):
        assert main([verb, str(tmp_path / "run"), *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def capture(_):
        wait_until(lambda: (look(tmp_path).get("step") or 0) > 12)
        found.update(ask("capture", "modules"))
        return True

    flags = [*jobs.SMALL, "--train-iters", 2000, "--hotpath-dir", "run", "--log-throughput"]
    # Wide enough for the log's one decimal of a TFLOP/s, and for any GPU still too quick.
    flags += ["--hidden-size", 1024, "--seq-length", 256, "--max-position-embeddings", 256]
    found = {}
    job = gpu.run(tmp_path, *flags, values=False, layers="engine", meanwhile=capture)
    report = ask("report", "--steps", "4-11", "--peak-tflops", 100)
    logged = job.logged("throughput per GPU (TFLOP/s/GPU)")
    mean = statistics.harmonic_mean(float(logged[step]) for step in range(4, 12))
    assert report["tflops_per_gpu"] == pytest.approx(mean, rel=0.1)
    assert report["mfu"] == pytest.approx(report["tflops_per_gpu"] / 100, rel=1e-3)
    assert "launch_bound" in [finding["cause"] for finding in report["findings"]]
    (memory,) = report["memory"]
    weights = 4 * 12 * 1024**2 * 2
    assert weights < memory["allocated"] <= memory["reserved"] < memory["total"]
    assert 0 < memory["headroom"] <= memory["total"] - memory["reserved"]
    parts = {(each["layer"], each["part"]): each for each in found["answers"][0]["modules"]}
    assert all(parts[2, "mlp"][key] > 0 for key in ("forward_ms", "backward_ms"))
    assert parts[2, "mlp"]["activation_bytes"] >= 256 * 4096 * 2
