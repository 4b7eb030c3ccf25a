#!/usr/bin/env bash
# Profiles four steps of the 8B recipe with the PyTorch profiler, with Python stacks.
set -euo pipefail

export RUN_DIR=${RUN_DIR:-runs/8b-pytorch} TRAIN_ITERS=${TRAIN_ITERS:-10}
"$(dirname "$0")/train_8b.sh" \
    --profile --profile-step-start 5 --profile-step-end 9 \
    --use-pytorch-profiler --pytorch-profiler-collect-callstack "$@"
printf 'Next: hotpath trace %q\n' "$RUN_DIR/torch_profile"
