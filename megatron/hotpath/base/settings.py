"""Our flags and their HOTPATH_* variables. A flag wins over its variable.

They are taken off the command line before Megatron parses it. Megatron saves its `args` in every
checkpoint, and nothing of ours belongs there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import parse_steps


@dataclass(frozen=True)
class Settings:
    device: str = "cuda"
    disable: frozenset[str] = frozenset()
    enable: frozenset[str] = frozenset()
    dir: Path | None = None
    audit_steps: range | None = None  # numbered from 1, as in Megatron's log
    timers_interval: int | None = None
    hang_seconds: float | None = None
    given: frozenset[str] = frozenset()  # every flag the user gave, Megatron's included

    def record_dir(self, tensorboard_dir: str | None) -> Path | None:
        if self.dir is not None:
            return self.dir
        return Path(tensorboard_dir, "hotpath") if tensorboard_dir else None


def _device(text: str) -> str:
    if text not in ("cuda", "cpu"):
        raise ValueError("choose cuda or cpu")
    return text


def _names(text: str) -> frozenset[str]:
    return frozenset(filter(None, (name.strip() for name in text.split(","))))


def _steps(text: str) -> range:
    steps = parse_steps(text)
    if not steps or steps.start < 1:
        raise ValueError("give the first and last step, counted from 1, such as 5-6")
    return steps


def _interval(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("give a number of steps, 1 or more")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or float(text) < 1:
        raise ValueError("give a number of seconds, 1 or more")
    return float(text)


class Option(NamedTuple):
    field: str
    parse: Callable[[str], Any]
    metavar: str
    help: str

    @property
    def variable(self) -> str:
        return f"HOTPATH_{self.field.upper()}"


OPTIONS = {
    "--hotpath-device": Option("device", _device, "{cuda,cpu}", "where to train (default cuda)"),
    "--hotpath-disable": Option(
        "disable", _names, "NAME[,NAME]", "turn patches off; 'all' is stock Megatron"
    ),
    "--hotpath-enable": Option(
        "enable",
        _names,
        "NAME[,NAME]",
        "turn opt-in patches on; 'recommended' is those that suit most jobs",
    ),
    "--hotpath-dir": Option(
        "dir", Path, "DIR", "where the run's record goes (default hotpath/ in --tensorboard-dir)"
    ),
    "--hotpath-audit-steps": Option(
        "audit_steps", _steps, "A-B", "list every file call and host wait in these steps"
    ),
    "--hotpath-hang-seconds": Option(
        "hang_seconds",
        _seconds,
        "N",
        "no progress for this long is a hang (default: from its steps)",
    ),
    "--timers-interval": Option(
        "timers_interval", _interval, "N", "print timers every N steps (default --log-interval)"
    ),
}


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Return the settings, and `argv` without our flags."""
    found: dict[str, tuple[str, str]] = {}
    rest: list[str] = []
    words = iter(argv)
    for word in words:
        flag, equals, text = word.partition("=")
        if flag in OPTIONS:
            text = text if equals else next(words, "")
            if not text or text.startswith("--"):
                raise UsageError(f"{flag} needs a value: {OPTIONS[flag].metavar}")
            if flag in found and OPTIONS[flag].parse is _names:
                text = f"{found[flag][1]},{text}"
            found[flag] = (flag, text)
        elif flag.startswith("--hotpath-"):
            raise UsageError(f"unknown flag {flag!r}; ours are {', '.join(OPTIONS)}")
        else:
            rest.append(word)

    values = {}
    for flag, option in OPTIONS.items():
        if flag not in found and environ.get(option.variable):
            found[flag] = (option.variable, environ[option.variable])
        if flag in found:
            source, text = found[flag]
            try:
                values[option.field] = option.parse(text)
            except ValueError as error:
                raise UsageError(f"{source} cannot be {text!r}: {error}") from None
    given = {*found, *(word.partition("=")[0] for word in rest if word.startswith("--"))}
    return Settings(**values, given=frozenset(given)), rest


current = Settings()  # replaced by hotpath.install(); read it as `settings.current`
