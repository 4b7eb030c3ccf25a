"""Format the list of patches that `hotpath patches` prints."""

import textwrap
from typing import Any


def describe(survey: dict[str, Any]) -> str:
    lines = ["Megatron Core {version} from {path}".format(**survey["megatron"])]
    lines.append(f"Training loops: {', '.join(survey['hosts']) or 'none'}\n")
    for patch in survey["patches"]:
        text = patch["reason"] + (f" ({patch['detail']})" if patch["detail"] else "")
        head = f"{patch['name']:<18}{patch['state']:<12}"
        lines += textwrap.wrap(text, 100, initial_indent=head, subsequent_indent=" " * len(head))
    lines += [f"warning: {warning}" for warning in survey["warnings"]]
    lines.append("\nTurn one off with --hotpath-disable NAME. Next: hotpath doctor")
    return "\n".join(lines)
