#!/usr/bin/env bash
# Trains the 8B recipe at a tiny size, with no GPU.
set -euo pipefail

here=$(dirname "$0")
# Take tiny.env's values as defaults. Sourcing it would override a caller's TRAIN_ITERS=5.
while IFS='=' read -r name value; do
    export "$name=${!name:-$value}"
done < <(grep -oE '[A-Z_]+=[^ ]+' "$here/tiny.env")
export HOTPATH_DEVICE=cpu
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} && -x $here/../.venv/bin/python ]]; then
    export PYTHON=$here/../.venv/bin/python
fi
RUN_DIR=${RUN_DIR:-runs/cpu} exec "$here/train_8b.sh" "$@"
