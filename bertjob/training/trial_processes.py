"""Runs kernel trials in subprocesses, so that a crash or a hang fails only that trial."""

import json
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import batched

import loky
import psutil

from bertjob.logging_utils import FILE_ONLY
from bertjob.training.kernel_trial import TrialRequest

logger = logging.getLogger(__name__)
TRIAL_COMMAND = [sys.executable, "-P", "-m", "bertjob.training.kernel_trial"]
STAGE_TIMEOUT_SECONDS = 300.0
MAX_LOGGED_OUTPUT_LENGTH = 4000


@dataclass
class TrialResult:
    """The kernels and step times of a trial. One that fails in its graph stage still has `eager_seconds`."""

    kernels: list[str] = field(default_factory=list)  # the fields of a `KernelConfig`
    eager_seconds: float | None = None
    graph_seconds: float | None = None
    error: str | None = None
    is_transient: bool = False  # the error may not recur


class TrialProcess:
    """The subprocess that runs the trial `request`. Each stage's response updates `result`."""

    def __init__(self, request: TrialRequest, compile_thread_count: int) -> None:
        self.result = TrialResult()
        self._deadline = 0.0
        self._stderr_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(compile_thread_count), **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that it imports this copy of bertjob
        self._process = subprocess.Popen(
            TRIAL_COMMAND,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            env=environment,
        )
        self._send_line(request.model_dump_json())

    def _send_line(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `finish_stage` reports why the process exited
            self._process.stdin.write(f"{line}\n".encode())

    def start_stage(self) -> None:
        """Start the next stage and its timeout, unless the trial has failed."""
        self._deadline = time.monotonic() + STAGE_TIMEOUT_SECONDS
        if not self.result.error:
            self._send_line("")

    def finish_stage(self) -> None:
        """Wait for the current stage, and add its response, timeout or crash to `result`."""
        if self.result.error:
            return
        assert self._process.stdout
        timeout_seconds = max(self._deadline - time.monotonic(), 0)
        readable_files, _, _ = select.select([self._process.stdout], [], [], timeout_seconds)
        if not readable_files:
            response = {"error": f"timed out after {STAGE_TIMEOUT_SECONDS:.0f} s", "is_transient": True}
        elif line := self._process.stdout.readline():
            response = json.loads(line)
        else:
            exit_status = self._process.wait()
            cause = signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"
            response = {"error": f"its process terminated: {cause}", "is_transient": exit_status == -signal.SIGKILL}
        vars(self.result).update(response)
        if self.result.error:
            self.close()

    def close(self) -> None:
        """Kill the process and its compiler subprocesses, and log its output if the trial failed."""
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.kill()
        self._process.__exit__(None, None, None)  # closes the pipes and waits
        if self.result.error and not self._stderr_file.closed:
            self._stderr_file.seek(0)
            output = self._stderr_file.read()[-MAX_LOGGED_OUTPUT_LENGTH:]
            logger.debug("Output of the failed trial:\n%s", output, extra=FILE_ONLY)
        self._stderr_file.close()


def run_trials(requests: list[TrialRequest], max_concurrency: int) -> list[TrialResult]:
    """Return the result of each of `requests`. Up to `max_concurrency` compile at once, but only one is timed at once.

    The stages are those of `KernelTrial.run_stages`.
    """
    results, core_count = [], loky.cpu_count()
    for concurrent_requests in batched(requests, max(min(max_concurrency, core_count), 1)):
        with ExitStack() as stack:
            thread_count = max(core_count // len(concurrent_requests), 1)
            trials = [
                stack.enter_context(closing(TrialProcess(request, thread_count))) for request in concurrent_requests
            ]
            _run_next_stage(trials)  # compile the operators
            for trial in trials:
                _run_next_stage([trial])  # check and sweep them
            _run_next_stage(trials)  # compile the model
            for trial in trials:
                _run_next_stage([trial])  # time it eagerly
                _run_next_stage([trial])  # time it with CUDA graphs
                trial.close()
            results += [trial.result for trial in trials]
    return results


def _run_next_stage(trials: list[TrialProcess]) -> None:
    """Run the next stage of all `trials` concurrently."""
    start_time = time.monotonic()
    for trial in trials:
        trial.start_stage()
    for trial in trials:
        trial.finish_stage()
    logger.debug("A stage of %d trials took %.1f s", len(trials), time.monotonic() - start_time)
