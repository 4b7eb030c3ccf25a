#!/usr/bin/env bash
# Everything that needs a GPU, in one go: the GPU tests, then the step benchmark.
# Run it with the project's Python on PATH. Its arguments go to tools/benchmark.py.
set -euo pipefail
cd "$(dirname "$0")/.."

python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no GPU found")'
status=0
python -m pytest -m gpu || status=$?
python tools/benchmark.py "$@"
exit "$status"
