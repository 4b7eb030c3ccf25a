"""Applies each swap as soon as its module is imported, and undoes them all."""

import sys
from collections.abc import Mapping, Sequence

from megatron.hotpath.engine.import_hook import ImportHook
from megatron.hotpath.engine.patch import CannotApply, NotNeeded, Patch, State, Status, Swap
from megatron.hotpath.engine.slot import Slot
from megatron.hotpath.engine.usage import Usage


class Engine:
    def __init__(self, patches: Sequence[Patch], disabled: Mapping[str, str]) -> None:
        """`disabled` maps a patch's name to why it is off. Later patches wrap earlier ones."""
        self._patches = patches
        self._disabled = disabled
        self._skipped: dict[str, str] = {}
        self._not_needed: dict[Swap, str] = {}
        self._order = {swap: i for i, swap in enumerate(s for p in patches for s in p.swaps)}
        self._waiting = {s for p in patches if p.name not in disabled for s in p.swaps}
        self._slots: dict[str, Slot] = {}
        self._just_imported: set[str] = set()
        self._busy = False
        self._usage = Usage()
        watched = {swap.module for swap in self._waiting} | {p.after for p in patches if p.after}
        self._hook = ImportHook(watched, self._on_import)

    def install(self) -> None:
        sys.meta_path.insert(0, self._hook)
        for name in self._disabled:
            self._skip_dependants(name, State.DISABLED)
        self.apply_ready()

    def uninstall(self) -> None:
        if self._hook not in sys.meta_path:
            return
        sys.meta_path.remove(self._hook)
        self._waiting.clear()
        for slot in reversed(self._slots.values()):
            slot.stack([], self._usage)
        self._usage.close()

    def statuses(self) -> list[Status]:
        self.apply_ready()
        return [self._status(patch) for patch in self._patches]

    def apply_ready(self) -> None:
        if self._busy:  # a `replace` imported a watched module; the loop below will see it
            return
        self._busy = True
        try:
            while ready := self._next_ready():
                self._apply(*ready)
        finally:
            self._busy = False

    def _on_import(self, name: str) -> None:
        self._just_imported.add(name)
        self.apply_ready()

    def _imported(self, name: str) -> bool:
        module = sys.modules.get(name)
        running = getattr(getattr(module, "__spec__", None), "_initializing", False)
        return module is not None and (not running or name in self._just_imported)

    def _next_ready(self) -> tuple[Patch, Swap] | None:
        for patch in self._patches:
            if patch.after is None or self._imported(patch.after):
                for swap in patch.swaps:
                    if swap in self._waiting and self._imported(swap.module):
                        return patch, swap
        return None

    def _apply(self, patch: Patch, swap: Swap) -> None:
        self._waiting.remove(swap)
        module = sys.modules[swap.module]
        try:
            swap.check(module)
            slot = self._slots.get(swap.target) or Slot(module, swap)
            slot.stack(sorted([*slot.swaps, swap], key=self._order.__getitem__), self._usage)
            self._slots[swap.target] = slot
        except NotNeeded as why:
            self._not_needed[swap] = str(why)
        except CannotApply as why:
            self._skip(patch, str(why))
        except Exception as error:
            # We are inside someone's import, where an ImportError might be swallowed.
            self._skip(patch, f"{swap.target}: {error!r}")

    def _skip(self, patch: Patch, why: str) -> None:
        self._skipped[patch.name] = why
        self._waiting.difference_update(patch.swaps)
        for slot in self._slots.values():
            kept = [swap for swap in slot.swaps if swap not in patch.swaps]
            if kept != slot.swaps:
                slot.stack(kept, self._usage)
        self._skip_dependants(patch.name, State.SKIPPED)

    def _skip_dependants(self, name: str, state: State) -> None:
        for patch in self._patches:
            if name in patch.requires and patch.name not in {*self._disabled, *self._skipped}:
                self._skip(patch, f"needs {name}, which is {state}")

    def _status(self, patch: Patch) -> Status:
        if patch.name in self._disabled:
            return Status(patch, State.DISABLED, self._disabled[patch.name])
        if patch.name in self._skipped:
            return Status(patch, State.SKIPPED, self._skipped[patch.name])
        unused = {swap: f"{swap.module} is not imported" for swap in self._waiting}
        unused |= self._not_needed
        applied = [swap for swap in patch.swaps if swap not in unused]
        if not applied:
            return Status(patch, State.NOT_NEEDED, unused[patch.swaps[0]] if patch.swaps else "")
        calls = [self._usage.called[swap] for swap in applied if swap in self._usage.called]
        return Status(patch, State.APPLIED, called=any(calls) if calls else None)
