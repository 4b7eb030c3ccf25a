"""Puts patches in and takes them out. Nothing else in the package assigns to Megatron."""

from megatron.hotpath.engine.installer import Engine
from megatron.hotpath.engine.patch import CannotApply, NotNeeded, Patch, State, Status, Swap

__all__ = ["CannotApply", "Engine", "NotNeeded", "Patch", "State", "Status", "Swap"]
