#!/usr/bin/env bash
# Usage: mpirun.sh HOST1,HOST2 JOB [OPTION...]
# Launches with Open MPI: one process on each host, which starts a worker for each GPU.
# To stop with a checkpoint, send SIGTERM, SIGINT or SIGUSR1 to this script.
set -uo pipefail
hosts=$1
shift

# Open MPI forwards only the variables named with -x to other hosts.
export_options=()
for variable in $(compgen -e | grep -E '^(PATH|LD_LIBRARY_PATH|(BERTJOB|HF|NCCL|GLOO|TORCH|MLFLOW|MASTER)_.*)$'); do
    export_options+=(-x "$variable")
done

# mpirun kills its ranks two seconds after SIGTERM, but forwards SIGUSR1 and waits. `set -m` starts it in a separate
# process group, so that it receives only the SIGUSR1 that the trap sends.
set -m
"${MPIRUN:-mpirun}" --host "$hosts" --map-by ppr:1:node --bind-to none "${export_options[@]}" \
    bertjob pretrain "$@" </dev/null &
mpirun_pid=$!
set +m
trap 'kill -USR1 $mpirun_pid' TERM INT USR1
# A trapped signal interrupts `wait`, so repeat it until mpirun has exited.
while wait $mpirun_pid; exit_status=$?; kill -0 $mpirun_pid 2>/dev/null; do :; done
exit $exit_status
