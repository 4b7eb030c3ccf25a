#!/usr/bin/env bash
# Makes .venv, with this checkout and the tested versions of what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."

suits() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; }

find_python() {
    local candidate
    for candidate in ${PYTHON:+"$PYTHON"} python3.12 python3.13 python3 python \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python \
        "$(uv python find '>=3.12' 2>/dev/null)"; do
        if suits "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    echo "Megatron needs Python 3.12 or later, and none was found. Install one, for example with" >&2
    echo "'uv python install 3.12' or 'pyenv install 3.12', or name it: make PYTHON=/path/to/python" >&2
    return 1
}

if ! suits .venv/bin/python; then
    python=$(find_python)
    if [[ -e .venv ]]; then
        echo ".venv has no Python 3.12 or later. Move it away, and run this again." >&2
        exit 1
    fi
    "$python" -m venv .venv || { rm -rf .venv; exit 1; }
fi
if [[ ! -x .venv/bin/uv ]]; then
    .venv/bin/python -m ensurepip >/dev/null
    .venv/bin/python -m pip install --quiet --constraint constraints.txt uv
fi
echo "Installing into .venv; torch is a download of about 3 GB."
# Bytecode now: where Python may not write any, each start would compile torch again.
.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode \
    --constraint constraints.txt --editable '.[dev]' --config-settings editable_mode=compat
.venv/bin/python -m compileall -q megatron
