"""Runs a task in this process, or in one worker process per device. `python -m` on this module is such a worker."""

import json
import sys
import time
from typing import Literal

from bertjob.allocator import restart_without_malloc_caches
from bertjob.config.options import LaunchOptions
from bertjob.config.schema import JobConfig
from bertjob.distributed.signals import StopRequest, handle_stop_signals
from bertjob.errors import EXIT_STOPPED, BertJobError, Stopped
from bertjob.logging_utils import log_to_console, run_and_report_errors


def launch_task(
    task: Literal["pretrain", "doctor"], job: JobConfig | None, options: LaunchOptions, start_time: float | None = None
) -> None:
    """Run `task` for `job`. `start_time` is when the command started, and defaults to now."""
    start_time = start_time or time.time()
    stop_request = StopRequest()
    with handle_stop_signals(stop_request.handle_signal):
        # These import torch, which is slow, so the signal handlers are installed first.
        from bertjob.distributed.process_group import plan_launch
        from bertjob.distributed.workers import run_workers

        plan = plan_launch(options)
        stop_request.follows_parent = plan.has_launcher
        if plan.starts_workers:
            request = json.dumps(
                [task, job and job.to_dict(), job and job.sampled_keys, options.model_dump(mode="json"), start_time]
            ).encode()
            command = [sys.executable, "-m", "bertjob.runner.launch"]
            _raise_for_status(run_workers(command, request, plan.worker_count, plan.launcher))
        elif task == "doctor":
            from bertjob.runner.doctor import run_diagnostics

            run_diagnostics(plan, job, options)
        else:
            from bertjob.runner.pretrain import run_pretraining

            assert job
            run_pretraining(plan, job, options, stop_request, start_time)


def _raise_for_status(exit_status: int) -> None:
    """Raise the exception for the workers' `exit_status`. It has no message, since they have printed the cause."""
    if exit_status == EXIT_STOPPED:
        raise Stopped("")
    if exit_status:
        raise BertJobError("", exit_status)


def _run_worker() -> None:
    task, job_content, sampled_keys, option_values, start_time = json.load(sys.stdin)
    options = LaunchOptions(**option_values)
    job = job_content and JobConfig.model_validate(job_content).model_copy(update={"sampled_keys": sampled_keys})
    with log_to_console(options.log_level):
        launch_task(task, job, options, start_time)


if __name__ == "__main__":
    restart_without_malloc_caches()
    sys.exit(run_and_report_errors(_run_worker))
