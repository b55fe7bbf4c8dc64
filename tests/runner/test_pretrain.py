"""One launch of `bertjob pretrain`: its log, the Python API, and stopping on a signal or a time limit."""

import os
import signal
from pathlib import Path

import pytest
from support import (
    BERTJOB_COMMAND,
    FP32_NO_DROPOUT,
    UNLIMITED_STEPS,
    Process,
    read_last_step,
    read_log,
    read_model_bytes,
    read_pid,
    run_cli,
    run_expecting_input_error,
    wait_until,
)
from training_runs import RUN_PATH, list_checkpoint_steps, read_run_state

from bertjob import BertJobConfiguration, InputError, Stopped, pretrain


def test_log_records_the_version_job_environment_and_data_health(reference_run):
    for expected in ("rank 0 INFO bertjob 0.", 'Job: {"name": "test"', "NCCL_DEBUG=WARN", "tokens per word"):
        assert expected in read_log(reference_run)


def test_finished_run_is_not_trained_again(reference_run):
    assert "already finished" in run_cli("pretrain", reference_run / "job.json", "--output-dir", reference_run).stderr


def test_python_api_stops_resumes_and_validates_the_job(write_job_file, reference_run):
    configuration = BertJobConfiguration(config_file_path=write_job_file(FP32_NO_DROPOUT))
    with pytest.raises(Stopped):
        pretrain(configuration, output_dir="output", stop_at_step=3)
    assert pretrain(configuration, output_dir="output") == Path("output/model").absolute()
    assert read_model_bytes("output") == read_model_bytes(reference_run)
    configuration.config["training"]["seed"] = -1
    with pytest.raises(InputError, match="seed"):
        pretrain(configuration)


@pytest.mark.parametrize(("stop_signal", "world_size"), [(signal.SIGTERM, 1), (signal.SIGINT, 2), (signal.SIGUSR1, 2)])
def test_signal_stops_all_ranks_with_a_checkpoint(write_job_file, stop_signal, world_size):
    job_file = write_job_file(UNLIMITED_STEPS, {"training.checkpoint_steps": 10**6})
    process = Process(*BERTJOB_COMMAND, "pretrain", job_file, "--devices", world_size, "--device=cpu")
    wait_until(lambda: read_last_step(RUN_PATH) > 2, process)
    assert read_run_state() == "running"
    if world_size == 1:
        assert "in use by another launch" in run_expecting_input_error("pretrain", job_file)
    # SIGUSR1 reaches only rank 1, and the others reach the parent of all ranks.
    os.kill(read_pid(RUN_PATH, 1) if stop_signal == signal.SIGUSR1 else process.pid, stop_signal)
    assert f"Stopped by {stop_signal.name}" in process.wait_for_exit(75)
    assert list_checkpoint_steps() == [read_last_step(RUN_PATH)]
    assert read_run_state() == "stopped"


def test_time_limit_stops_with_a_checkpoint(write_job_file):
    result = run_cli("pretrain", write_job_file(UNLIMITED_STEPS), "--time-limit=2s", status=75)
    assert "Stopped by --time-limit" in result.stderr
    last_step = read_last_step(RUN_PATH)  # on a slow machine, the limit can expire before step 1
    assert list_checkpoint_steps()[-1:] == ([last_step] if last_step else [])
