# shellcheck shell=bash
# Sourced by the sbatch scripts, which set EXAMPLES and RUN_DIR first.

export NNODES=$SLURM_JOB_NUM_NODES
# A batch script runs on the job's first node. $HOSTNAME may still be the login node's.
first_host=$(uname -n)
export RDZV_ENDPOINT=$first_host:$((20000 + SLURM_JOB_ID % 10000))
# A requeued job keeps its number, and must not join what is left of its last attempt.
export RDZV_ID=$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}

# One task per node; torchrun starts the ranks. If one node fails, all stop.
on_every_node() {
    local options=(--nodes "$NNODES" --ntasks "$NNODES" --ntasks-per-node 1 --kill-on-bad-exit=1)
    if [[ -n ${CONTAINER_IMAGE:-} ]]; then
        local mounts=$PWD:$PWD,$EXAMPLES:$EXAMPLES,$RUN_DIR:$RUN_DIR
        options+=(
            --container-image "$CONTAINER_IMAGE"
            --container-mounts "$mounts${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}"
            --container-workdir "$PWD"
            --no-container-mount-home # packages in ~/.local would shadow the image's
        )
    fi
    srun "${options[@]}" "$@"
}
