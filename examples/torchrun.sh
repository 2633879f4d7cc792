#!/bin/sh
# Run this on every host, with the number of hosts and the name of one of them:
#
#     examples/torchrun.sh 4 gpu01 validate --quick
#
# It starts one rank for each GPU, or $RANKS ranks on each host. Each recovery scenario uses one restart.
hosts=$1 first=$2
shift 2
exec torchrun --nnodes "$hosts" --nproc-per-node "${RANKS:-gpu}" --max-restarts "${RESTARTS:-2}" \
    --rdzv-backend c10d --rdzv-endpoint "$first:${PORT:-29400}" --rdzv-id trainmark \
    -m trainmark "$@"
