#!/usr/bin/env bash
# Everything that needs a GPU, with the Python on PATH or in $PYTHON. hotpath need not be installed.
#
#     tools/gpu_check.sh [PART...]    # steps, faults, timing, benchmark; by default all four
#     tools/gpu_check.sh wheels       # beforehand, for a machine with torch alone and no network
#
# On one GPU without Transformer Engine, each part is sized for under ten minutes. Other arguments
# go to tools/benchmarks/step.py. Results also go to $OUT, if that is set.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$(command -v python || command -v python3)}
: "${WHEELS:=.cache/wheels}"
if [[ ${1:-} == wheels ]]; then
    exec "$python" tools/gpu_packages.py download "$WHEELS"
fi

parts=()
while [[ ${1:-} =~ ^(steps|faults|timing|benchmark)$ ]]; do
    parts+=("$1")
    shift
done
if [[ ${1:--} != -* ]]; then
    echo "There is no part called $1. There are: steps, faults, timing, benchmark." >&2
    exit 2
fi
((${#parts[@]})) || parts=(steps faults timing benchmark)

"$python" -c '
import sys
if sys.version_info < (3, 12):
    sys.exit("Megatron needs Python 3.12 or later: name one in PYTHON.")
import torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU. make test-gpu simulates one.")
print(torch.cuda.get_device_name(), "with torch", torch.__version__)'

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}:$scratch/packages
"$python" tools/gpu_packages.py unpack "$WHEELS" "$scratch/packages"

# An image's own pytest plugins may fail to load, or change what a test does.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
tests=("$python" -m pytest -p pytest_timeout -v --tb=short)
run_part() {
    case $1 in
    steps) "${tests[@]}" tests/gpu_tests/test_{equipment,steps}.py ;;
    faults) "${tests[@]}" tests/gpu_tests/test_{nan,real_hardware,advice}.py ;;
    timing) "${tests[@]}" tests/gpu_tests/test_{timing,file_calls,eager}.py ;;
    benchmark) "$python" tools/benchmarks/step.py --cases eager graphs "${@:2}" ;;
    esac
}

mkdir -p "${OUT:=$scratch}"
failed=()
for part in "${parts[@]}"; do
    run_part "$part" "$@" 2>&1 | tee "$OUT/$part.txt" || failed+=("$part")
done
if ((${#failed[@]})); then
    echo "FAILED: ${failed[*]}" >&2
    exit 1
fi
echo "Passed: ${parts[*]}"
