import os
import sys

import pytest

from megatron import hotpath
from megatron.hotpath.base import cores, settings
from megatron.hotpath.engine import State, banner, current
from tests import jobs


def test_without_a_training_loop_only_the_cores_patches_claim_to_apply(megatron_with):
    with megatron_with():
        assert cores.imported()[0] == os.environ.get("EXPECTED_CORE", jobs.INSTALLED)
        states = {status.patch.name: status.state for status in current.statuses()}
    skipped = {name for name, state in states.items() if state is State.SKIPPED}
    assert skipped == {
        "grad-norm",
        "logged-norms",
        "step-record",
        "audit",
        "watchdog",
        "nan-origin",
        "dashboard",
        "profiler",
    }
    for name in ("call-info", "nvtx-names", "nvtx-decorator", "deferred-checks"):
        assert states[name] is State.APPLIED


def test_installing_twice_does_nothing_and_undo_restores_every_alias(megatron_with):
    with megatron_with(disable="all") as core:
        from megatron.core.transformer import mlp

        stock = core.utils.nvtx_range_push
    with megatron_with():
        patched = mlp.nvtx_range_push
        hotpath.install()
        assert patched is mlp.nvtx_range_push is core.utils.nvtx_range_push is not stock
    assert mlp.nvtx_range_push is core.utils.nvtx_range_push is stock


def test_a_wanted_patch_that_cannot_apply_stops_the_run(megatron_with, monkeypatch, capsys):
    with megatron_with(disable="phases"):
        banner.print_changes()
        monkeypatch.setattr(settings, "current", settings.parse(["--nvtx-ranges"], {})[0])
        with pytest.raises(SystemExit, match="1"):
            banner.print_changes()
        monkeypatch.undo()
    assert "--nvtx-ranges needs the patch nvtx-ranges" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "error"),
    [({"number": 1.5}, TypeError), ({"number": -1}, ValueError), ({"tokens": "8"}, TypeError)],
)
def test_a_step_refuses_what_is_no_count(given, error):
    with pytest.raises(error, match=f"hotpath.step: {min(given)} must be"), hotpath.step(**given):
        pass


def test_a_wheel_needs_no_make(megatron_with, monkeypatch):
    with megatron_with(disable="all"):
        from megatron.core.datasets import utils

        monkeypatch.setenv("PATH", "")
        utils.compile_helpers()
        monkeypatch.undo()
    with pytest.raises((SystemExit, FileNotFoundError)):
        sys.modules[utils.__name__].compile_helpers()
