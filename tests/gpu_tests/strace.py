"""The file calls that the kernel sees in a step, on the training thread and on autograd's."""

import re
import shutil

import pytest

needed = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

# -Y adds each thread's name.
PREFIX = ("strace", "-f", "--seccomp-bpf", "-Y", "-e", "trace=%file,connect", "-o", "calls")


def calls(folder, step):
    """(thread, call) pairs, from a job that tools/step_probe.py marked."""
    lines = re.findall(r"^(\d+)<(.*?)> +(\w+\(.*)", (folder / "calls").read_text(), re.MULTILINE)
    start, end = (
        next(index for index, line in enumerate(lines) if f'"/step-probe/{number}"' in line[2])
        for number in (step, step + 1)
    )
    training = lines[start][0]
    return [
        ("training" if thread == training else "autograd", call)
        for thread, name, call in lines[start + 1 : end]
        if thread == training or name.startswith("pt_autograd")
    ]
