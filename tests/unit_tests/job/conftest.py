"""These run on whichever Megatron Core is importable; tests/compatibility_tests supplies more."""

import contextlib
import os
import sys
from unittest import mock

import pytest

from megatron import hotpath


@pytest.fixture(scope="session")
def megatron_with():
    """`with megatron_with(disable="all")`: Megatron Core on the CPU, as the one rank of a job."""
    import torch

    @contextlib.contextmanager
    def installed(disable=""):
        variables = {
            "HOTPATH_DEVICE": "cpu",
            "HOTPATH_DISABLE": disable,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "argv", ["test"]):
            hotpath.install()
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            try:
                import megatron.core

                yield megatron.core
            finally:
                torch.distributed.destroy_process_group()
                hotpath.uninstall()

    if torch.cuda.device_count():
        pytest.skip("the CPU stand-ins need a process that sees no GPU: set CUDA_VISIBLE_DEVICES=")
    return installed


@pytest.fixture(scope="session")
def core_minor(megatron_with):
    with megatron_with() as core:
        return core.package_info.MINOR
