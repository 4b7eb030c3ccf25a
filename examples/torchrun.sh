#!/usr/bin/env bash
# Starts torchrun on this node, for the other examples: torchrun.sh SCRIPT [flags]
# On several nodes, give each the same NNODES, RDZV_ENDPOINT (HOST:PORT) and RDZV_ID.
set -euo pipefail

options=(--nnodes "${NNODES:=1}" --nproc-per-node "${GPUS_PER_NODE:-8}")
if [[ $NNODES == 1 && -z ${RDZV_ENDPOINT:-} ]]; then
    options+=(--standalone)
else
    options+=(
        --rdzv-backend c10d
        --rdzv-endpoint "${RDZV_ENDPOINT:?set it to HOST:PORT of the first node}"
        --rdzv-id "${RDZV_ID:-hotpath}"
    )
fi
# Keep each rank on its GPU's NUMA node. NUMA_BINDING takes torchrun's modes, or none.
if [[ ${HOTPATH_DEVICE:-} != cpu && -e /dev/nvidiactl && -d /sys/devices/system/node/node1 ]]; then
    : "${NUMA_BINDING:=node}"
fi
if [[ ${NUMA_BINDING:-none} != none ]]; then
    options+=(--numa-binding "$NUMA_BINDING")
fi
exec "${PYTHON:-python3}" -m torch.distributed.run "${options[@]}" "$@"
