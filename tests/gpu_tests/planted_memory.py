"""Our GPT script, with the use of GPU memory that PLANT names. Sizes are shares of the GPU."""

import contextlib
import ctypes
import os
import time

from megatron import hotpath

hotpath.install()

import torch  # noqa: E402

from megatron.hotpath.gpt import main, pretraining  # noqa: E402
from megatron.hotpath.job.step import phases  # noqa: E402

PLANT = os.environ["PLANT"]
AT = 4
kept, done = [], set()
plain_forward = pretraining.forward_step


def take(share):
    total = torch.cuda.get_device_properties(0).total_memory
    return torch.empty(int(share * total), dtype=torch.uint8, device="cuda")


def cuda_malloc(share):
    size = ctypes.c_size_t(int(share * torch.cuda.mem_get_info()[1]))
    return ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), size)


def first_time(key):
    return key not in done and not done.add(key)


def leak(model):
    if first_time(phases.step):
        kept.append(take(0.06))


def caught(model):
    """Survive an error, and keep one buffer more from the first evaluation on."""
    if not model.training and first_time("buffer"):
        kept.append(take(0.1))
    if phases.step == AT:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            take(2)


def backward(model):
    def too_much(gradient):
        take(0.999)

    def hook(module, args, output):
        output[0].register_hook(too_much)

    if first_time("hook"):
        model.module.module.decoder.layers[1].mlp.linear_fc1.register_forward_hook(hook)


def fragments(model):
    """Leave a small tensor in each of many large segments, and then ask for one more."""
    if phases.step == AT and first_time("fragments"):
        large = []
        for _ in range(8):
            take(0.1)
            large.append(take(0.09))
            kept.append(take(0.01))
        large.clear()
        take(0.4)


def another_user(model):
    if phases.step == AT:
        assert not cuda_malloc(0.7)
        take(0.4)


def library(model):
    """Fill torch's cache, and then ask CUDA itself, as NCCL and cuBLAS do."""
    if phases.step == AT:
        take(0.9)
        if cuda_malloc(0.2):
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")


def slow_leak(model):
    if first_time(phases.step):
        kept.append(torch.empty(1 << 20, dtype=torch.uint8, device="cuda"))
        time.sleep(0.2)


def forward_step(loader, model, *rest, **options):
    globals().get(PLANT, id)(model)
    return plain_forward(loader, model, *rest, **options)


if PLANT == "save":  # torch gathers the error from the ranks, and raises another that holds it
    from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner

    MCoreSavePlanner.create_local_plan = lambda self: take(0.999)

pretraining.forward_step = forward_step
main()
