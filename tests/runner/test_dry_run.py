"""`bertjob pretrain --dry-run`."""

import os

from support import run_cli


def test_dry_run_prints_the_plan_and_creates_no_run_directory(write_job_file, monkeypatch):
    monkeypatch.setattr("bertjob.runner.dry_run.TIMED_SECONDS", 0.1)
    plan = run_cli("pretrain", write_job_file({"training.micro_batch_size": 1}), "--dry-run").stdout
    batch_layout = "1 ranks x 7 gradient accumulation steps x up to 1 examples"
    for expected_text in ("epochs", "parameters", batch_layout, "Disk: ", "Memory: ", "Time: "):
        assert expected_text in plan
    assert os.listdir("runs") == ["prepared"]
