"""Resuming an interrupted run, `--from-checkpoint` and `--restart`."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from support import (
    BERTJOB_COMMAND,
    FP32_NO_DROPOUT,
    ROOT,
    Process,
    approx_loss_curve,
    list_checkpoints,
    read_last_step,
    read_loss_curve,
    read_metrics,
    read_model_bytes,
    read_pid,
    run_cli,
    run_expecting_input_error,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_runs import (
    RUN_PATH,
    TORCHRUN_TWO_RANKS,
    list_checkpoint_steps,
    pretrain_until_step,
    read_run_record,
    read_run_state,
)

from bertjob.data.checksums import is_directory_intact
from bertjob.data.token_store import STORE_VERSION, TokenStore

UNINTERRUPTED_RUN_PATH = Path("runs/uninterrupted")
KILL_COUNT = int(os.environ.get("BERTJOB_TEST_KILLS", "2"))  # in each of four configurations
FIXTURE_DIRECTORIES = sorted((ROOT / "tests/fixtures").glob("format-*"))
SAMPLER_WARNING = "Another release prepared this run's data, with sampler version"
NO_STEPS_LEFT_ERROR = "training.total_training_steps: 8 must exceed the checkpoint's step 8"


def read_tensorboard_steps(tag):
    """Return the steps at which TensorBoard has a scalar `tag`."""
    return [event.step for event in EventAccumulator(str(RUN_PATH / "tensorboard")).Reload().Scalars(tag)]


def list_archive_directories():
    return list(RUN_PATH.parent.glob("test.before-*"))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("world_size", [1, 2])
def test_resume_after_random_kills_is_bitwise_identical(write_job_file, world_size, compiled):
    total_steps, rng = 40 * (KILL_COUNT + 1), random.Random(world_size)
    intervals = {"training.checkpoint_steps": 5, "training.validation_steps": 16, "training.log_steps": 2}
    job_file = write_job_file(intervals, {"training.total_training_steps": total_steps, "training.compile": compiled})
    command = [*BERTJOB_COMMAND, "pretrain", job_file, "--devices", world_size]
    Process(*command, "--output-dir", UNINTERRUPTED_RUN_PATH).wait_for_exit()
    for kill_index in range(KILL_COUNT):
        process = Process(*command)
        kill_step = read_last_step(RUN_PATH) + rng.randint(6, 20)
        wait_until(lambda kill_step=kill_step: read_last_step(RUN_PATH) >= kill_step, process)
        if kill_index % 2:  # at a random point of a step
            time.sleep(rng.random() * 0.02)
        else:  # during a checkpoint write, which `wait_until` polls too slowly to observe
            while not any(RUN_PATH.glob("checkpoints/.bertjob-partial-*/tensors*")):
                assert process.popen.poll() is None
        os.killpg(process.pid, signal.SIGKILL)
        process.wait_for_exit(-signal.SIGKILL)
    assert read_run_state() != "finished"
    Process(*command).wait_for_exit()
    assert read_model_bytes(RUN_PATH) == read_model_bytes(UNINTERRUPTED_RUN_PATH)
    assert read_loss_curve(RUN_PATH) == read_loss_curve(UNINTERRUPTED_RUN_PATH)
    assert read_tensorboard_steps("train/loss") == list(range(2, total_steps + 1, 2))
    validation_steps = [record["step"] for record in read_metrics(RUN_PATH, "validation")]
    assert read_tensorboard_steps("validation/loss") == validation_steps
    assert not any(RUN_PATH.rglob(".bertjob-partial-*"))


def test_resume_with_another_world_size_keeps_the_loss_curve(write_job_file, reference_run):
    job_file = write_job_file(FP32_NO_DROPOUT)
    pretrain_until_step(job_file, 3, "--devices=2", "--device=cpu")
    pretrain_until_step(job_file, 5, "--devices=3", "--device=cpu", "--set=training.micro_batch_size=2")
    run_cli("pretrain", job_file)
    assert read_loss_curve(RUN_PATH) == approx_loss_curve(reference_run)


@pytest.mark.parametrize(
    "changes", [{"training.precision": "fp16"}, {"training.optimizer": "lamb"}, {"recipe": "fast"}]
)
def test_resume_restores_all_state(write_job_file, changes):
    job_file = write_job_file(changes, {"training.log_steps": 4})
    run_cli("pretrain", job_file, "--output-dir", UNINTERRUPTED_RUN_PATH)
    pretrain_until_step(job_file, 3)
    run_cli("pretrain", job_file)
    assert read_model_bytes(RUN_PATH) == read_model_bytes(UNINTERRUPTED_RUN_PATH)
    assert read_loss_curve(RUN_PATH) == read_loss_curve(UNINTERRUPTED_RUN_PATH)


def test_resume_at_a_phase_boundary_is_bitwise_identical(write_job_file):
    phases = [{"share": 0.5}, {"share": 0.5, "max_seq_length": 96, "global_batch_size": 3, "masking": "span"}]
    intervals = {"training.checkpoint_steps": 40, "training.validation_steps": 40}
    job_file = write_job_file(intervals, {"phases": phases, "training.total_training_steps": 80})
    run_cli("pretrain", job_file, "--output-dir", UNINTERRUPTED_RUN_PATH)
    process = Process(*BERTJOB_COMMAND, "pretrain", job_file)
    wait_until(lambda: list_checkpoint_steps() == [40], process)
    process.kill()
    assert "step-0000040" in run_cli("pretrain", job_file).stderr
    assert read_model_bytes(RUN_PATH) == read_model_bytes(UNINTERRUPTED_RUN_PATH)

    first_phase_count, second_phase_count = 40 * 7, 40 * 3
    examples = run_cli("inspect", job_file, "--examples", first_phase_count + second_phase_count, "--json")
    lengths = [len(example["labels"]) for example in examples.parse_json_lines()]
    assert max(lengths[:first_phase_count]) == 48
    assert max(lengths[first_phase_count:]) == 96
    assert sum(lengths) == read_metrics(RUN_PATH, "train")[-1]["tokens"]


@pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def test_run_and_token_store_of_every_released_format_resume(fixture_directory):
    shutil.copytree(fixture_directory, ".", dirs_exist_ok=True)
    previous_records = read_metrics("run")
    stderr = run_cli("pretrain", "job.json", "--output-dir=run", "--device=cpu").stderr
    assert "Resuming from" in stderr
    # A store of another version is rebuilt, and so is one from other versions of the libraries, so open it directly.
    for store_path in fixture_directory.glob(f"prepared/store-v{STORE_VERSION}-*"):
        copied_path = store_path.relative_to(fixture_directory)
        assert is_directory_intact(copied_path)
        assert len(TokenStore(copied_path).tokens) == json.loads(Path("run/data.json").read_text())["tokens"]
    records = read_metrics("run")
    assert records[: len(previous_records)] == previous_records
    if SAMPLER_WARNING not in stderr:
        expected_loss = json.loads(Path("expected.json").read_text())["loss"]
        assert records[-1]["loss"] == pytest.approx(expected_loss, rel=1e-5)


def test_resume_with_another_sampler_version_warns(write_job_file, monkeypatch):
    job_file = write_job_file()
    pretrain_until_step(job_file, 2)
    monkeypatch.setattr("bertjob.runner.builders.SAMPLER_VERSION", 99)
    stderr = run_cli("pretrain", job_file).stderr
    assert SAMPLER_WARNING in stderr
    assert "It continues with version 99" in stderr


def test_from_checkpoint_starts_a_new_run_at_the_checkpoints_step(write_job_file, reference_run):
    job_file = write_job_file(FP32_NO_DROPOUT)
    origin = shutil.copytree(list_checkpoints(reference_run)[0], "origin")
    pretrain_until_step(job_file, 6, "--from-checkpoint", origin)
    shutil.rmtree(origin)  # the same command must resume without it
    run_cli("pretrain", job_file, "--from-checkpoint", origin)
    assert read_model_bytes(RUN_PATH) == read_model_bytes(reference_run)

    assert "new --output-dir" in run_expecting_input_error("pretrain", job_file, "--from-checkpoint", reference_run)
    assert NO_STEPS_LEFT_ERROR in run_expecting_input_error(
        "pretrain", job_file, "--from-checkpoint", reference_run, "--output-dir=other"
    )

    # The origin may be the run that --restart archives.
    overrides = "--set=training.total_training_steps=10", "--set=training.learning_rate=1e-5"
    run_cli("pretrain", job_file, "--from-checkpoint", RUN_PATH, "--restart", *overrides)
    records = read_metrics(RUN_PATH, "train")
    assert [record["step"] for record in records] == [9, 10]
    assert all(record["lr"] < 1e-5 for record in records)


def test_rejected_origin_and_empty_model_directory_do_not_affect_the_next_launch(write_job_file, reference_run):
    (RUN_PATH / "model").mkdir(parents=True)
    job_file = write_job_file(FP32_NO_DROPOUT)
    assert NO_STEPS_LEFT_ERROR in run_expecting_input_error("pretrain", job_file, "--from-checkpoint", reference_run)
    run_cli("pretrain", job_file)
    assert read_loss_curve(RUN_PATH) == read_loss_curve(reference_run)
    assert (RUN_PATH / "model/model.safetensors").stat().st_mode == (RUN_PATH / "job.json").stat().st_mode


def test_restart_archives_the_run_except_on_a_requeue(write_job_file, monkeypatch):
    job_file = write_job_file()
    pretrain_until_step(job_file, 6)
    (RUN_PATH / "notes.txt").write_text("a user's file")
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # the job's first attempt exited before it recorded anything
    pretrain_until_step(job_file, 2, "--restart")
    [archive_directory] = list_archive_directories()
    assert list_checkpoint_steps(archive_directory) == [4, 6]
    assert list_checkpoint_steps() == [2]
    assert (RUN_PATH / "notes.txt").exists()
    assert "Resuming" in pretrain_until_step(job_file, 3, "--restart").stderr
    monkeypatch.delenv("SLURM_RESTART_COUNT")
    assert "Archived the previous run" in pretrain_until_step(job_file, 1, "--restart").stderr


def test_torchrun_restart_resumes_and_keeps_the_allocation_start_time(write_job_file):
    intervals = {"training.validation_steps": 300, "training.checkpoint_steps": 20}
    job_file = write_job_file(FP32_NO_DROPOUT, intervals, {"training.total_training_steps": 300})
    pretrain_until_step(job_file, 1)
    arguments = "pretrain", job_file, "--restart", "--time-limit=1h", "--device=cpu"
    process = Process(*TORCHRUN_TWO_RANKS, "--max-restarts=1", "-m", "bertjob", *arguments)
    wait_until(lambda: 20 in list_checkpoint_steps(), process)
    allocation_start_time = read_run_record()["launch"]["started"]
    os.kill(read_pid(RUN_PATH, 1), signal.SIGKILL)
    assert "Resuming from" in process.wait_for_exit()
    assert read_run_record()["launch"]["started"] == allocation_start_time
    assert len(list_archive_directories()) == 1
    assert [record["step"] for record in read_metrics(RUN_PATH, "train")] == list(range(1, 301))


def test_new_run_does_not_overwrite_user_files(write_job_file):
    job_file = write_job_file()
    original_content = job_file.read_text()
    assert "would overwrite its job.json" in run_expecting_input_error("pretrain", job_file, "--output-dir=.")
    assert job_file.read_text() == original_content
