"""Ranks forked from a server that has imported torch, but neither Megatron nor hotpath."""

import atexit
import functools
import gc
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
# None of these may ask for GPUs, as torch.utils.cpp_extension does: a child could then use none.
_context.set_forkserver_preload(
    [
        "numpy",
        "onnxscript",  # for Transformer Engine, if it is there
        "torch",
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch.utils.tensorboard",
        "transformers.models.auto.tokenization_auto",  # Megatron imports it for any tokenizer
    ]
)


def _python(words, folder, env, log):
    gc.freeze()  # or each collection would copy all of the server's pages
    os.setpgid(0, 0)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    import torch

    torch.set_num_threads(1)
    if simulated := sys.modules.get("simulated"):
        simulated.follow_the_environment()
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    try:
        if words[0] == "-m":
            sys.path.insert(0, os.getcwd())
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(words[0]).parent))
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them


def _exit_if_cuda_is_spoilt():
    import torch

    sys.exit(torch.cuda._is_in_bad_fork())


@functools.cache
def leaves_cuda_usable():
    """Some versions of torch ask for GPUs while they are being imported."""
    (child := _context.Process(target=_exit_if_cuda_is_spoilt)).start()
    child.join()
    return child.exitcode == 0


class Rank:
    """As much of subprocess.Popen as tests/jobs.py needs."""

    def __init__(self, words, folder, env, log):
        self._process = _context.Process(target=_python, args=(words, folder, env, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
