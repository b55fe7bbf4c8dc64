"""Checkpoints: stored names, format versions, background writes, corruption, pruning and a full disk."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import (
    FP32_NO_DROPOUT,
    list_checkpoints,
    read_last_step,
    read_log,
    read_loss_curve,
    read_metrics,
    read_model_bytes,
    run_cli,
    run_expecting_input_error,
    skip_unless,
)
from training_runs import RUN_PATH, list_checkpoint_steps, pretrain_until_step
from transformers import BertForPreTraining

from bertjob.filesystem import compute_file_digest
from bertjob.training import checkpoint
from bertjob.training.engine import TrainingEngine


def read_state(checkpoint_path):
    """Return the parsed `state.json` of the checkpoint at `checkpoint_path`."""
    return json.loads((checkpoint_path / "state.json").read_text())


def flip_bit(path):
    """Invert one bit in the middle of the file at `path`."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    os.truncate(path, 20)


def corrupt_state_file(checkpoint_path):
    flip_bit(checkpoint_path / "state.json")


@pytest.fixture
def small_disk(tmp_path):
    """The mount point of a 4 MB file system."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    result = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", mount_point], capture_output=True)
    skip_unless(result.returncode == 0, "mounting a small file system needs root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def test_state_json_has_the_stored_keys(reference_run):
    state = read_state(list_checkpoints(reference_run)[-1])
    assert list(state) == [
        *("version", "created_version", "identity", "job", "config", "dtype", "kernels"),
        *("tokenizer", "sampler", "preparation_versions", "health", "progress"),
    ]
    progress = state["progress"]
    assert list(progress) == ["step", "tokens", "examples", "sums", "best_step", "best_loss"]
    assert (state["version"], state["dtype"], state["config"]["model_type"]) == (2, "float32", "bert")
    assert state["tokenizer"] == state["identity"]["the tokenizer's fingerprint"]
    assert (progress["step"], progress["examples"]) == (8, {"0": 8 * 7})
    assert progress["tokens"] == read_metrics(reference_run, "train")[-1]["tokens"]


def test_tensors_have_the_stored_keys(reference_run):
    tensors = load_file(list_checkpoints(reference_run)[-1] / "tensors-000.safetensors")
    names = [name for name, _ in BertForPreTraining.from_pretrained(reference_run / "model").named_parameters()]
    parameter_keys = {prefix + name for prefix in ("weights/", "exp_avg/", "exp_avg_sq/", "step/") for name in names}
    assert tensors.keys() == parameter_keys | {"loss_scale", "calm_steps", "skipped"}


def test_newer_format_version_is_rejected_with_a_request_to_upgrade(write_job_file):
    job_file = write_job_file()
    pretrain_until_step(job_file, 6)
    checkpoint_path = list_checkpoints(RUN_PATH)[-1]
    state_file, checksums_file = checkpoint_path / "state.json", checkpoint_path / "checksums.json"
    newer_version = checkpoint.FORMAT_VERSION + 1
    state_file.write_text(json.dumps({"version": newer_version}))  # a newer format need not have any other current key
    checksums = json.loads(checksums_file.read_text()) | {"state.json": compute_file_digest(state_file)}
    checksums_file.write_text(json.dumps(checksums))
    expected = f"step-0000006 has format version {newer_version}, from a newer bertjob; upgrade bertjob"
    assert expected in run_expecting_input_error("pretrain", job_file)
    assert expected in run_expecting_input_error("export", checkpoint_path, "--output", "exported")
    assert list_checkpoint_steps() == [4, 6]  # it is not quarantined as corrupt


def test_slow_background_write_saves_the_tensors_of_its_step(write_job_file, reference_run, monkeypatch):
    save_file = checkpoint.save_file

    def save_file_slowly(*arguments):
        time.sleep(0.02)
        save_file(*arguments)

    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(checkpoint, "save_file", save_file_slowly)
    job_file = write_job_file(FP32_NO_DROPOUT)
    pretrain_until_step(job_file, 7)
    shutil.rmtree(list_checkpoints(RUN_PATH)[-1])
    assert "at step 4" in run_cli("pretrain", job_file).stderr
    assert read_model_bytes(RUN_PATH) == read_model_bytes(reference_run)


@pytest.mark.parametrize("corrupt_file", [flip_bit, Path.unlink, truncate_file])
@pytest.mark.parametrize("file_name", ["tensors-000.safetensors", "state.json", "checksums.json"])
def test_corrupt_checkpoint_is_reported_and_the_previous_one_is_loaded(
    write_job_file, reference_run, corrupt_file, file_name
):
    job_file = write_job_file(FP32_NO_DROPOUT)
    pretrain_until_step(job_file, 6)
    corrupt_file(list_checkpoints(RUN_PATH)[-1] / file_name)
    run_cli("pretrain", job_file)
    log = read_log(RUN_PATH)
    assert any("WARNING" in line and "step-0000006" in line for line in log.splitlines())
    assert f"Resuming from {RUN_PATH.absolute()}/checkpoints/step-0000004" in log
    assert read_model_bytes(RUN_PATH) == read_model_bytes(reference_run)
    assert read_loss_curve(RUN_PATH) == read_loss_curve(reference_run)


@pytest.mark.parametrize("invalidate_checkpoint", [shutil.rmtree, corrupt_state_file])
def test_run_without_a_valid_checkpoint_never_starts_from_scratch(write_job_file, invalidate_checkpoint):
    job_file = write_job_file()
    pretrain_until_step(job_file, 2)
    invalidate_checkpoint(list_checkpoints(RUN_PATH)[0])
    assert "none of its checkpoints is valid" in run_cli("pretrain", job_file, status=1).stderr
    assert read_last_step(RUN_PATH) == 2


def test_pruning_keeps_the_latest_and_best_checkpoints_and_those_with_user_files(write_job_file, monkeypatch):
    validation_losses = iter([5.0, 1.0, 3.0, 4.0])
    monkeypatch.setattr(TrainingEngine, "run_validation", lambda *_: {"loss": next(validation_losses)})
    job_file = write_job_file(
        {"training.total_training_steps": 12, "training.validation_steps": 3, "training.checkpoint_steps": 1}
    )
    pretrain_until_step(job_file, 2)
    (list_checkpoints(RUN_PATH)[0] / "notes.txt").write_text("a user's file")
    run_cli("pretrain", job_file)
    assert list_checkpoint_steps() == [1, 6, 10, 11, 12]


def test_full_disk_loses_only_the_steps_since_the_last_checkpoint(
    write_job_file, reference_run, small_disk, monkeypatch
):
    run_path, padding_file = small_disk / "run", small_disk / "padding"
    job_file = write_job_file(FP32_NO_DROPOUT)
    options = "--output-dir", run_path, "--cache-dir", "cache"
    pretrain_until_step(job_file, 4, *options)
    prepare_for_training = TrainingEngine.prepare_for_training

    def fill_disk_and_warm_up(engine, *arguments):  # the launch has already checked the free space
        padding_file.write_bytes(bytes(shutil.disk_usage(small_disk).free - 50_000))
        prepare_for_training(engine, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingEngine, "prepare_for_training", fill_disk_and_warm_up)
        stderr = run_cli("pretrain", job_file, *options, status=1).stderr
    assert "No space left" in stderr
    assert "Earlier checkpoints are intact" in stderr
    assert list_checkpoint_steps(run_path) == [4]
    assert "Free some space" in run_expecting_input_error("pretrain", job_file, *options)
    padding_file.unlink()
    run_cli("pretrain", job_file, *options)
    assert read_model_bytes(run_path) == read_model_bytes(reference_run)
    assert read_loss_curve(run_path) == read_loss_curve(reference_run)
