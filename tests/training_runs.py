"""Helpers for the tests that start, stop and resume the job of `write_job_file`."""

import json
from pathlib import Path

from support import list_checkpoints, run_cli

RUN_PATH = Path("runs/test")  # the job's default run directory
TORCHRUN_TWO_RANKS = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def build_adaptation_settings(model_path):
    """Return the job changes that continue pretraining the model at `model_path`."""
    return {"use_pretrain": True, "bert_model_file": str(model_path), "bert_model_config": {}}


def pretrain_until_step(job_file, step, *options):
    """Run `job_file` with `options` until it stops at `step`, and return the `CommandResult`."""
    return run_cli("pretrain", job_file, "--stop-at-step", step, *options, status=75)


def list_checkpoint_steps(run_path=RUN_PATH):
    """Return the steps of the checkpoints of the run at `run_path`, in ascending order."""
    return [int(path.name.removeprefix("step-")) for path in list_checkpoints(run_path)]


def read_run_record(run_path=RUN_PATH):
    """Return the parsed `run.json` of the run at `run_path`."""
    return json.loads((run_path / "run.json").read_text())


def read_run_state(run_path=RUN_PATH):
    """Return the state that `bertjob status` reports for the run at `run_path`."""
    return run_cli("status", run_path, "--json").parse_json()["state"]
