#!/usr/bin/env bash
# The 8B recipe at a tiny size, with no GPU.
set -euo pipefail

here=$(dirname "$0")
# shellcheck source-path=SCRIPTDIR
source "$here/tiny.env"
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} && -x $here/../.venv/bin/python ]]; then
    export PYTHON=$here/../.venv/bin/python
fi
RUN_DIR=${RUN_DIR:-runs/cpu} exec "$here/train_8b.sh" "$@"
