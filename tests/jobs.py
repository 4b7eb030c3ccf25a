"""Starts real Megatron jobs on loopback, and reads what they print."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

from tests import forking

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "pretrain_gpt.py"
CORES = ("0.16.1", "0.17.1", "0.18.2", "0.19.2", "0.20.1", "0.21.0")
INSTALLED = metadata.version("megatron-core")

# A later flag overrides an earlier one, so a test appends what it wants changed.
MODEL = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64
    --max-position-embeddings 64 --micro-batch-size 2 --global-batch-size 8
    --lr 1e-3 --train-iters 6 --log-interval 1 --eval-iters 0 --eval-interval 1000
    --num-workers 0 --distributed-timeout-minutes 3
""".split()
MOCK = ["--mock-data", "--tokenizer-type", "NullTokenizer", "--vocab-size", "256"]
OVERLAP = ["--use-distributed-optimizer", "--overlap-grad-reduce", "--overlap-param-gather"]
SMALL = [*MODEL, *MOCK, *OVERLAP, "--bf16", "--ddp-bucket-size", "10000"]


def fetched(name, *requirements):
    """A folder with those packages, to put on PYTHONPATH. Fetched once."""
    folder = ROOT / ".cache" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_name(f"{folder.name}-partial")
            shutil.rmtree(partial, ignore_errors=True)
            install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
            options = ["-q", "--compile-bytecode", "--target", partial]
            subprocess.run([*install, *options, *requirements], check=True)
            partial.rename(folder)
    return folder


def core(version):
    return fetched(f"cores/{version}", "--no-deps", f"megatron-core=={version}")


def free_port():
    """Below the ports that Linux hands out, which another job's gloo may take before ours binds."""
    while True:
        port = 10_000 + secrets.randbelow(19_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def environment(device="cpu", core_version=None, first=(), **more):
    """The caller's environment, without its HOTPATH_* settings or those that `more` sets to None.

    `first` heads the Python path.
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith("HOTPATH_")}
    paths = [
        *first,
        None if core_version in (None, INSTALLED) else core(core_version),
        ROOT,
        env.get("PYTHONPATH"),
    ]
    env["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device:
        env["HOTPATH_DEVICE"] = device
    return {name: str(value) for name, value in (env | more).items() if value is not None}


@dataclasses.dataclass
class Job:
    folder: Path
    codes: list  # one exit code per process
    outputs: list  # and its stdout and stderr together

    @property
    def output(self):
        return "\n".join(self.outputs)

    def logged(self, name):
        """Step -> a field of Megatron's log line, such as "lm loss", as printed."""
        pattern = rf"iteration +(\d+)/ *\d+ \|.*? {re.escape(name)}: +(\S+) \|"
        return {int(step): value for step, value in re.findall(pattern, self.output)}

    @property
    def losses(self):
        return self.logged("lm loss")


def run(
    folder,
    *flags,
    script=(SCRIPT,),
    ranks=2,
    device="cpu",
    core_version=None,
    env=None,
    prefix=(),
    torchrun=False,
    forked=False,
    check=True,
    timeout=300,
    meanwhile=None,
):
    """Run `python SCRIPT FLAGS` in `folder` on each rank.

    The ranks are started directly, which keeps their exit codes and output apart and shows a rank
    that hangs, where torchrun would kill it. `prefix` goes before python, with {rank} filled in.
    `forked` ranks start from a process that has torch imported, which saves most of the time.
    `meanwhile` is called with the processes. If it returns True, they are killed.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    port = free_port()
    words = [str(word) for word in (*script, *flags)]
    base = environment(device, core_version, **(env or {}))
    if torchrun:
        options = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
        starts = [([sys.executable, "-m", "torch.distributed.run", *options.split(), *words], base)]
    else:
        base |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        starts = [
            (
                [*(str(word).format(rank=rank) for word in prefix), sys.executable, *words],
                base | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            )
            for rank in range(ranks)
        ]

    logs = [folder / f"output-{index}.txt" for index in range(len(starts))]
    processes = []
    for (command, variables), log in zip(starts, logs, strict=True):
        if forked:
            processes.append(forking.Rank(words, folder, variables, log))
            continue
        with open(log, "w") as file:
            processes.append(
                subprocess.Popen(
                    command, cwd=folder, env=variables, stdout=file, stderr=file, process_group=0
                )
            )
    deadline = time.monotonic() + timeout
    try:
        if meanwhile and meanwhile(processes):
            return Job(folder, [], [log.read_text(errors="replace") for log in logs])
        while None in (codes := [process.poll() for process in processes]):
            if time.monotonic() > deadline or (check and any(codes)):
                break
            time.sleep(0.05)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    job = Job(folder, codes, [log.read_text(errors="replace") for log in logs])
    tails = "\n\n".join(output[-4000:] for output in job.outputs)
    assert None not in codes and not (check and any(codes)), f"exit codes {codes}\n{tails}"
    return job


def probe(folder, *flags, plan=None, script=SCRIPT, run=run, **options):
    """Run under tools/step_probe.py. `job.steps[rank]` is what it saw."""
    options.setdefault("forked", not options.get("prefix"))
    command = (ROOT / "tools" / "step_probe.py", folder, json.dumps(plan or {}), script)
    job = run(folder, *flags, script=command, **options)
    job.steps = [json.loads(f.read_text())["steps"] for f in sorted(job.folder.glob("probe-*"))]
    return job


def numbers(job):
    """Every rank's losses and gradient norms, at full precision."""
    return [[(s["step"], s["loss"], s["grad_norm"]) for s in steps] for steps in job.steps]
