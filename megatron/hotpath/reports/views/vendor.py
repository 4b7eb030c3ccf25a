"""Format the result of `hotpath vendor`, without rich: a revert may remove rich's only copy."""

import dataclasses
import json
import shlex
from pathlib import Path

from megatron.hotpath.base.text import printable
from megatron.hotpath.vendoring.trees import TreeChange


def describe(root: Path, action: str, change: TreeChange, as_json: bool) -> str:
    if action == "revert":
        state, next_command = "off", f"hotpath vendor --apply {shlex.quote(str(root))}"
    else:
        state = "on"
        next_command = f"cd {shlex.quote(str(root))} && python3 -m megatron.hotpath doctor"
    if as_json:
        head = {"format": 1, "action": action, "path": str(root)}
        return json.dumps(head | dataclasses.asdict(change) | {"next": next_command}, indent=2)
    lines = [f"hotpath is {'now' if change.changed else 'already'} {state} in {root}"]
    if change.changed:
        lines.append(f"Changed: {', '.join(change.changed)}")
    if change.versions:
        lines.append("Holds: " + ", ".join(" ".join(pair) for pair in change.versions.items()))
    lines += [f"Warning: {warning}" for warning in change.warnings]
    return printable("\n".join([*lines, "", f"Next: {next_command}"]))
