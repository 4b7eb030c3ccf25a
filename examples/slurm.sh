# shellcheck shell=bash
# Defines on_every_node for the sbatch scripts, which set EXAMPLES and RUN_DIR and then source it.

export NNODES=$SLURM_JOB_NUM_NODES
# A batch script runs on the job's first node. $HOSTNAME may still be the login node's.
first_host=$(uname -n)
export RDZV_ENDPOINT=$first_host:$((20000 + SLURM_JOB_ID % 10000))
# A requeued job keeps its job ID, and must not join the rendezvous of its previous attempt.
export RDZV_ID=$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}

# Runs a command once on each node, where torchrun starts the ranks. If one node fails, all stop.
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
