"""`bertjob status`: the state, progress and latest error of a run, from its run directory."""

import time
from pathlib import Path
from typing import Any

import filelock

from bertjob.errors import EXIT_STOPPED, InputError
from bertjob.logging_utils import format_duration
from bertjob.run_directory import MetricsRecord, RunDirectory, RunRecord

MAX_LOG_IDLE_SECONDS = 600
OPTIONAL_LINE_FORMATS = {
    "loss": "Training loss: {:.4f}",
    "validation_loss": "Validation loss: {:.4f}",
    "checkpoint_step": "Latest checkpoint: step {:,}",
    "error": "First error: {}",
}


def open_run_directory(path: Path) -> RunDirectory:
    """Return the run directory at `path`, or raise `InputError` if there is no run."""
    run_directory = RunDirectory(path)
    if not run_directory.run_file.exists():
        raise InputError(f"{path} is not a run directory: it has no {run_directory.run_file.name}")
    return run_directory


def get_status(path: Path) -> dict[str, Any]:
    """Return the `--json` output for the run directory `path`."""
    run_directory = open_run_directory(path)
    is_running = _is_running(run_directory)  # first, so that the record of a launch that just ended is current
    record = run_directory.read_record()
    job = run_directory.read_job()
    training_metrics = _read_latest_metrics(run_directory, "train")
    if is_running:
        state = "running"
    elif run_directory.is_finished():
        state = "finished"
    else:
        state = "stopped" if record.exit_status == EXIT_STOPPED else "failed"
    return {
        "name": job.get("name", path.name),
        "state": state,
        "step": training_metrics.get("step", 0),
        "total_steps": job.get("training", {}).get("total_training_steps"),
        "tokens": training_metrics.get("tokens", 0),
        "seconds_left": 0 if state == "finished" else training_metrics.get("seconds_left"),
        "loss": training_metrics.get("loss"),
        "validation_loss": _read_latest_metrics(run_directory, "validation").get("loss"),
        "checkpoint_step": next(iter(run_directory.list_checkpoints()), None),
        "error": _describe_failure(run_directory, record) if state == "failed" else None,
    }


def _read_latest_metrics(run_directory: RunDirectory, split: str) -> MetricsRecord:
    return next((record for record in run_directory.read_metrics_in_reverse() if record["split"] == split), {})


def _is_running(run_directory: RunDirectory) -> bool:
    try:
        with run_directory.create_lock().acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # a read-only directory cannot be locked, so recent log writes decide
        idle_seconds = (time.time() - path.stat().st_mtime for path in run_directory.logs_directory.glob("*.log"))
        has_ended = run_directory.read_record().exit_status is not None or run_directory.is_finished()
        return not has_ended and any(seconds < MAX_LOG_IDLE_SECONDS for seconds in idle_seconds)


def _describe_failure(run_directory: RunDirectory, record: RunRecord) -> str:
    """Return the first line of the latest launch's error, with its time and the log that has the rest."""
    if error := record.error:
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(error.time))
        log_path = run_directory.get_log_path(error.rank).relative_to(run_directory.path)
        first_line = error.message.partition("\n")[0]
        return f"{first_line} ({timestamp}, {log_path})"
    if record.model_checksums:
        return "its exported model is missing or has changed. Run the same command to export it again"
    if record.exit_status:
        return f"it exited with status {record.exit_status}; the error is in {run_directory.logs_directory.name}/"
    return "it exited unexpectedly: it was killed, or its machine went down"


def format_status(status: dict[str, Any]) -> list[str]:
    """Return the result of `get_status` as lines of text."""
    lines = [f"{status['name']}: {status['state']}"]
    if total_steps := status["total_steps"]:
        step, seconds_left = status["step"], status["seconds_left"]
        eta = f", ETA {format_duration(seconds_left)}" if seconds_left else ""
        lines.append(f"Step {step:,} of {total_steps:,} ({step / total_steps:.0%}), {status['tokens']:,} tokens{eta}")
    return lines + [line.format(status[key]) for key, line in OPTIONAL_LINE_FORMATS.items() if status[key] is not None]
