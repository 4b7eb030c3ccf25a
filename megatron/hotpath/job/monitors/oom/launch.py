"""Notes how the job was started, so that `hotpath status` can give a command that plans it anew."""

import os
import re
import sys
from types import FunctionType

from megatron.hotpath.base import redaction
from megatron.hotpath.formats.memory import Launch
from megatron.hotpath.job.loops import MEGATRON_LM

_OURS = "megatron.hotpath.gpt"
_FLAG = re.compile(r"--[a-zA-Z][\w-]*(?==|$)")
# A plan needs no data and no logger. A blend's paths can fill pages, and a logger's name a project.
_DATA = re.compile(r"--((train-|valid-|test-)?data|(per-split-)?data-args)-path$")
_NOT_NEEDED = re.compile(r"--(wandb-|one-logger-|otel-|app-tag-|tensorboard-dir$|data-cache-path$)")


def users_script() -> str:
    """Return the script's path, or "" if it does nothing but call our `main`."""
    main = vars(sys.modules["__main__"])
    defined = [value for name, value in main.items() if not name.startswith("__")]
    if len(defined) == 1 and type(defined[0]) is FunctionType and defined[0].__module__ == _OURS:
        return ""
    return os.path.abspath(sys.argv[0]) if sys.argv else ""


def describe(script: str, words: list[str]) -> Launch | None:
    """Return Megatron's flags among `words`, or None for a job that has none, as under Bridge."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if flag := _FLAG.match(word):
            groups.append((flag[0], [word]))
        elif groups:
            groups[-1][1].append(word)
    flags, own = [], []
    for name, group in groups:
        if name not in MEGATRON_LM.flags:
            own.append(name)
        elif _DATA.match(name):
            flags += [] if "--mock-data" in flags else ["--mock-data"]
        elif not _NOT_NEEDED.match(name):
            flags += [name, *map(redaction.without_own_secrets, _values(name, group))]
    return Launch(flags, redaction.without_own_secrets(script), own) if flags else None


def _values(name: str, group: list[str]) -> list[str]:
    first, *rest = group
    return rest if first == name else [first.removeprefix(f"{name}="), *rest]
