"""Tells a job's errors from its exits and interrupts."""

import sys
from typing import Any, TypeGuard


def is_an_error(error: BaseException | None) -> TypeGuard[BaseException]:
    return isinstance(error, Exception) or bool(checkpoint_failures(error))


def checkpoint_failures(error: BaseException | None) -> dict[int, tuple[BaseException, Any]]:
    """Return each rank's error, if this is torch's error for a failed save or load.

    torch raises that on all ranks, and it is no `Exception`.
    """
    module = sys.modules.get("torch.distributed.checkpoint.api")
    is_one = isinstance(error, getattr(module, "CheckpointException", ()))
    return getattr(error, "failures", {}) if is_one else {}
