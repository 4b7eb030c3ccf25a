"""Finds the patches that change a job's numbers, in as few launches as it can.

A launch costs minutes, so no set of patches is tried twice, and the patches that the user has
enabled are suspected first. One of those is found in one launch, and any other in about seven.
"""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence

from megatron.hotpath.formats.verification import PatchState


class Bisection:
    def __init__(self, patches: Sequence[PatchState], differs: Callable[[list[str]], bool]) -> None:
        """Prepare to search the applied `patches`, which together are known to change the numbers.

        `differs` launches the job with the given patches disabled, and compares it with stock.
        """
        self._patches = [patch for patch in patches if not patch.disabled]
        self._launch = differs
        self._enabled = [patch.name for patch in self._patches if patch.enabled]
        self._suspects = set(self._with_dependants(self._enabled))
        applied = [patch.name for patch in self._patches if patch.applied]
        # Each patch stays after those that it requires, so any start of this list can run.
        self._order = sorted(applied, key=self._suspects.__contains__)
        self._known = {frozenset[str](): False, frozenset(applied): True}
        self.at_fault: list[str] = []
        self.together: list[list[str]] = []  # groups of which no member does harm alone

    def run(self) -> list[str]:
        """Fill `at_fault`, and return patches without which a launch had stock's numbers."""
        off: list[str] = []
        while self._differs(left := [name for name in self._order if name not in off]):
            group = self._smallest_group(left)
            self.at_fault += [name for name in group if name not in self.at_fault]
            if len(group) > 1:
                self.together.append(group)
            off = self._with_dependants([*off, group[-1]])
        return off

    def _smallest_group(self, pool: list[str]) -> list[str]:
        """Return patches of `pool` that change the numbers together, with none to spare."""
        group: list[str] = []
        while pool:
            index = self._first_needed(pool, group)
            group, pool = [pool[index], *group], pool[:index]
            # That the user had to enable a patch is reason enough not to look for a partner.
            if group[-1] in self._enabled or self._differs(group):
                break
        return group

    def _first_needed(self, pool: list[str], group: list[str]) -> int:
        """Return the least index such that `group` and the pool up to that patch differ."""

        def differs_up_to(index: int) -> bool:
            return self._differs([*pool[: index + 1], *group])

        low, high = 0, len(pool) - 1
        trusted = sum(name not in self._suspects for name in pool)
        if 0 < trusted <= high:
            low, high = (0, trusted - 1) if differs_up_to(trusted - 1) else (trusted, high)
        return bisect.bisect_left(range(len(pool)), True, low, high, key=differs_up_to)

    def _differs(self, names: Iterable[str]) -> bool:
        on = set(names)
        for patch in reversed(self._patches):
            if patch.name in on:
                on.update(patch.requires)
        key = frozenset(on.intersection(self._order))
        if key not in self._known:
            self._known[key] = self._launch(self._with_dependants(set(self._order) - on))
        return self._known[key]

    def _with_dependants(self, names: Collection[str]) -> list[str]:
        """Add the patches that need these. A job stops if a flag asks for one that cannot apply."""
        found: list[str] = []
        for patch in self._patches:
            if patch.name in names or any(name in found for name in patch.requires):
                found.append(patch.name)
        return found
