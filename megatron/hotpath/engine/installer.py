"""Applies each swap as soon as its module is imported, and undoes them all.

A process may import several training loops and run one. So a swap that fails under one loop takes
out only that loop's swaps at first, and the rest of its patch when that loop is chosen.

A patch steps aside if a function that it stands in for differs from every supported release.
"""

import importlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from megatron.hotpath.engine import edits
from megatron.hotpath.engine.import_hook import ImportHook
from megatron.hotpath.engine.patch import CannotApply, NotNeeded, Patch, State, Status, Swap
from megatron.hotpath.engine.slot import Slot
from megatron.hotpath.engine.usage import Usage

# The key of the loop that is found from Megatron Core's own calls, when no other loop runs.
ANY_LOOP = "megatron.core.pipeline_parallel.schedules"

_NO_LOOP = "the training loop is not Megatron-LM's or Bridge's"


def _not_known(targets: Sequence[str]) -> str:
    return f"{', '.join(targets)} {'are' if targets[1:] else 'is'} not the code that hotpath knows"


def _why_no_import(module: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = module.partition(".")[0]
        if error.name.partition(".")[0] == package and sys.modules.get(package) is None:
            return f"{package} is not available"
    return f"cannot import {module}: {error}"


class Engine:
    def __init__(
        self, patches: Sequence[Patch], disabled: Mapping[str, str], forced: Collection[str] = ()
    ) -> None:
        """Prepare to apply `patches`, of which the later wrap the earlier.

        `disabled` maps a patch's name to why it is off. The `forced` patches never step aside.
        """
        self.edited: set[str] = set()  # functions that differ from the releases, on any rank
        self.aside: set[str] = set()  # patches that stepped aside for an edited function
        self._forced = forced
        self._snapshot = edits.Snapshot(())
        self._patches = patches
        self._disabled = disabled
        self.loop: str | None = None  # the one that runs, or is expected to
        self._is_training = False
        self._skipped: dict[tuple[str, str | None], str] = {}  # by patch and loop
        self._unapplied: dict[Swap, str] = {}  # with the reason; their patches stay
        self._order = {swap: i for i, swap in enumerate(s for p in patches for s in p.swaps)}
        self._loops = {swap.loop for swap in self._order if swap.loop}
        self._waiting = {s for p in patches if p.name not in disabled for s in p.swaps}
        self._slots: dict[str, Slot] = {}
        self._just_imported: set[str] = set()
        self._busy = False
        self._usage = Usage()
        watched = {swap.module for swap in self._waiting} | {p.after for p in patches if p.after}
        self._hook = ImportHook(watched | self._loops, self._on_import)
        self._late = {swap for swap in self._waiting if swap.late}
        self._waiting -= self._late
        self._imported_before = set(filter(self._imported, watched))

    def install(self) -> None:
        for patch in self._patches:
            if patch.on_install and patch.name not in self._disabled:
                patch.on_install()
        sys.meta_path.insert(0, self._hook)
        for name in self._disabled:
            self._skip_dependants(name, State.DISABLED, None)
        self._apply_ready()

    def uninstall(self) -> None:
        if self._hook not in sys.meta_path:
            return
        for patch in reversed(self._patches):
            if patch.on_uninstall:
                patch.on_uninstall()
        sys.meta_path.remove(self._hook)
        self._waiting.clear()
        for slot in reversed(self._slots.values()):
            self._stack(slot, [])
        self._usage.close()

    def choose(self, loop: str | None) -> None:
        """Set the training loop that this process runs, and apply its failures to whole patches."""
        self.loop = loop
        for patch in self._patches:
            if why := self._skipped.get((patch.name, loop)):
                self._skip(patch, why, None)
        self.compare()

    def begin_training(self, loop: str) -> None:
        """Choose the loop that has begun to train, and take out what only another loop can use."""
        self.loop, self._is_training = loop, True
        for patch in self._patches:
            if loop != ANY_LOOP:
                self._skip(patch, "another loop is training", ANY_LOOP)
            elif self._lacks_its_loop(patch):
                # They wait again, since the script may yet call a known loop.
                idle = {swap for _, swap in self._in_use([patch]) if swap.loop is None}
                self._take_out(idle)
                self._waiting |= idle
        self._waiting |= (due := {swap for swap in self._late if swap.loop == loop})
        self._late -= due
        self.choose(loop)

    def _lacks_its_loop(self, patch: Patch) -> bool:
        if self.loop == ANY_LOOP:
            return patch.needs_loop and all(swap.loop != ANY_LOOP for swap in patch.swaps)
        return patch.needs_loop and self.loop is None

    def compare(self) -> None:
        """Compare every function that a patch stands in for, as it is now, with the releases'."""
        self._import_targets(self.loop)
        targets = dict.fromkeys(name for _, swap in self._in_use() for name in swap.stood_for)
        edits.import_modules(targets)
        self.step_aside_for(edits.differing(targets))

    def compare_on_this_rank(self) -> bool:
        """Compare the functions again during training, and return whether a patch stepped aside.

        This leaves out the patches that are `fixed_once_training`. It also leaves out each swap's
        own target, because a function that a script assigns there replaces ours, and so does run.
        """
        if not self._snapshot.is_stale():
            return False
        before, bypassed = len(self.aside), self._bypassed()
        self.edited.update(edits.differing(bypassed))
        self._step_aside(patch for patch in self._patches if not patch.fixed_once_training)
        return len(self.aside) > before

    def step_aside_for(self, edited: Iterable[str]) -> None:
        self.edited.update(edited)
        self._step_aside(self._patches)

    def _step_aside(self, patches: Iterable[Patch]) -> None:
        for patch in patches:
            if patch.name not in self._forced and (edited := self._edited_under(patch)):
                why = (
                    f"stepped aside: {_not_known(edited)}; --hotpath-enable {patch.name} forces it"
                )
                skipped = set(self._skipped)
                self._skip(patch, why, None)
                self.aside.update(name for name, _ in self._skipped.keys() - skipped)
        self._snapshot = edits.Snapshot(self._bypassed())

    def _in_use(self, patches: Iterable[Patch] | None = None) -> Iterator[tuple[Patch, Swap]]:
        for patch in self._patches if patches is None else patches:
            for swap in patch.swaps:
                slot = self._slots.get(swap.target)
                # A loop of the user's own may call the functions of any other.
                matters = swap.loop in (None, self.loop) or self.loop == ANY_LOOP
                if slot and swap in slot.swaps and matters:
                    yield patch, swap

    def _edited_under(self, patch: Patch) -> list[str]:
        stood_for = (name for _, swap in self._in_use([patch]) for name in swap.stood_for)
        return [name for name in dict.fromkeys(stood_for) if name in self.edited]

    def _bypassed(self) -> set[str]:
        return {
            name
            for patch, swap in self._in_use()
            for name in swap.stood_for
            if not patch.fixed_once_training and name != swap.target
        }

    def statuses(self) -> list[Status]:
        self._import_targets(self.loop)
        return [self._status(patch) for patch in self._patches]

    def failures_under(self, loop: str) -> dict[str, str]:
        """Return the patches that cannot apply under that loop, each with the reason."""
        self._import_targets(loop)
        return {name: why for (name, under), why in self._skipped.items() if under == loop}

    def _import_targets(self, loop: str | None) -> None:
        """Import the modules that swaps still wait for, so that a moved module counts as failed."""
        self._apply_ready()
        for patch in filter(self._may_begin, self._patches):
            for swap in patch.swaps:
                if swap in self._waiting and swap.loop in (None, loop) and not swap.if_imported:
                    try:
                        importlib.import_module(swap.module)
                    except Exception as error:
                        self._waiting.discard(swap)
                        why = _why_no_import(swap.module, error)
                        self._give_up(patch, swap, why, harmless=swap.optional)
        self._apply_ready()

    def _apply_ready(self) -> None:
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
        self._apply_ready()

    def _imported(self, name: str) -> bool:
        module = sys.modules.get(name)
        running = getattr(getattr(module, "__spec__", None), "_initializing", False)
        return module is not None and (not running or name in self._just_imported)

    def _may_begin(self, patch: Patch) -> bool:
        if self._lacks_its_loop(patch):
            # Apply it early if a loop that it can use is imported, before scripts copy its targets.
            usable = self._loops - {ANY_LOOP} | {swap.loop for swap in patch.swaps if swap.loop}
            if self._is_training or not any(map(self._imported, usable)):
                return False
        return patch.after is None or self._imported(patch.after)

    def _next_ready(self) -> tuple[Patch, Swap] | None:
        for patch in filter(self._may_begin, self._patches):
            for swap in patch.swaps:
                if swap in self._waiting and self._imported(swap.module):
                    return patch, swap
        return None

    def _apply(self, patch: Patch, swap: Swap) -> None:
        self._waiting.remove(swap)
        module = sys.modules[swap.module]
        try:
            swap.check(module)
            slot = self._slots.get(swap.target) or Slot(module, swap, self._usage)
            self._stack(slot, sorted([*slot.swaps, swap], key=self._order.__getitem__))
            self._slots[swap.target] = slot
        except (NotNeeded, CannotApply) as why:
            self._give_up(patch, swap, str(why), harmless=isinstance(why, NotNeeded))
        except Exception as error:
            # We are inside someone's import, where an ImportError might be swallowed.
            self._give_up(patch, swap, f"{swap.target}: {error!r}", harmless=False)
        else:
            whole = [name for name in swap.stood_for if self._imported(name.partition(":")[0])]
            if edited := edits.differing(whole):
                self.step_aside_for(edited)

    def _stack(self, slot: Slot, swaps: list[Swap]) -> None:
        stale = slot.value
        slot.stack(swaps)
        if slot.aliases and slot.value is not stale:
            for other in self._slots.values():
                if other is not slot and other.original is stale:
                    other.rebase(slot.value)

    def _give_up(self, patch: Patch, swap: Swap, why: str, harmless: bool) -> None:
        if harmless or swap.provides:
            self._unapplied[swap] = why
        else:
            self._skip(patch, why, None if swap.loop == self.loop else swap.loop)

    def _skip(self, patch: Patch, why: str, loop: str | None) -> None:
        """Take out the patch's swaps for that loop, or all of its swaps if `loop` is None."""
        self._skipped.setdefault((patch.name, loop), why)
        gone = {swap for swap in patch.swaps if loop in (None, swap.loop)}
        self._waiting -= gone
        self._late -= gone
        self._take_out(gone)
        self._skip_dependants(patch.name, State.SKIPPED, loop)

    def _take_out(self, swaps: set[Swap]) -> None:
        for slot in self._slots.values():
            if swaps.intersection(slot.swaps):
                self._stack(slot, [swap for swap in slot.swaps if swap not in swaps])
                slot.retire(swaps)

    def _skip_dependants(self, name: str, state: State, loop: str | None) -> None:
        for patch in self._patches:
            if name in patch.requires and patch.name not in self._disabled:
                self._skip(patch, f"needs {name}, which is {state}", loop)

    def _status(self, patch: Patch) -> Status:
        if patch.name in self._disabled:
            return Status(patch, State.DISABLED, self._disabled[patch.name])
        if why := self._skipped.get((patch.name, None)):
            return Status(patch, State.SKIPPED, why)
        if self._lacks_its_loop(patch):
            return Status(patch, State.SKIPPED, _NO_LOOP)
        unused = self._late | {swap for swap in self._waiting if swap.if_imported}
        swaps = [s for s in patch.swaps if s.loop in (None, self.loop) and s not in unused]
        is_known = self.loop not in (None, ANY_LOOP)
        if not swaps:
            why = "this training loop does not have the fault" if is_known else _NO_LOOP
            return Status(patch, State.NOT_NEEDED, why)
        if waiting := next((swap for swap in swaps if swap in self._waiting), None):
            return Status(patch, State.SKIPPED, f"{patch.after or waiting.module} is not imported")
        applied = [swap for swap in swaps if swap not in self._unapplied]
        lost = [
            f"without {swap.provides}: {self._unapplied[swap]}"
            for swap in swaps
            if swap.provides and swap in self._unapplied
        ]
        if not applied:
            state = State.SKIPPED if lost else State.NOT_NEEDED
            return Status(patch, state, self._unapplied[swaps[0]])
        if edited := self._edited_under(patch):
            lost.append(f"forced, though {_not_known(edited)}")
        if edited := edits.edited_in_place(name for swap in applied for name in swap.trusts):
            lost.append(f"may wait as stock does: {_not_known(edited)}")
        if patch.if_late and any(swap.module in self._imported_before for swap in applied):
            lost.append(patch.if_late)
        loops = {swap.loop for swap in patch.swaps} - {None}
        if loops and not is_known and self.loop not in loops:
            lost.append(f"to Megatron Core alone: {_NO_LOOP}")
        calls = [self._usage.called[swap] for swap in applied if swap in self._usage.called]
        return Status(patch, State.APPLIED, "; ".join(lost), any(calls) if calls else None)
