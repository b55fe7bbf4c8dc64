"""Profile the training steps of `bertjob pretrain`, and print one JSON object.

Usage: python scripts/profile_step.py WARMUP_STEPS MEASURED_STEPS JOB [OPTIONS OF pretrain]

After the warmup, MEASURED_STEPS steps are timed. As many further steps are profiled, since the profiler slows the host.
"""

import json
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from unittest import mock

import torch
from torch.autograd import DeviceType

from bertjob.allocator import restart_without_malloc_caches
from bertjob.cli.main import main
from bertjob.training.trainer import Trainer

MATMUL_PATTERN = re.compile(r"aten::(mm|bmm|addmm)$|mkldnn::|nvjet|gemm|cutlass")
LISTED_KERNEL_COUNT = 60
MAX_NAME_LENGTH = 100
HEAP_HEADROOM_BYTES = 3 << 30


def summarize_profile(profiler: torch.profiler.profile, step_count: int) -> dict:
    """Return the statistics of `profiler`, averaged over `step_count` steps.

    Times are those of GPU kernels if there are any, and otherwise the operators' self times.
    """
    events = profiler.events()
    operators = [event for event in events if re.match(r"(aten|bertjob|mkldnn)::", event.name)]
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    milliseconds, call_counts = Counter(), Counter()
    for event in kernels or events:
        name = event.name[:MAX_NAME_LENGTH]
        milliseconds[name] += (event.device_time if kernels else event.self_cpu_time_total) / 1e3
        call_counts[name] += 1
    matmul_milliseconds = sum(value for name, value in milliseconds.items() if MATMUL_PATTERN.search(name))
    return {
        "operator_calls": len(operators) / step_count,
        "profiled_ms": milliseconds.total() / step_count,
        "matmul_fraction": matmul_milliseconds / milliseconds.total(),
        "kernels": [
            {"name": name, "calls": call_counts[name] / step_count, "ms": round(value / step_count, 3)}
            for name, value in milliseconds.most_common(LISTED_KERNEL_COUNT)
        ],
    }


def profile_steps(warmup_steps: int, measured_steps: int, arguments: list[str]) -> dict:
    """Run `bertjob pretrain` with `arguments`, and return the host time and the profile of its measured steps."""
    profiler = torch.profiler.profile()
    train_step = Trainer._train_step
    first_profiled_step = warmup_steps + measured_steps
    total_steps = first_profiled_step + measured_steps
    durations = []

    def run_measured_step(*step_arguments) -> None:
        if len(durations) == first_profiled_step:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            else:  # the profiler's records fragment the heap, whose growth would add page faults to every step
                torch.ones(HEAP_HEADROOM_BYTES, dtype=torch.uint8)
            profiler.start()
        start_time = time.perf_counter()
        with torch.profiler.record_function("Python"):
            train_step(*step_arguments)
        durations.append(time.perf_counter() - start_time)
        if len(durations) == total_steps:
            profiler.stop()
            raise SystemExit

    with tempfile.TemporaryDirectory() as temporary_directory, suppress(SystemExit):
        sys.argv = ["bertjob", "pretrain", f"--output-dir={temporary_directory}/run", "--devices=1", *arguments]
        with mock.patch.object(Trainer, "_train_step", run_measured_step):
            main()
    if len(durations) < total_steps:
        sys.exit(f"The run ended after {len(durations)} steps, but profiling needs {total_steps}")
    host_ms = 1e3 * statistics.median(durations[warmup_steps:first_profiled_step])
    return {"host_ms": host_ms} | summarize_profile(profiler, measured_steps)


if __name__ == "__main__":
    restart_without_malloc_caches()
    print(json.dumps(profile_steps(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])))
