"""Learning rate schedules."""

import pytest
from support import resolve_job_file

from bertjob.config.phases import resolve_phases
from bertjob.training.lr_scheduler import compute_learning_rate


@pytest.mark.parametrize(
    ("changes", "expected_by_step"),
    [
        ({}, {5: 0.5, 10: 1, 11: 1, 56: 0.5, 100: 1 / 90}),
        ({"training.schedule": "cosine"}, {10: 1, 41: 0.75, 56: 0.5}),
        ({"training.schedule": "hold"}, {50: 1, 81: 1, 91: 0.5, 100: 0.05}),
        ({"training.decay_rate": 0.5, "training.decay_step": 20}, {5: 0.5, 30: 0.5, 50: 0.25}),
        (
            {"phases": [{"share": 0.5}, {"share": 0.5, "warmup_proportion": 0.2, "learning_rate": 2}]},
            {5: 1, 55: 1, 60: 2},
        ),
    ],
    ids=["linear", "cosine", "hold", "exponential", "phase_restart"],
)
def test_compute_learning_rate_follows_schedule(write_job_file, changes, expected_by_step):
    job = resolve_job_file(write_job_file({"training.total_training_steps": 100, "training.learning_rate": 1}, changes))
    phase_by_step = {step_index + 1: phase for phase in resolve_phases(job) for step_index in phase.steps}
    actual_by_step = {step: compute_learning_rate(step, phase_by_step[step], job.training) for step in expected_by_step}
    assert actual_by_step == pytest.approx(expected_by_step)
