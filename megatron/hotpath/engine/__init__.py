"""Puts patches in, takes them out, and reports their state."""

from megatron.hotpath.engine.hooks import Call
from megatron.hotpath.engine.installer import ANY_LOOP, Engine
from megatron.hotpath.engine.patch import ITSELF, CannotApply, NotNeeded, Patch, State, Status, Swap

__all__ = [
    "ANY_LOOP",
    "ITSELF",
    "Call",
    "CannotApply",
    "Engine",
    "NotNeeded",
    "Patch",
    "State",
    "Status",
    "Swap",
]
