"""A piece of advice as data, and its wording for one job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron.hotpath.formats.advice import names, other_loops
from megatron.hotpath.formats.advice.names import Changes
from megatron.hotpath.formats.advice.setup import Memory, Setup

type Condition = Callable[[Setup], object]


@dataclass(frozen=True, eq=False)
class Remedy:
    """A change of flags or variables, with the jobs that may be told to make it.

    In the words, `{set}` is the settings with their values, and `{names}` is the settings alone,
    for a value that the user chooses. `{unset}` is the settings that the change takes away.
    """

    words: str | Callable[[Setup], str]  # a command, with no capital and no full stop
    changes: Changes | Callable[[Setup], Changes]
    applies: Sequence[Condition] = ()  # all must hold
    conflicts: Sequence[Condition] = ()  # none may hold
    restates: Sequence[str] = ()  # settings to name even if the record has that value already
    # Flags that the change must take away if the job has them, which no record shows.
    drops: Callable[[Setup], Sequence[str]] = lambda setup: ()
    takes: Memory | None = None
    no_room: str = ""  # the sentence for a job that the remedy would fit, but for that memory
    # The words for a job whose settings are not known, with the condition that we could not check.
    # Without them, such a job does not get the remedy.
    unchecked: str = ""
    # The rest is for loops other than Megatron-LM's and Bridge's. The words where `applies` or
    # `conflicts` reads what such a loop does not record. They state the conditions instead.
    unrecorded: str = ""
    # The words for a loop that has no name for a setting. Without them, it does not get the remedy.
    plain: str = ""
    # What to append about the loop's own part, which no record shows.
    proviso: Callable[[Setup], str] = lambda setup: ""

    def changes_for(self, setup: Setup) -> Changes:
        """Return the changes that this job has not made yet."""
        wanted = self.changes(setup) if callable(self.changes) else self.changes
        if not setup.known:
            return wanted
        return {
            setting: value
            for setting, value in wanted.items()
            if setting in self.restates
            or (setup.has(setting) if value is None else setup.get(setting) != value)
        }

    def _has_names(self, setup: Setup) -> bool:
        return not setup.other_loop or all(map(setup.name, self.changes_for(setup)))

    def _is_allowed(self, setup: Setup) -> bool:
        if not (self._has_names(setup) or self.plain):
            return False
        if setup.other_loop and self.unrecorded:
            return bool(self.changes_for(setup))
        if not setup.known:
            return bool(self.unchecked)
        return (
            all(condition(setup) for condition in self.applies)
            and not any(condition(setup) for condition in self.conflicts)
            and bool(self.changes_for(setup))
        )

    def fits(self, setup: Setup) -> bool:
        return self._is_allowed(setup) and (self.takes is None or setup.has_room(self.takes))

    def lacks_room(self, setup: Setup) -> bool:
        return self._is_allowed(setup) and not self.fits(setup)

    def spelled(self, setup: Setup) -> str:
        """Return the settings to add, with their values, as this job's user writes them."""
        changes = self.changes_for(setup).items()
        joint = ", " if setup.loop in ("bridge", "core") else " "
        spelled = (names.spell(*each, setup.loop) for each in changes if each[1] is not None)
        return _for_rl_too(joint.join(spelled))

    def worded(self, setup: Setup) -> str:
        """Return the remedy's words for this job, or "" if it does not fit."""
        if not self.fits(setup):
            return ""
        if not self._has_names(setup):
            return self.plain
        words = self.words if setup.known else self.unchecked
        if setup.other_loop and self.unrecorded:
            words = self.unrecorded
        words = words if isinstance(words, str) else words(setup)
        changes = self.changes_for(setup)
        added = " and ".join(setup.name(each) for each in changes if changes[each] is not None)
        unset = " and ".join(setup.name(each) for each in changes if changes[each] is None)
        if unset and "{unset}" not in words:
            added += f" in place of {unset}"
        spelled = self.spelled(setup) + (f" in place of {unset}" if unset else "")
        drops = "".join(f", and without {flag} if the job has it" for flag in self.drops(setup))
        proviso = self.proviso(setup) if setup.other_loop else ""
        return words.format(set=spelled, names=_for_rl_too(added), unset=unset) + drops + proviso


def _for_rl_too(options: str) -> str:
    """Add where verl's RL keeps the options that its fine-tuning keeps under `engine`."""
    return options + other_loops.ENGINE_IN_RL if "engine." in options else options


def sentences(setup: Setup, *parts: Remedy | str) -> str:
    """Return a sentence for each remedy that fits the job, or that only its memory rules out.

    A part that is a string is a whole sentence, and is kept in its place.
    """
    found = []
    for part in parts:
        if isinstance(part, str):
            found.append(part)
        elif words := part.worded(setup):
            found.append(f"{words[0].upper()}{words[1:]}.")
        elif part.lacks_room(setup):
            found.append(part.no_room)
    first, note, rest = " ".join(dict.fromkeys(filter(None, found))).partition(
        other_loops.ENGINE_IN_RL
    )
    return first + note + rest.replace(note, "")  # once is enough


def either(setup: Setup, *parts: Remedy | str) -> str:
    """Return `a, b, or c`, of the remedies that fit the job and of the parts that are strings."""
    ways = [way for part in parts if (way := part if isinstance(part, str) else part.worded(setup))]
    return f"{', '.join(ways[:-1])}, or {ways[-1]}" if ways[1:] else "".join(ways)
