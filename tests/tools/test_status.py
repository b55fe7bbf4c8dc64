"""`bertjob status`."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import (
    BERTJOB_COMMAND,
    ROOT,
    UNLIMITED_STEPS,
    Process,
    read_last_step,
    read_log,
    read_metrics,
    read_pid,
    run_cli,
    run_expecting_input_error,
    wait_until,
)

RUN_PATH = Path("runs/test")
ENCODING_ERROR = "is not valid utf-8"
# The command line, but it kills itself where it would open its log. No external signal can be timed that precisely.
KILL_BEFORE_LOGGING_SCRIPT = """
import signal
from bertjob.cli.main import main
from bertjob.runner import pretrain
pretrain.log_to_file = lambda path, rank: signal.raise_signal(signal.SIGKILL)
main()
"""


def read_failure_message(run_path=RUN_PATH):
    """Assert that `bertjob status` reports `run_path` as failed, in JSON and as text, and return its error."""
    status = run_cli("status", run_path, "--json").parse_json()
    assert status["state"] == "failed"
    assert f"First error: {status['error']}\n" in run_cli("status", run_path).stdout
    return status["error"]


@pytest.fixture
def failed_launch(write_job_file):
    """Leave a run in `RUN_PATH` whose only launch failed with `ENCODING_ERROR`."""
    invalid_corpus = Path("invalid.txt").absolute()
    invalid_corpus.write_bytes("The café is open.\n".encode("latin-1") * 100)
    job_file = write_job_file({"data.datasets": {"text": invalid_corpus}}, name="invalid.json")
    assert ENCODING_ERROR in run_expecting_input_error("pretrain", job_file)
    assert ENCODING_ERROR in read_failure_message()


def test_status_reports_a_finished_run(reference_run):
    status = run_cli("status", reference_run, "--json").parse_json()
    assert (status["state"], status["step"]) == ("finished", 8)
    assert status["validation_loss"] == read_metrics(reference_run)[-1]["loss"]
    assert "Step 8 of 8 (100%)" in run_cli("status", reference_run).stdout


def test_status_rejects_a_directory_without_a_run():
    assert "not a run directory" in run_expecting_input_error("status", ".")


def test_status_omits_the_previous_error_after_a_launch_is_killed_before_logging(failed_launch, write_job_file):
    previous_log = read_log(RUN_PATH)
    process = Process(sys.executable, "-c", KILL_BEFORE_LOGGING_SCRIPT, "pretrain", write_job_file())
    process.wait_for_exit(status=-signal.SIGKILL)
    assert ENCODING_ERROR in previous_log and read_log(RUN_PATH) == previous_log
    message = read_failure_message()
    assert "exited unexpectedly" in message and ENCODING_ERROR not in message


def test_status_omits_the_previous_error_after_a_launch_is_killed_during_startup(failed_launch, write_job_file):
    previous_log = read_log(RUN_PATH)
    process = Process(*BERTJOB_COMMAND, "pretrain", write_job_file(UNLIMITED_STEPS))
    wait_until(lambda: read_log(RUN_PATH) != previous_log, process)
    running_status = run_cli("status", RUN_PATH, "--json").parse_json()
    assert (running_status["state"], running_status["error"]) == ("running", None)
    process.kill()
    message = read_failure_message()
    assert "exited unexpectedly" in message and ENCODING_ERROR not in message


def test_status_reports_the_error_without_the_logs_directory(failed_launch):
    expected_message = read_failure_message()
    shutil.rmtree(RUN_PATH / "logs")
    assert read_failure_message() == expected_message


@pytest.mark.parametrize("killed_rank", [0, 1], ids=["writer", "non-writer"])
@pytest.mark.parametrize(
    "options_by_process",
    [
        pytest.param([["--devices=2"]], id="workers"),
        pytest.param(
            [[f"--rank={rank}", "--world-size=2", "--master-addr=127.0.0.1"] for rank in range(2)], id="processes"
        ),
    ],
)
def test_status_names_the_killed_rank(write_job_file, options_by_process, killed_rank):
    command = *BERTJOB_COMMAND, "pretrain", write_job_file(UNLIMITED_STEPS), "--device=cpu"
    processes = [Process(*command, *options) for options in options_by_process]
    wait_until(lambda: read_last_step(RUN_PATH) >= 2, *processes)
    os.kill(read_pid(RUN_PATH, killed_rank), signal.SIGKILL)
    for process in processes:
        process.wait_for_exit(status=None)
    message = read_failure_message().lower()
    surviving_rank = 1 - killed_rank
    assert f"rank {killed_rank}" in message and "exited unexpectedly" in message
    assert f"rank {surviving_rank}" not in message and f"logs/rank-{surviving_rank}.log" in message


def test_status_reports_the_exit_status_of_a_format_1_run_without_an_error_key():
    run_path = shutil.copytree(ROOT / "tests/fixtures/format-1/run", Path("run"))
    run_file = run_path / "run.json"
    content = json.loads(run_file.read_text())
    assert "error" not in content
    run_file.write_text(json.dumps(content | {"ended": 1}))
    assert read_failure_message(run_path) == "it exited with status 1; the error is in logs/"
