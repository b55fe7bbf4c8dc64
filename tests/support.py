"""Shared test helpers: a small job, runners for the `bertjob` command, and readers for a run directory."""

import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest
from make_corpus import make_documents

from bertjob import BertJobConfiguration
from bertjob.cli.main import main

ROOT = Path(__file__).parents[1]
BIN_DIRECTORY = Path(sys.executable).parent
BERTJOB_COMMAND = [sys.executable, "-m", "bertjob"]
BERT_HUB_NAME = "google-bert/bert-base-uncased"
DOCUMENTS = make_documents(120)
NO_DROPOUT = {"bert_model_config.hidden_dropout_prob": 0.0, "bert_model_config.attention_probs_dropout_prob": 0.0}
FP32_NO_DROPOUT = NO_DROPOUT | {"training.precision": "fp32"}
UNLIMITED_STEPS = {"training.total_training_steps": 1_000_000, "training.validation_steps": 1_000_000}
PROCESS_TIMEOUT_SECONDS = 600
POLL_INTERVAL_SECONDS = 0.02
MAX_OUTPUT_BYTES = 1 << 24


def write_job(path, corpus_path, tokenizer_path, changes=None):
    """Write a small job file to `path`, with `changes` applied by dotted key, and return `path`."""
    job = {
        "name": "test",
        "bert_token_file": str(tokenizer_path),
        "bert_model_config": {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 64,
        },
        "data": {"datasets": {"text": str(corpus_path)}, "max_seq_length": 48},
        "validation": {"examples": 11},
        "training": {
            "total_training_steps": 8,
            "global_batch_size": 7,
            "learning_rate": 3e-3,
            "log_steps": 1,
            "validation_steps": 4,
            "checkpoint_steps": 4,
            "compile": False,
        },
    }
    for key, value in (changes or {}).items():
        *parents, name = key.split(".")
        node = job
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    path.write_text(json.dumps(job, default=str))
    return path


def resolve_job_file(path, *overrides):
    """Return the `JobConfig` of the job file at `path`, after applying `KEY=VALUE` `overrides`."""
    configuration = BertJobConfiguration(path)
    for override in overrides:
        configuration.apply_override(override)
    return configuration.resolve_job()


@dataclass
class CommandResult:
    """The exit status and the output of `run_cli`."""

    status: int
    stdout: str
    stderr: str

    def parse_json(self):
        """Return stdout, parsed as one JSON value."""
        return json.loads(self.stdout)

    def parse_json_lines(self):
        """Return stdout, parsed as JSON Lines."""
        return [json.loads(line) for line in self.stdout.splitlines()]


def run_cli(*arguments, status=0):
    """Run `bertjob` with `arguments`, assert its exit `status` (`None` accepts any), and return a `CommandResult`.

    The command runs in this process, to avoid importing torch again.
    """
    stdout, stderr = io.StringIO(), io.StringIO()
    argv_patch = mock.patch.object(sys, "argv", ["bertjob", *map(str, arguments)])
    with argv_patch, redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        main()
    result = CommandResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())
    assert status is None or result.status == status, result.stderr
    assert result.status == 1 or "Traceback" not in result.stderr
    return result


def run_expecting_input_error(*arguments):
    """Run `bertjob` with `arguments`, assert exit status 2, and return its stderr."""
    return run_cli(*arguments, status=2).stderr


class Process:
    """A subprocess that runs `command` in a new process group. `conftest` kills those that a test leaves running."""

    instances = []

    def __init__(self, *command, env=None, cwd=None):
        self._output_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | {"PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}"}
        environment |= {name: str(value) for name, value in (env or {}).items()}
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._output_file,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=cwd,
            start_new_session=True,
        )
        self.pid = self.popen.pid
        self.instances.append(self)

    @property
    def output(self):
        """The combined stdout and stderr so far."""
        return os.pread(self._output_file.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")

    def wait_for_exit(self, status=0):
        """Wait for the process, assert its exit `status` (`None` accepts any), and return its output."""
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(PROCESS_TIMEOUT_SECONDS)
        actual_status = self.popen.returncode
        assert actual_status is not None, f"no exit within {PROCESS_TIMEOUT_SECONDS} s\n{self.output}"
        assert status in (None, actual_status), f"exit status {actual_status}, expected {status}\n{self.output}"
        return self.output

    def kill(self):
        """Send SIGKILL to the process, its descendants and its process group, and wait for it."""
        if self.popen.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


def wait_until(condition, *processes, timeout_seconds=300):
    """Poll `condition` and return its first truthy result. Fail on timeout, or if one of `processes` exits."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        for process in processes:
            assert process.popen.poll() is None or condition(), process.output
        assert time.monotonic() < deadline, "\n".join(process.output for process in processes)
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def read_metrics(run_path, split=None):
    """Return the complete metrics records of the run at `run_path`, optionally only those of `split`."""
    path = Path(run_path, "metrics.jsonl")
    complete_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    records = [json.loads(line, parse_constant=pytest.fail) for line in complete_lines]
    return [record for record in records if split in (None, record["split"])]


def read_last_step(run_path):
    """Return the last step that the run at `run_path` has logged, or 0."""
    return max((record["step"] for record in read_metrics(run_path)), default=0)


def read_loss_curve(run_path):
    """Return the reproducible metrics of the run at `run_path` by (split, step, name). No step may be duplicated."""
    names = "loss", "mlm_loss", "nsp_loss", "grad_norm", "tokens", "lr"
    records = read_metrics(run_path)
    assert len({(record["split"], record["step"]) for record in records}) == len(records) > 0
    return {
        (record["split"], record["step"], name): record[name] for record in records for name in names if name in record
    }


def approx_loss_curve(reference_path):
    """Return the loss curve of the run at `reference_path` as a `pytest.approx`, to allow for rounding."""
    return pytest.approx(read_loss_curve(reference_path), rel=2e-5)


def read_model_bytes(run_path):
    """Return the exported `model.safetensors` of the run at `run_path`."""
    return Path(run_path, "model", "model.safetensors").read_bytes()


def read_log(run_path, rank=0):
    """Return the log of `rank` in the run at `run_path`, or an empty string if it does not exist yet."""
    path = Path(run_path, "logs", f"rank-{rank}.log")
    return path.read_text() if path.exists() else ""


def read_pid(run_path, rank):
    """Return the latest process id in the log of `rank` in the run at `run_path`."""
    return int(read_log(run_path, rank).rpartition(", process ")[2].partition(" ")[0])


def list_checkpoints(run_path):
    """Return the checkpoint directories of the run at `run_path`, oldest first."""
    return sorted(Path(run_path, "checkpoints").glob("step-*"))


def skip_unless(condition, reason):
    """Skip the test with `reason` unless `condition` is true. In CI, fail instead of skipping."""
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
