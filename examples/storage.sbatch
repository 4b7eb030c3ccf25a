#!/usr/bin/env bash
# Measures whether the storage can feed this many nodes. It needs no GPU.
# The job fails unless it can show that the reads came from storage and not from the page cache.
#
#     DATA_PATH=/data/corpus_text_document COMPUTE_MS=300 sbatch --nodes 16 examples/storage.sbatch
#
# COMPUTE_MS is one GPU's time for a micro-batch. Flags given here go to `hotpath storage`.
#
#SBATCH --job-name=hotpath-storage
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
set -euo pipefail

# Slurm runs a copy of this file, so $0 does not lead to the examples folder.
EXAMPLES=$(realpath -m "${EXAMPLES:-examples}")
RUN_DIR=$(realpath -m "${RUN_DIR:-runs/job-$SLURM_JOB_ID}")
# shellcheck source-path=SCRIPTDIR
source "$EXAMPLES/slurm.sh" || { echo "Set EXAMPLES to the examples folder." >&2 && exit 2; }

mkdir -p "$RUN_DIR"
on_every_node "$EXAMPLES/torchrun.sh" -m megatron.hotpath storage \
    --data-path "${DATA_PATH:?set it to the prefix of a dataset}" \
    --compute-ms "${COMPUTE_MS:?set it to the time that a GPU takes for a micro-batch}" \
    --seq-length "${SEQ_LENGTH:-8192}" \
    --micro-batch-size "${MICRO_BATCH_SIZE:-1}" \
    --num-workers 1 \
    --steps "${STEPS:-1000}" \
    --summary "$RUN_DIR/storage.json" "$@"
