"""Pretrain a GPT on patched Megatron Core 0.18 or later, with upstream's flags."""

import importlib.util
import time

from megatron.hotpath import install
from megatron.hotpath.base import console
from megatron.hotpath.base.errors import UsageError


def main() -> None:
    started = time.time()
    install()

    from megatron.hotpath.job.patches.startup.patch import stop_without_a_device

    stop_without_a_device()
    if importlib.util.find_spec("megatron.training") is not None:
        from megatron.training import arguments

        if hasattr(arguments, "parse_and_validate_args"):
            from megatron.hotpath.gpt.pretraining import pretrain_gpt

            return pretrain_gpt(started)
    console.stop(
        UsageError(
            "this script needs Megatron Core 0.18 or later; run an older checkout's own with "
            "-m megatron.hotpath.run CHECKOUT/pretrain_gpt.py"
        )
    )
