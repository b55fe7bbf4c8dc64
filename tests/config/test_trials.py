"""Sampling distributions with `--trial`."""

import json
import random
from pathlib import Path

import pytest
from support import run_cli, run_expecting_input_error

from bertjob import BertJobConfiguration


def resolve_trial(path, trial):
    """Return the `JobConfig` of `trial` of the job file at `path`."""
    configuration = BertJobConfiguration(path)
    configuration.select_trial(trial)
    return configuration.resolve_job()


def test_type_of_the_key_decides_between_integer_and_real_samples(write_job_file):
    path = write_job_file(
        {
            "training.max_grad_norm": {"uniform": [1.0, 2.0]},
            "training.checkpoint_minutes": {"log_uniform": [1, 100]},
            "training.checkpoint_steps": {"uniform": [1e3, 1e6]},
            "training.seed": {"uniform": [0, 1]},
        }
    )
    run_cli("pretrain", path, "--trial=5", "--stop-at-step=1", status=75)
    content = json.loads(Path("runs/test/trial-5/job.json").read_text())
    training = content["training"]
    quantiles = {key: random.Random(f"5.training.{key}").random() for key in training}
    assert training["max_grad_norm"] == 1 + quantiles["max_grad_norm"]
    assert training["checkpoint_minutes"] == 100 ** quantiles["checkpoint_minutes"]
    assert training["checkpoint_steps"] == round(1000 + 999_000 * quantiles["checkpoint_steps"])
    assert training["seed"] == round(quantiles["seed"])
    assert "sampled_keys" not in content


def test_sampled_keys_are_recorded_and_cannot_be_set(write_job_file):
    phases = [{"share": 1, "learning_rate": {"uniform": [1, 2]}}]
    path = write_job_file({"training.betas": [{"choice": [0.8, 0.9]}, 0.99], "phases": phases})
    assert resolve_trial(path, 0).sampled_keys == ["training.betas.0", "phases.0.learning_rate"]
    assert "sampled_keys: unknown" in run_expecting_input_error("prepare", write_job_file({"sampled_keys": []}))
    assert "sampled_keys" not in run_cli("schema").stdout


def test_distribution_inside_choice_is_sampled_independently(write_job_file):
    path = write_job_file({"training.weight_decay": {"choice": [0, {"uniform": [1, 2]}]}})
    samples = {resolve_trial(path, trial).training.weight_decay for trial in range(40)}
    assert 0 in samples and 1 < min(samples - {0}) < 1.5 < max(samples) < 2


@pytest.mark.parametrize("bounds", ["[1.5, 8]", "[false, true]", "[1, 1e999]", "[3, 2]", "[1]"])
def test_invalid_bounds_are_rejected(write_job_file, bounds):
    override = f'--set=training.seed={{"uniform": {bounds}}}'
    stderr = run_expecting_input_error("prepare", write_job_file(), "--trial=0", override)
    assert "training.seed: uniform takes [low, high] with integers low < high" in stderr
