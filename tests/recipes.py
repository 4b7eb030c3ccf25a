"""The scripts in examples/, and the variables that make them tiny."""

import shlex

from tests import jobs, venvs

EXAMPLES = jobs.ROOT / "examples"


def tiny():
    words = shlex.split((EXAMPLES / "tiny.env").read_text(), comments=True)
    return dict(word.split("=") for word in words if word != "export")


def training_flags(folder, script, **variables):
    """Return the flags that a recipe gives to Megatron."""
    words = torchrun_arguments(folder, script, **variables)
    return words[words.index("megatron.hotpath.gpt") + 1 :]


def recorder(log, then=""):
    """A program that adds its arguments to `log`, one a line."""
    return f"#!/bin/bash\nprintf '%s\\n' \"$@\" >> {shlex.quote(str(log))}\n{then}\n"


def torchrun_arguments(folder, script, **variables):
    venvs.write_files(folder, {"python": recorder(folder / "python.txt")})
    env = {"PATH": f"{folder}:/usr/bin:/bin", "PYTHON": str(folder / "python"), **variables}
    venvs.run(EXAMPLES / script, cwd=folder, env=env)
    return (folder / "python.txt").read_text().splitlines()
