"""Runs that release 0.1.0 started on input that a new run rejects.

The fixture's job has a table whose `document` column is not prose, stray quotes, a cased vocabulary that is lowercased,
and a `uniform` distribution from which that release sampled only integers.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, list_checkpoints, read_metrics, resolve_job_file, run_cli, run_expecting_input_error

from bertjob.data.pipeline import prepare_corpus
from bertjob.data.split_builder import EmptySplitError
from bertjob.data.tokenizer import load_job_tokenizer
from bertjob.runner.migration import resolve_ambiguous_data
from bertjob.training.trainer import Trainer

RUN_PATH = Path("stopped/trial-0")
COMMAND = ["pretrain", "job.json", "--trial=0", "--device=cpu"]


@pytest.fixture(autouse=True)
def _copy_fixture(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/ambiguous-format-1", tmp_path, dirs_exist_ok=True)


def test_stopped_run_resumes_with_its_state_and_schedule_and_logs_what_changed(monkeypatch):
    assert "'review' is prose" in run_expecting_input_error(*COMMAND, "--output-dir=new")
    options = "--set=data.datasets.reviews.column=review", "--set=data.datasets.stray.quoting=none"
    assert "do_lower_case" in run_expecting_input_error(*COMMAND, "--output-dir=new", *options)
    expected_tensors = load_file(list_checkpoints(RUN_PATH)[0] / "tensors-000.safetensors")
    restored_tensors, train = [], Trainer.train

    def record_tensors_and_train(trainer):
        restored_tensors.append({key: tensor.clone() for key, tensor in trainer.engine.state_dict().items()})
        train(trainer)

    monkeypatch.setattr(Trainer, "train", record_tensors_and_train)
    stderr = run_cli(*COMMAND, "--output-dir=stopped", "--stop-at-step=4", status=75).stderr
    torch.testing.assert_close(restored_tensors[0], expected_tensors, rtol=0, atol=0)
    assert "Keeping training.max_grad_norm at 1.0" in stderr
    assert "Reading reviews with {'column': 'review'}" in stderr
    assert "datasets.reviews.tokens: " in stderr

    # The next launch resumes from a checkpoint in the current format.
    assert "Another release" not in run_cli(*COMMAND, "--output-dir=stopped").stderr
    assert "already finished" in run_cli(*COMMAND, "--output-dir=stopped").stderr
    actual, expected = (read_metrics(path, "train") for path in (RUN_PATH, "finished/trial-0"))
    assert [(record["step"], record["lr"]) for record in actual] == [(r["step"], r["lr"]) for r in expected]
    assert json.loads((RUN_PATH / "model/tokenizer_config.json").read_text())["do_lower_case"] is True


def test_finished_run_stays_finished_unless_its_model_is_truncated():
    assert run_cli("status", "finished/trial-0", "--json").parse_json()["state"] == "finished"
    model_file = Path("finished/trial-0/model/model.safetensors")
    content = model_file.read_bytes()
    model_file.write_bytes(content[:-1])
    assert run_cli("status", "finished/trial-0", "--json").parse_json()["state"] == "failed"
    model_file.write_bytes(content)
    assert "already finished" in run_cli(*COMMAND, "--output-dir=finished").stderr


def test_changed_job_data_or_vocabulary_is_still_rejected():
    command = [*COMMAND, "--output-dir=stopped"]
    assert "training.seed" in run_expecting_input_error(*command, "--set=training.seed=1")
    for name, expected in {"stray.csv": "the data's", "tokenizer/vocab.txt": "the tokenizer's"}.items():
        Path(name).write_text(Path(name).read_text() + "99,addition\n")
        assert f"{expected} fingerprint" in run_expecting_input_error(*command)


def test_validation_source_that_overlaps_all_training_text_is_replaced(write_job_file, corpus_file):
    job = resolve_job_file(write_job_file({"validation.path": corpus_file}, name="overlapping.json"))
    tokenizer = load_job_tokenizer(job)
    with pytest.raises(EmptySplitError):
        prepare_corpus(job, tokenizer, Path("cache"), 1)
    corpus = prepare_corpus(resolve_ambiguous_data(job, tokenizer, Path("cache"), 1), tokenizer, Path("cache"), 1)
    assert corpus.statistics["training"][0]["tokens"] > 10 * corpus.statistics["validation"][0]["tokens"] > 0
