#!/usr/bin/env bash
# Usage, on every node: torchrun.sh NODES NODE_RANK FIRST_NODE JOB [OPTION...]
# To stop with a checkpoint, send SIGTERM or SIGUSR1 to this process on every node.
set -euo pipefail
node_count=$1 node_rank=$2 master_host=$3
shift 3

# By default, SIGUSR1 kills torchrun itself, and the shutdown timeout leaves only 30 seconds for a checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE_SECONDS:-300}
exec torchrun --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --max-restarts "${MAX_RESTARTS:-0}" \
    --nnodes "$node_count" --node-rank "$node_rank" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "$master_host" --master-port "${MASTER_PORT:-29500}" \
    -m bertjob pretrain "$@"
