#!/usr/bin/env bash
# Two steps of the 8B recipe under Nsight Systems, with NVTX ranges: one report per node.
# `hotpath trace "$RUN_DIR/nsys"` reads them.
set -euo pipefail

if ! command -v nsys >/dev/null; then
    echo "nsys is not on PATH; NGC images have it. Or use profile_pytorch.sh." >&2
    exit 2
fi
export RUN_DIR=${RUN_DIR:-runs/8b-nsys} TRAIN_ITERS=${TRAIN_ITERS:-10}
mkdir -p "$RUN_DIR/nsys"
# Megatron calls cudaProfilerStart and Stop at the window's ends. By default Stop kills the job.
exec nsys profile \
    --trace=cuda,nvtx,osrt --sample=none \
    --capture-range=cudaProfilerApi --capture-range-end=stop \
    --output="$RUN_DIR/nsys/%h-task${SLURM_PROCID:-0}-attempt${SLURM_RESTART_COUNT:-0}" \
    --force-overwrite=true \
    "$(dirname "$0")/train_8b.sh" \
    --profile --profile-step-start 5 --profile-step-end 7 --nvtx-ranges "$@"
