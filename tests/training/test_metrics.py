"""The metrics records of a run, and its progress bar."""

import os
import pty
import subprocess

import numpy as np
import pytest
from support import BERTJOB_COMMAND, FP32_NO_DROPOUT, read_metrics, run_cli
from training_runs import RUN_PATH


def test_records_have_the_expected_steps_and_keys(reference_run):
    training_records = read_metrics(reference_run, "train")
    validation_records = read_metrics(reference_run, "validation")
    assert [record["step"] for record in training_records] == list(range(1, 9))
    assert [record["step"] for record in validation_records] == [4, 8]
    validation_keys = {"split", "step", "loss", "mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy"}
    assert validation_records[0].keys() == validation_keys
    assert training_records[0].keys() > validation_keys | {"lr", "grad_norm", "tokens"}


def test_record_averages_the_steps_since_the_previous_record(write_job_file, reference_run):
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, {"training.log_steps": 5}))
    step_losses = [record["nsp_loss"] for record in read_metrics(reference_run, "train")]
    actual = {record["step"]: record["nsp_loss"] for record in read_metrics(RUN_PATH, "train")}
    assert actual == pytest.approx({5: np.mean(step_losses[:5]), 8: np.mean(step_losses[5:])})


def test_terminal_shows_a_progress_bar_instead_of_log_lines(write_job_file):
    master_descriptor, slave_descriptor = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
    command = [*BERTJOB_COMMAND, "pretrain", write_job_file()]
    process = subprocess.Popen(command, stderr=slave_descriptor, env=environment)
    os.close(slave_descriptor)
    output = b""
    with pytest.raises(OSError):  # reading a pseudoterminal raises EIO once its other end is closed
        while chunk := os.read(master_descriptor, 4096):
            output += chunk
    os.close(master_descriptor)
    assert process.wait() == 0
    assert "━" in output.decode()
    assert b"tokens/s" in output
    assert b"step 2/8" not in output
