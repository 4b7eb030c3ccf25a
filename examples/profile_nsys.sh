#!/usr/bin/env bash
# Profiles two steps of the 8B recipe with Nsight Systems, with NVTX ranges.
# Each node writes one report, and `hotpath trace "$RUN_DIR/nsys"` reads the reports.
set -euo pipefail

if ! command -v nsys >/dev/null; then
    echo "nsys is not on PATH; NGC images have it. Or use profile_pytorch.sh." >&2
    exit 2
fi
export RUN_DIR=${RUN_DIR:-runs/8b-nsys} TRAIN_ITERS=${TRAIN_ITERS:-10}
mkdir -p "$RUN_DIR/nsys"
# Megatron calls cudaProfilerStart and cudaProfilerStop around the profiled steps.
# Without --capture-range-end=stop, nsys would kill the job at cudaProfilerStop.
exec nsys profile \
    --trace=cuda,nvtx,osrt --sample=none \
    --capture-range=cudaProfilerApi --capture-range-end=stop \
    --output="$RUN_DIR/nsys/%h-task${SLURM_PROCID:-0}-attempt${SLURM_RESTART_COUNT:-0}" \
    --force-overwrite=true \
    "$(dirname "$0")/train_8b.sh" \
    --profile --profile-step-start 5 --profile-step-end 7 --nvtx-ranges "$@"
