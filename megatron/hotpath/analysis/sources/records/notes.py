"""Keeps what one rank's notes say, in a size that does not grow with the number of steps."""

from collections import Counter
from dataclasses import dataclass, field

from megatron.hotpath.formats.record import SAVE_PARTS, BadTokens, Compile, End, Model, Note, Save


@dataclass
class Notes:
    # The latest for each function, place and phase.
    compiles: dict[tuple[str, str, str], Compile] = field(default_factory=dict)
    bad_tokens: BadTokens | None = None
    models: dict[int, Model] = field(default_factory=dict)  # by number
    ends: dict[int, End] = field(default_factory=dict)  # likewise
    saves: int = 0
    save_own_us: Counter[str] = field(default_factory=Counter)  # by part, over all those saves
    save_wait_us: int = 0

    def add(self, note: Note, window: range) -> None:
        """Keep a note if it bears on the steps in `window`."""
        match note:
            case Compile() if note.step < window.stop:  # later compiles of it may have no note
                self.compiles[note.function, note.where, note.phase] = note
            case Model():
                self.models[note.number] = note
            case End():
                self.ends[note.model] = note
            case BadTokens():
                self.bad_tokens = self.bad_tokens or note
            case Save() if note.step in window:
                self.saves += "finish" not in note.own_us
                self.save_wait_us += note.wait_us
                for part, us in note.own_us.items():
                    self.save_own_us[part if part in SAVE_PARTS else "other"] += us
