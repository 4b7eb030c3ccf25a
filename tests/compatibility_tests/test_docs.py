"""Runs every example in the docs, with its placeholders filled in and its sizes made tiny."""

import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from megatron.hotpath.engine import Engine, State
from tests import jobs, recipes, simgpu, venvs
from tests.printed import tables

PAGES = [*jobs.ROOT.glob("*.md"), *jobs.ROOT.glob("docs/*.md")]


def examples(language):
    fence = re.compile(rf"^ *```{language}\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(textwrap.dedent(text), id=f"{page.relative_to(jobs.ROOT)}-{number}")
        for page in sorted(PAGES)
        for number, text in enumerate(fence.findall(page.read_text()), 1)
    ]


def test_every_block_says_what_it_is():
    for page in PAGES:
        opening = re.findall(r"^ *```(.*)", page.read_text(), re.MULTILINE)[::2]
        assert set(opening) <= {"sh", "python", "text"}, page


IN_A_MODEL = """
import runpy, sys
from megatron.core.transformer.mlp import MLP

def forward(self, hidden, *args, _forward=MLP.forward, **kwargs):
    self.router = lambda hidden: hidden.sum()
    exec({!r})
    return _forward(self, hidden, *args, **kwargs)

MLP.forward = forward
runpy.run_module("megatron.hotpath.gpt", run_name="__main__")
"""


@pytest.mark.parametrize("text", examples("python"))
def test_python(tmp_path, text):
    if "PATCH = " in text:
        exec(text, names := {"__name__": __name__})
        (engine := Engine([names["PATCH"]], {})).install()
        try:
            assert engine.statuses()[0].state is State.APPLIED
            assert sys.modules["megatron.core.utils"].divide(6, 3) == 2
            assert engine.statuses()[0].called
        finally:
            engine.uninstall()
        return
    venvs.write_files(tmp_path, {"mine.py": IN_A_MODEL.format(text)})
    flags = [*jobs.SMALL, "--log-interval", 3, "--eval-interval", 3, "--eval-iters", 1]
    script = ["-m", "megatron.hotpath.run", "mine.py"]
    job = jobs.run(tmp_path, *flags, script=script, ranks=1, forked=True)
    assert "validation loss at iteration 3" in job.output and "router" in tables(job)["4-6"]


MODEL = shlex.join([*jobs.MODEL, "--train-iters", "14", "--global-batch-size", "4"])
FILLED_IN = {
    "torchrun ... ": "torchrun --nproc-per-node 2 ",
    "pretrain_gpt.py ...": f"pretrain_gpt.py {MODEL} {shlex.join(jobs.MOCK)}",
    "--num-layers 32 ...": f"{MODEL} {shlex.join(jobs.MOCK)} --global-batch-size 16",
    "gpt2 ...": f"gpt2 {MODEL} --split 1,0,0",
    "openai-community/gpt2": "runs/demo/tokenizer",  # which needs no download
    "--nnodes 16 --nproc-per-node 8": "--nnodes 1 --nproc-per-node 2",
    "$HEAD:29500": "127.0.0.1:$PORT",
    "--data-path ...": "--data-path data/corpus_text_document --seq-length 64 --compute-ms 1 "
    "--micro-batch-size 1 --steps 50",
    "--seq-length 8192": "--seq-length 64",
    "--compute-ms 100": "--compute-ms 1",
    "2TB": "2MB",
    "1000-1200": "3-10",
    " DIR": " runs/demo",
    "BEFORE AFTER": "runs/demo runs/demo",
    "COMMAND...": "python -c 'import torch; assert torch.ones(1).cuda().is_cuda'",
    " /data/": " $HOME/data/",
    " /scratch/": " $HOME/",
    " /shared/": " $HOME/",
}
# Programs that need a cluster, or have tests of their own. Each checks what it is given.
STAND_INS = {
    "make": 'cd "$ROOT" && /usr/bin/make --dry-run "$@"',
    "docker": 'for word; do [[ $word != *=* ]] || grep "^ARG ${word%=*}=" Dockerfile; done',
    "sbatch": 'bash -n "${@: -1}"',
    "srun": 'exec "${@:3}"',
    "nsys": 'shift; while [[ $1 == -* ]]; do shift; done; exec "$@"',
    "torchrun": 'exec python -m torch.distributed.run --master-port "$PORT" "$@"',
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A clone in which `make demo` has run, with the files that the pages speak of."""
    home = tmp_path_factory.mktemp("demo")
    venvs.run("cp", "-r", "examples", "tools", "pretrain_gpt.py", "Dockerfile", home, cwd=jobs.ROOT)
    (home / ".venv").symlink_to(sys.prefix)
    programs = {f"bin/{name}": f"#!/bin/bash -e\n{body}\n" for name, body in STAND_INS.items()}
    venvs.write_files(home, programs)
    shell(
        home,
        f"""
        examples/demo.sh
        gzip <runs/demo/corpus.jsonl >corpus.jsonl.gz
        mkdir data Megatron-LM
        for end in bin idx; do cp runs/demo/corpus_text_document.$end data; done
        cp -r {venvs.SITE}/megatron Megatron-LM
        """,
    )
    return home


def shell(home, text):
    path = f"{home}/bin:{Path(sys.executable).parent}:/usr/bin:/bin"
    env = jobs.environment(PATH=path, HOME=home, ROOT=jobs.ROOT, PORT=jobs.free_port())
    env["HOTPATH_CACHE_DIR"] = simgpu.CACHE
    env |= recipes.tiny() | {"GPUS_PER_NODE": "1", "TRAIN_ITERS": "14", "GLOBAL_BATCH_SIZE": "2"}
    # Activating the environment would put the real torchrun first, on a fixed port.
    text = text.replace(". .venv/bin/activate", "test -f .venv/bin/activate")
    return venvs.run("bash", "-euo", "pipefail", "-c", text, cwd=home, env=env, timeout=500)


# on_gpu/test_bridge.py runs that page's.
@pytest.mark.full
@pytest.mark.parametrize("text", [e for e in examples("sh") if "bridge" not in e.id])
def test_shell(demo, tmp_path, text):
    for placeholder, value in FILLED_IN.items():
        text = text.replace(placeholder, value)
    home = shutil.copytree(demo, tmp_path / "home", symlinks=True)
    shell(home, text)
