#!/usr/bin/env bash
# Tests and times the GPU path on one GPU, and writes a JSON report. It installs and downloads nothing.
# Run it in an environment with bertjob's dependencies, pytest, pytest-timeout and pytest-xdist; see --help.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$([[ -x $root/.venv/bin/python ]] && echo "$root/.venv/bin/python" || echo python3)}
export HF_HUB_OFFLINE=1 PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "$python" "$root/scripts/gpu_check.py" "$@"
