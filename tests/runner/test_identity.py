"""Which changes to a job or its data a resume rejects, and which it accepts."""

from pathlib import Path

from support import FP32_NO_DROPOUT, read_model_bytes, run_cli, run_expecting_input_error
from training_runs import RUN_PATH, pretrain_until_step


def test_resume_rejects_changed_settings_or_data_and_accepts_moved_files(write_job_file, corpus_file, reference_run):
    Path("copy.txt").write_text(corpus_file.read_text())
    job_file = write_job_file(FP32_NO_DROPOUT, {"data.datasets.text": "copy.txt"})
    pretrain_until_step(job_file, 2)

    stderr = run_expecting_input_error(
        "pretrain", job_file, "--set=training.learning_rate=0.1", "--set=training.seed=1"
    )
    assert "training.learning_rate: 0.003 in the run, 0.1 now" in stderr
    assert "seed: 42 in the run, 1 now" in stderr

    Path("copy.txt").write_text(corpus_file.read_text() + "\nMore.\n")
    assert "the data's fingerprint" in run_expecting_input_error("pretrain", job_file)

    # The run directory, the corpus's path, the name and an interval may all change.
    RUN_PATH.rename("moved")
    job_file = write_job_file(FP32_NO_DROPOUT, {"training.checkpoint_steps": 3, "name": "renamed"})
    run_cli("pretrain", job_file, "--output-dir=moved")
    assert read_model_bytes("moved") == read_model_bytes(reference_run)

    # A finished run still rejects a change.
    assert "total_training_steps" in run_expecting_input_error(
        "pretrain", "moved/job.json", "--output-dir=moved", "--set=training.total_training_steps=9"
    )
