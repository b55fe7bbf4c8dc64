"""Multi-GPU mode: a launched process starts one worker subprocess per device, and relays signals and exit statuses."""

import math
import os
import subprocess
import time
import uuid
from dataclasses import dataclass, replace
from typing import Any

from bertjob.distributed.launchers import LauncherEnvironment
from bertjob.distributed.signals import STOP_SIGNALS, handle_stop_signals
from bertjob.errors import EXIT_FAILED, EXIT_STOPPED

WORKER_VARIABLE = "BERTJOB_WORKER"  # INDEX/COUNT/LAUNCH_ID
GRACE_PERIOD_SECONDS = 5
POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class Worker:
    """One of the `count` subprocesses that `run_workers` starts. The default describes a process without workers."""

    index: int = 0
    count: int = 1
    launch_id: str = ""  # equal for the workers of one parent process

    def apply_launch_id(self, launcher: LauncherEnvironment) -> LauncherEnvironment:
        """Return `launcher`, with this worker's `launch_id` if it started a single process and has no id."""
        if launcher.process_count == 1 and not launcher.launch_id:
            return replace(launcher, launch_id=self.launch_id)
        return launcher


def get_current_worker() -> Worker | None:
    """Return the worker that this process is, or None if `run_workers` did not start it."""
    if WORKER_VARIABLE not in os.environ:
        return None
    index, count, launch_id = os.environ[WORKER_VARIABLE].split("/")
    return Worker(int(index), int(count), launch_id)


def run_workers(command: list[str], request: bytes, worker_count: int, launcher: LauncherEnvironment) -> int:
    """Run `command` in `worker_count` subprocesses, each with `request` on its standard input.

    Return 0, or the exit status of the first that fails or stops. Worker 0 inherits the PMI socket of `launcher`.
    """
    processes: list[subprocess.Popen[bytes]] = []
    launch_id = uuid.uuid4().hex

    def forward_signal(signal_number: int, frame: Any) -> None:
        for process in processes:
            process.send_signal(signal_number)

    with handle_stop_signals(forward_signal):
        try:
            for index in range(worker_count):
                environment = os.environ | {WORKER_VARIABLE: f"{index}/{worker_count}/{launch_id}"}
                pass_fds = [launcher.pmi_descriptor] if launcher.pmi_descriptor is not None and index == 0 else []
                processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=pass_fds))
            for process in processes:
                assert process.stdin
                with process.stdin:
                    process.stdin.write(request)
            return_code = _wait_for_workers(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    if -return_code in STOP_SIGNALS:  # the signal killed a worker that had not installed its handler yet
        return EXIT_STOPPED
    return EXIT_FAILED if return_code < 0 else return_code


def _wait_for_workers(processes: list[subprocess.Popen[bytes]]) -> int:
    """Return the first nonzero return code of `processes`, or 0. After it, the rest get a grace period to exit."""
    first_nonzero_code, deadline = 0, math.inf
    while True:
        return_codes = [process.poll() for process in processes]
        nonzero_codes = [code for code in return_codes if code]
        if nonzero_codes and not first_nonzero_code:
            first_nonzero_code = nonzero_codes[0]
            deadline = time.monotonic() + GRACE_PERIOD_SECONDS
        if None not in return_codes or time.monotonic() > deadline:
            return first_nonzero_code
        time.sleep(POLL_INTERVAL_SECONDS)
