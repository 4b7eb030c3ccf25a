#!/usr/bin/env bash
# Trains the 8B recipe on any number of nodes, saving before the time limit and requeueing.
#
#     TRAIN_ITERS=100000 sbatch --nodes 16 examples/train.sbatch [Megatron flags]
#
#SBATCH --job-name=hotpath-train
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so $0 does not lead to the examples folder.
EXAMPLES=$(realpath -m "${EXAMPLES:-examples}")
RUN_DIR=$(realpath -m "${RUN_DIR:-runs/job-$SLURM_JOB_ID}")
export RUN_DIR TRAIN_ITERS=${TRAIN_ITERS:-1000}
# shellcheck source-path=SCRIPTDIR
source "$EXAMPLES/slurm.sh" || { echo "Set EXAMPLES to the examples folder." >&2 && exit 2; }

for flag in "$@"; do
    if [[ ${flag%%=*} =~ ^--(train-iters|train-samples|save|load)$ ]]; then
        echo "$flag would mislead the requeue; set TRAIN_ITERS or RUN_DIR instead." >&2
        exit 2
    fi
done

checkpoints=$RUN_DIR/checkpoints
saved_step() {
    grep -sx '[0-9][0-9]*' "$checkpoints/latest_checkpointed_iteration.txt" || echo 0
}
flags=(--save "$checkpoints" --load "$checkpoints" --save-interval "${SAVE_INTERVAL:-500}")

# Have Megatron watch the clock. A signal would not do: torchrun kills its workers 30 s after a
# signal, in the middle of the save. The margin must cover start-up, one step and one save.
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e | sed -n 1p)
if [[ $end =~ ^[0-9]+$ ]]; then
    minutes=$(((end - $(date +%s)) / 60 - ${SAVE_MARGIN_MINS:=10}))
    if ((minutes < 1)); then
        echo "No time to train: raise --time, or lower SAVE_MARGIN_MINS ($SAVE_MARGIN_MINS)." >&2
        exit 2
    fi
    flags+=(--exit-duration-in-mins "$minutes")
fi

mkdir -p "$RUN_DIR"
before=$(saved_step)
if ((before < TRAIN_ITERS)); then
    on_every_node "${RECIPE:-$EXAMPLES/train_8b.sh}" "${flags[@]}" "$@"
fi
after=$(saved_step)

# Megatron exits 0 both at the time limit and when it has finished, so go by the saved step.
if ((after >= TRAIN_ITERS)); then
    printf 'Finished at step %d. Next: hotpath report %q\n' "$after" "$RUN_DIR/tensorboard"
elif ((after > before)); then
    echo "Saved step $after of $TRAIN_ITERS; requeueing."
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "No checkpoint past step $before; not requeueing." >&2
    exit 1
fi
