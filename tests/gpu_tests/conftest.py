"""These tests run on a real GPU or on the simulated one: `make test-gpu` chooses."""

import contextlib

import pytest
import torch

from tests import simgpu
from tests.gpu_tests import gpu


@pytest.fixture(scope="session", autouse=True)
def counted_waits():
    """Every process that a test starts has the counter in front of its CUDA runtime."""
    if not torch.cuda.device_count():
        pytest.skip("needs a GPU; `make test-gpu` simulates one")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", gpu.preload_with_counter())
        yield


@pytest.fixture
def values():
    """For a test that reads results from the GPU in its own process."""
    if simgpu.active():
        from simulated.values import computing
    with computing() if simgpu.active() else contextlib.nullcontext():
        yield


def pytest_terminal_summary(terminalreporter):
    if simgpu.active():
        terminalreporter.write_line("These tests ran on the SIMULATED GPU, not on a real one.")
    elif count := torch.cuda.device_count():
        name = torch.cuda.get_device_name()
        terminalreporter.write_line(f"These tests ran on a real GPU: {count} x {name}.")
