"""Our pretrain_gpt.py with a hang, a crash or a harmless delay in it.

PLANT names the function to call, and GUILTY the rank. The file `planted` appears when the fault
strikes, and a fault that can end does so when the file `go-on` appears.
"""

import contextlib
import ctypes
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from megatron import hotpath
from tests.step_number import step as step_number

hotpath.install()

from megatron.core.datasets.gpt_dataset import GPTDataset  # noqa: E402
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator  # noqa: E402
from megatron.training import checkpointing, training  # noqa: E402

from megatron.hotpath.gpt import main, pretraining, step  # noqa: E402

GUILTY = os.environ["RANK"] == os.environ["GUILTY"]
STEP = 5
SECONDS = float(os.environ.get("SECONDS", 0))


def due():
    if now := GUILTY and step_number() == STEP:
        Path("planted").touch()
    return now


def planted_sleep():
    Path("planted").touch()
    while not Path("go-on").exists():
        time.sleep(0.5)


def before(owner, name, action):
    original = getattr(owner, name)

    def planted(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    setattr(owner, name, planted)


def in_forward(action):
    before(pretraining, "forward_step", lambda: due() and action())


def sleep():
    in_forward(planted_sleep)


def gil():
    def planted_hold():
        ctypes.PyDLL(None).sleep(1000)

    in_forward(planted_hold)


def stop():
    def planted_stop():
        if not Path("go-on").exists():
            time.sleep(3)  # so that its last heartbeat is from here
            os.kill(os.getpid(), signal.SIGSTOP)

    in_forward(planted_stop)


def skip():
    """The last stage does not share the gradient of the tied embedding."""
    finalize = sys.modules["megatron.core.distributed.finalize_model_grads"]
    share = finalize._allreduce_word_embedding_grads
    finalize._allreduce_word_embedding_grads = lambda *a, **k: due() or share(*a, **k)


def sizes():
    def planted_all_reduce():
        # gloo's ring then has fewer rounds on one rank, each of the usual size, so nothing raises.
        torch.distributed.all_reduce(torch.zeros(2**21 if due() else 2**22))

    before(pretraining, "forward_step", planted_all_reduce)


def order():
    """The first stage waits for a gradient before it has sent the activations."""
    send = P2PCommunicator.send_forward

    def planted_receive(self, outputs, *args, **kwargs):
        if due():
            self.recv_backward(
                [outputs[0].shape if type(outputs) is list else outputs.shape], False
            )
        return send(self, outputs, *args, **kwargs)

    P2PCommunicator.send_forward = planted_receive


def loader():
    fetch = GPTDataset.__getitem__

    def planted_fetch(self, index):
        if GUILTY and index > 60:
            planted_sleep()
        return fetch(self, index)

    GPTDataset.__getitem__ = planted_fetch


def writer():
    def write_in_a_child():
        if GUILTY:
            (child := multiprocessing.Process(target=planted_sleep)).start()
            child.join()

    before(checkpointing, "generate_state_dict", write_in_a_child)


def start_up():
    before(training, "build_train_valid_test_data_iterators", lambda: GUILTY and planted_sleep())


def evaluation():
    def forward_step(loader, model):
        if GUILTY and not model.training:
            planted_sleep()
        return step.forward_step(loader, model)

    pretraining.forward_step = forward_step


def shutdown():
    before(training, "print_datetime", lambda: GUILTY and step_number() >= 12 and planted_sleep())


def stream():
    def clog():
        if due():
            torch.cuda._sleep(10**12)

    before(step, "_check", clog)


def crash():
    def planted_error():
        try:
            raise MemoryError("no room\n\x1b[31m")
        finally:
            raise KeyError("a range that was not closed")

    in_forward(planted_error)


def kill():
    in_forward(lambda: os.kill(os.getpid(), signal.SIGKILL))


def segfault():
    def planted_read():
        ctypes.string_at(0)

    in_forward(planted_read)


def dawdle():
    """A slow first step, a long save and a long evaluation, on one rank whose clock is wrong."""

    def compute():
        until = time.monotonic() + SECONDS
        while GUILTY and time.monotonic() < until:
            pass

    def write():
        with open("slowly", "wb", buffering=0) as file:
            for _ in range(int(2 * SECONDS) * GUILTY):
                file.write(bytes(4096))
                time.sleep(0.5)

    def forward_step(loader, model):
        if not model.training:
            time.sleep(GUILTY * 0.5)
        elif not computed:
            computed.append(compute())
        return step.forward_step(loader, model)

    computed, pretraining.forward_step = [], forward_step
    before(checkpointing, "generate_state_dict", write)
    clock = time.time
    time.time = lambda: clock() - 3600 * GUILTY


def busy():
    """It computes with the GIL held, and then writes a file while every sync queues behind it."""
    syncs_go_on, sync = threading.Event(), os.fdatasync
    os.fdatasync = lambda fd: (syncs_go_on.wait(), sync(fd))

    def planted_export():
        Path("planted").touch()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(int(SECONDS))
        with contextlib.suppress(KeyboardInterrupt):
            re.match("(a+)+b", "a" * 99)
        syncs_go_on.clear()
        with open("export", "wb", buffering=0) as file:
            for _ in range(20):
                file.write(bytes(4096)), time.sleep(0.5)
        syncs_go_on.set()

    syncs_go_on.set()
    before(
        pretraining,
        "forward_step",
        lambda: due() and not Path("export").exists() and planted_export(),
    )


def leak():
    def planted_upload():
        url = f"https://me:{os.environ['PLAIN']}@store.example/x?Signature={os.environ['PLAIN']}"
        raise OSError(f"403 for {url} with {os.environ['MY_API_KEY']}")

    def with_own_flags(parser):
        for flag in ("--metrics-backend", "--auth-mode"):
            parser.add_argument(flag)
        parser.add_argument("--retries", type=int)
        return refuse(parser)

    refuse, pretraining._refuse_before_validation = (
        pretraining._refuse_before_validation,
        with_own_flags,
    )
    in_forward(planted_upload)


def tenth():
    def planted_stall():
        time.sleep(0.8)

    def now_and_then():
        if GUILTY and step_number() % 10 == 0 and step_number() not in stalled:
            stalled.append(step_number())
            planted_stall()

    stalled = []
    before(pretraining, "forward_step", now_and_then)


def until_told():
    """Steps of a steady length, and an end when `go-on` appears."""
    before(pretraining, "forward_step", lambda: Path("go-on").exists() or time.sleep(0.2))


if __name__ == "__main__":
    globals()[os.environ["PLANT"]]()
    main()
