#!/usr/bin/env bash
# Lints, checks types and layers, and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev

ruff check .
ruff format --check .
mypy
lint-imports
# These tests expect a CPU's results; scripts/gpu_check.sh has the GPU's.
CUDA_VISIBLE_DEVICES="" pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup "$@"
