"""`bertjob init`."""

import json
from pathlib import Path

from support import BERTJOB_COMMAND, Process, read_metrics, run_cli, run_expecting_input_error


def test_init_offline_writes_a_tokenizer_and_a_runnable_job(corpus_file, tmp_path):
    job_file = Path("jobs/example.json")
    offline_environment = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "empty-hub-cache"}
    arguments = "init", corpus_file, "--output", job_file
    Process(*BERTJOB_COMMAND, *arguments, "--hours", 0.001, env=offline_environment).wait_for_exit()
    assert json.loads(job_file.read_text())["bert_token_file"].endswith("example-tokenizer")
    run_cli("pretrain", job_file, "--output-dir=run")
    records = read_metrics("run")
    assert records[-1]["loss"] < records[0]["loss"]
    assert "already exists" in run_expecting_input_error(*arguments)


def test_init_rejects_a_working_directory_inside_the_corpus():
    assert "Work outside" in run_expecting_input_error("init", ".")


def test_init_adapt_writes_a_job_that_continues_pretraining(corpus_file, reference_run):
    run_cli("init", corpus_file, "--adapt", reference_run / "model")
    assert "Validation loss before" in run_cli("pretrain", "job.json").stderr
