"""Parse hotpath's flags and their HOTPATH_* variables. A flag overrides its variable.

The flags are taken off the command line before Megatron parses it. Megatron saves its `args` in
every checkpoint, and nothing of ours belongs there.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.text import parse_steps

VERIFY_VARIABLE = "HOTPATH_VERIFY"  # set by `hotpath verify`: see formats/verification.py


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
    # The HOTPATH_* variables that would give another process the same settings.
    variables: Mapping[str, str] = field(default_factory=dict, compare=False)

    def record_dir(self, tensorboard_dir: str | None) -> Path | None:
        """Return the folder for the run's record, or None if the job keeps no record."""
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
        "turn opt-in patches on, or force one that was skipped; 'recommended' names the opt-ins "
        "that suit most jobs",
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
        "no progress for this long is a hang (default: Megatron's distributed timeout)",
    ),
    "--timers-interval": Option(
        "timers_interval", _interval, "N", "print timers every N steps (default --log-interval)"
    ),
}


class Parsed(NamedTuple):
    settings: Settings
    other_args: list[str]  # the command line without our flags


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> Parsed:
    """Read the settings from `argv` and `environ`, and take our flags out of `argv`."""
    # Not argparse: it would leave our flags in place after a `--`, where a wrapper script passes
    # them on to Megatron, and would refuse a value that begins with a dash.
    texts: dict[str, str] = {}
    other_args: list[str] = []
    words = iter(argv)
    for word in words:
        flag, equals, text = word.partition("=")
        if flag in OPTIONS:
            text = text if equals else next(words, "")
            if not text or text.startswith("--"):
                raise UsageError(f"{flag} needs a value: {OPTIONS[flag].metavar}")
            adds_names = flag in texts and OPTIONS[flag].parse is _names
            texts[flag] = f"{texts[flag]},{text}" if adds_names else text
        elif flag.startswith("--hotpath-"):
            raise UsageError(f"unknown flag {flag!r}; ours are {', '.join(OPTIONS)}")
        else:
            other_args.append(word)

    values, variables = {}, {}
    given = {word.partition("=")[0] for word in other_args if word.startswith("--")}
    for flag, option in OPTIONS.items():
        if text := texts.get(flag) or environ.get(option.variable, ""):
            given.add(flag)
            variables[option.variable] = os.path.abspath(text) if option.parse is Path else text
            try:
                values[option.field] = option.parse(text)
            except ValueError as error:
                source = flag if flag in texts else option.variable
                raise UsageError(f"{source} cannot be {text!r}: {error}") from None
    return Parsed(Settings(**values, given=frozenset(given), variables=variables), other_args)


current = Settings()  # replaced by hotpath.install(); read it as `settings.current`
