"""Test and time the GPU path on one GPU.

The checks that only compile or compare run concurrently; then the timed checks run one at a time. Each check's result,
or its error, is added to the report as soon as it finishes.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from bertjob.config.recipes import MODEL_SIZES
from bertjob.filesystem import write_json
from bertjob.run_directory import MetricsRecord, RunDirectory

ROOT = Path(__file__).parents[1]
CUDA_TEST_FILE = ROOT / "tests/training/test_cuda.py"
VOCAB_SIZE = 30522
PROFILED_STEPS = 2
MAX_LOSS_DIFFERENCE = 0.05  # between the fused and the plain curve, whose dropout masks differ
ENVIRONMENT_SCRIPT = """
import json, platform, torch, transformers, triton
gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else None
versions = {module.__name__: module.__version__ for module in (torch, triton, transformers)}
print(json.dumps({"gpu": gpu_name, "python": platform.python_version()} | versions))
"""
# This compiles the expert baseline and prints an empty line. It then waits for a step count, and prints the step time.
EXPERT_SCRIPT = """
import json, os, statistics, sys, torch
from bertjob.tools.baselines import build_step
run_step = build_step(**json.loads(sys.argv[1]))
run_step()
torch.cuda.empty_cache()
print(flush=True)
step_count = int(input())
print(statistics.median([run_step() for _ in range(2 * step_count)][step_count:]), flush=True)
os._exit(0)  # a normal exit takes seconds
"""
type CheckResult = dict[str, Any]


class BenchmarkCase(NamedTuple):
    """A key of `MODEL_SIZES`, and the batch shape to train it on."""

    model_size: str
    seq_length: int
    batch_size: int

    @property
    def name(self) -> str:
        """The case's key in the report, such as `base-128-256`."""
        return "-".join(map(str, self))


class DeviceSettings(NamedTuple):
    """The cases and step counts for one value of `--device`."""

    cases: list[BenchmarkCase]
    warmup_steps: int
    timed_steps: int
    curve_case: BenchmarkCase
    curve_steps: int


class ChildProcess(NamedTuple):
    """A Python subprocess, and the file that receives its standard error."""

    popen: subprocess.Popen[str]
    stderr_file: IO[str]


DEVICE_SETTINGS = {
    "cuda": DeviceSettings(
        cases=[
            BenchmarkCase("base", 128, 256),
            BenchmarkCase("large", 512, 32),
            BenchmarkCase("large", 128, 32),
            BenchmarkCase("mini", 128, 32),
        ],
        warmup_steps=20,
        timed_steps=30,
        curve_case=BenchmarkCase("base", 128, 32),
        curve_steps=300,
    ),
    "cpu": DeviceSettings(
        cases=[BenchmarkCase("tiny", 32, 4)],
        warmup_steps=2,
        timed_steps=4,
        curve_case=BenchmarkCase("tiny", 32, 4),
        curve_steps=12,
    ),
}


class GpuChecker:
    """Runs the checks that `options` requests in `work_directory`, and collects their results in `report`."""

    def __init__(self, options: argparse.Namespace, work_directory: Path) -> None:
        self._options, self._work_directory = options, work_directory
        self._settings = DEVICE_SETTINGS[options.device]
        self._on_gpu = options.device == "cuda"
        self._corpus_path = (options.corpus or work_directory / "corpus.txt").absolute()
        self._tokenizer_path = (options.tokenizer or work_directory / "vocab.txt").absolute()
        self._start_time = time.monotonic()
        self._lock = threading.Lock()
        self._processes: list[subprocess.Popen[str]] = []
        self._expert_processes: dict[BenchmarkCase, ChildProcess] = {}
        self._is_canceled = False
        self.report: dict[str, CheckResult] = {}

    def run_checks(self) -> None:
        """Run the untimed checks concurrently, then the timed ones sequentially."""
        cases = [case for case in self._settings.cases if self._is_requested(case.name)]
        checks = {"environment": self._check_environment}
        checks |= {f"compile expert {case.name}": partial(self._compile_expert, case) for case in cases}
        if self._is_requested("tests"):
            checks["tests"] = partial(self._run_tests, "not nccl", process_count=8)
            checks["nccl"] = partial(self._run_tests, "nccl", process_count=1)
        with ThreadPoolExecutor(16) as executor:
            futures = [executor.submit(self._run_check, name, check) for name, check in checks.items()]
            self._run_check("prepare", self._prepare_data)
            for case in filter(self._should_force_triton, cases):
                check = partial(self._compile_bertjob, case)
                futures.append(executor.submit(self._run_check, f"compile {case.name}", check))
            if self._is_requested("curves"):
                self._run_check("curves", self._compare_loss_curves)
            for future in futures:
                future.result()
        for case in cases:
            self._run_check(f"expert {case.name}", partial(self._time_expert, case))
        for case in cases:
            self._run_check(f"profile {case.name}", partial(self._train_and_profile, case))
            self._run_check(case.name, partial(self._read_step_times, case))

    def cancel_checks(self) -> None:
        """Kill the running subprocesses. The remaining checks then fail immediately."""
        with self._lock:
            self._is_canceled = True
        for process in self._processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _is_requested(self, name: str) -> bool:
        return bool(re.search(self._options.only, name))

    def _should_force_triton(self, case: BenchmarkCase) -> bool:
        return not re.search(self._options.select, case.name)

    def _run_check(self, name: str, check: Callable[[], CheckResult]) -> None:
        """Call `check`, write its result or error to the report under `name`, and print a summary."""
        start_time = time.monotonic()
        try:
            result = {"passed": True} | check()
        except Exception as error:
            result = {"passed": False, "error": f"{type(error).__name__}: {error}"}
        with self._lock:
            self.report[name] = result | {"seconds": round(time.monotonic() - start_time)}
            write_json(self._options.report, self.report)
            summary = {key: value for key, value in result.items() if not isinstance(value, list | dict)}
            print(f"{time.monotonic() - self._start_time:3.0f} s  {name}: {json.dumps(summary)[:600]}", flush=True)

    def _start_python(self, *arguments: object) -> ChildProcess:
        stderr_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with self._lock:
            if self._is_canceled:
                raise TimeoutError(f"not started within --time-limit {self._options.time_limit}")
            popen = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                text=True,
                cwd=self._work_directory,
                env=os.environ | ({} if self._on_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
                start_new_session=True,
            )
            self._processes.append(popen)
        return ChildProcess(popen, stderr_file)

    def _wait_for_output(self, child: ChildProcess, input_text: str = "", allowed_statuses: tuple = (0,)) -> str:
        """Send `input_text` to `child`, and return its standard output if it exits with one of `allowed_statuses`."""
        output, _ = child.popen.communicate(input_text)
        if child.popen.returncode not in allowed_statuses:
            child.stderr_file.seek(0)
            cause = "killed at --time-limit" if self._is_canceled else f"exit status {child.popen.returncode}"
            raise RuntimeError(f"{cause}\n{output[-2000:]}\n{child.stderr_file.read()[-5000:]}")
        return output

    def _run_python(self, *arguments: object, allowed_statuses: tuple = (0,)) -> str:
        return self._wait_for_output(self._start_python(*arguments), allowed_statuses=allowed_statuses)

    def _check_environment(self) -> CheckResult:
        environment = json.loads(self._run_python("-c", ENVIRONMENT_SCRIPT))
        return environment | {"passed": bool(environment["gpu"]) or not self._on_gpu}

    def _run_tests(self, keyword_expression: str, process_count: int) -> CheckResult:
        """Run the CUDA tests that match pytest's `keyword_expression`, and return their counts and failures."""
        junit_path = self._work_directory / f"{keyword_expression}.xml"
        pytest_options = (
            *("-k", keyword_expression),
            f"--numprocesses={process_count}",
            f"--junitxml={junit_path}",
            "--tb=short",
            "--maxschedchunk=1",
            f"--basetemp={junit_path.with_suffix('')}",
        )
        self._run_python("-m", "pytest", CUDA_TEST_FILE, *pytest_options, allowed_statuses=(0, 1))
        tests = list(ElementTree.parse(junit_path).iter("testcase"))
        failures = {test.get("name"): item.text for test in tests for item in test if item.tag in ("failure", "error")}
        skipped_count = sum(test.find("skipped") is not None for test in tests)
        return {
            "passed": not failures,
            "passed_count": len(tests) - len(failures) - skipped_count,
            "skipped_count": skipped_count,
            "failures": failures,
            "test_seconds": {test.get("name"): float(test.get("time")) for test in tests},
        }

    def _write_job(self, name: str, case: BenchmarkCase, **training_overrides: Any) -> Path:
        """Write the job `name` for `case` with `training_overrides`, and return its path."""
        job = {
            "name": name,
            "bert_token_file": str(self._tokenizer_path),
            "bert_model_config": MODEL_SIZES[case.model_size],
            "data": {"datasets": {"text": str(self._corpus_path)}, "max_seq_length": case.seq_length},
            "training": {
                "total_training_steps": 1_000_000,
                "learning_rate": 1e-4,
                "global_batch_size": case.batch_size,
                "log_steps": 1,
                "keep_checkpoints": 1,
                **training_overrides,
            },
        }
        job_file = self._work_directory / f"{name}.json"
        write_json(job_file, job)
        return job_file

    def _run_pretrain(self, job_file: Path) -> tuple[list[MetricsRecord], list[str]]:
        self._run_python("-m", "bertjob", "pretrain", job_file, "--devices=1", "--log-level=debug")
        return self._read_run(job_file.stem)

    def _read_run(self, name: str) -> tuple[list[MetricsRecord], list[str]]:
        """Return the training records of the run `name`, and its log without the job and the progress lines."""
        run_directory = RunDirectory(self._work_directory / "runs" / name)
        log_lines = run_directory.get_log_path(0).read_text().splitlines()
        records = [record for record in run_directory.read_metrics() if record["split"] == "train"]
        return records, [line for line in log_lines if not re.search(r" (step \d+/|Job: )", line)]

    def _prepare_data(self) -> CheckResult:
        if not self._options.corpus:
            document_count = 20_000 if self._on_gpu else 200
            self._run_python(ROOT / "scripts/make_corpus.py", self._corpus_path, document_count)
        if not self._options.tokenizer:
            self._run_python("-m", "bertjob", "vocab", self._corpus_path, "--output", "trained")
            tokens = (self._work_directory / "trained/vocab.txt").read_text().splitlines()
            # Pad to BERT's vocabulary size, so that the MLM head has its real cost.
            tokens += [f"[unused{index}]" for index in range(len(tokens), VOCAB_SIZE)]
            self._tokenizer_path.write_text("\n".join(tokens) + "\n")
        job_file = self._write_job("prepare", self._settings.curve_case)
        return {"tokens": json.loads(self._run_python("-m", "bertjob", "prepare", job_file, "--json"))["tokens"]}

    def _compare_loss_curves(self) -> CheckResult:
        """Train with the fused kernels and on the plain path, and compare the losses."""
        case, step_count = self._settings.curve_case, self._settings.curve_steps
        variants = {
            "fused": {"kernels": "triton", "cuda_graphs": True, "compile": self._on_gpu},
            "plain": {"kernels": "torch", "cuda_graphs": False, "compile": False},
        }
        job_files = [
            self._write_job(name, case, total_training_steps=step_count, log_steps=step_count // 6, **overrides)
            for name, overrides in variants.items()
        ]
        with ThreadPoolExecutor() as executor:
            (fused_records, log_lines), (plain_records, _) = executor.map(self._run_pretrain, job_files)
        fused_losses = [record["loss"] for record in fused_records]
        plain_losses = [record["loss"] for record in plain_records]
        max_difference = max(abs(fused - plain) for fused, plain in zip(fused_losses, plain_losses, strict=True))
        kernels = find_last_match(r"Kernels: ([^;]*)", log_lines)
        is_fused = not self._on_gpu or (kernels.count("triton") == 3 and "with CUDA graphs" in kernels)
        skipped_steps = fused_records[-1]["skipped_steps"] + plain_records[-1]["skipped_steps"]
        return {
            "passed": is_fused and max_difference <= MAX_LOSS_DIFFERENCE and not skipped_steps,
            "max_loss_difference": round(max_difference, 4),
            "kernels": kernels,
            "fused": fused_losses,
            "plain": plain_losses,
            "log": log_lines,
        }

    def _compile_expert(self, case: BenchmarkCase) -> CheckResult:
        """Start the expert baseline of `case`, and wait until it has compiled. `_time_expert` continues it."""
        config = MODEL_SIZES[case.model_size] | {"vocab_size": VOCAB_SIZE}
        arguments = dict(
            baseline="expert",
            config=config,
            seq_length=case.seq_length,
            batch_size=case.batch_size,
            use_bf16=self._on_gpu,
        )
        child = self._start_python("-c", EXPERT_SCRIPT, json.dumps(arguments))
        if not child.popen.stdout.readline():
            self._wait_for_output(child)  # raises its error
        self._expert_processes[case] = child
        return {}

    def _time_expert(self, case: BenchmarkCase) -> CheckResult:
        output = self._wait_for_output(self._expert_processes[case], f"{self._settings.warmup_steps // 2}\n")
        return {"step_ms": round(1000 * float(output), 2)}

    def _write_timed_job(self, case: BenchmarkCase) -> Path:
        overrides = {"kernels": "triton", "cuda_graphs": True} if self._should_force_triton(case) else {}
        return self._write_job(case.name, case, **overrides)

    def _compile_bertjob(self, case: BenchmarkCase) -> CheckResult:
        """Check the kernels of `case` and fill the caches with `doctor`. Concurrent checks distort its timings."""
        self._run_python("-m", "bertjob", "doctor", self._write_timed_job(case), "--devices=1")
        return {}

    def _train_and_profile(self, case: BenchmarkCase) -> CheckResult:
        """Train `case`, and return its profile. The profiler starts only after the timed steps."""
        step_counts = self._settings.warmup_steps + self._settings.timed_steps, PROFILED_STEPS
        arguments = *step_counts, self._write_timed_job(case), f"--output-dir=runs/{case.name}", "--log-level=debug"
        return json.loads(self._run_python(ROOT / "scripts/profile_step.py", *arguments).splitlines()[-1])

    def _read_step_times(self, case: BenchmarkCase) -> CheckResult:
        """Return the median step time in the metrics that `_train_and_profile` wrote for `case`."""
        warmup_steps = self._settings.warmup_steps
        records, log_lines = self._read_run(case.name)
        records = records[: warmup_steps + self._settings.timed_steps]
        token_counts, step_seconds = [], []
        for previous_record, record in pairwise(records[warmup_steps - 1 :]):
            token_counts.append(record["tokens"] - previous_record["tokens"])
            step_seconds.append(token_counts[-1] / record["tokens_per_second"])
        step_ms, tokens_per_step = 1000 * statistics.median(step_seconds), statistics.mean(token_counts)
        expert_ms = self.report[f"expert {case.name}"].get("step_ms")
        # A forced selection was timed beside other checks, so its speedup is omitted.
        kernels_pattern = r"Kernels: ([^;]*)" if self._should_force_triton(case) else r"Kernels: (.*)"
        return {
            "passed": not records[-1]["skipped_steps"],
            "step_ms": round(step_ms, 2),
            "tokens_per_second": round(1000 * tokens_per_step / step_ms),
            "ratio_to_expert": expert_ms and round(expert_ms / step_ms, 2),
            "fill": round(tokens_per_step / case.batch_size / case.seq_length, 3),
            "selection_time": find_last_match(r"Kernel selection took (.*)", log_lines),
            "kernels": find_last_match(kernels_pattern, log_lines),
            "log": log_lines,
        }


def find_last_match(pattern: str, lines: list[str]) -> str:
    """Return the group of the last match of `pattern` in `lines`, or an empty string if there is none."""
    matches = [match for line in lines for match in re.findall(pattern, line)]
    return matches[-1] if matches else ""


def main() -> None:
    """Run the requested checks, and exit with status 1 if any of them failed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("corpus", nargs="?", type=Path, help="raw text; generated if omitted")
    parser.add_argument("tokenizer", nargs="?", type=Path, help="a tokenizer with 30,522 tokens; trained if omitted")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="the JSON file to write")
    parser.add_argument("--device", choices=DEVICE_SETTINGS, default="cuda", help="cpu runs all checks on a tiny model")
    parser.add_argument("--only", default="", help="a regular expression that selects tests, curves and cases by name")
    parser.add_argument(
        "--select",
        default="base",
        help="a regular expression for the cases that run kernel selection; others force Triton",
    )
    parser.add_argument("--time-limit", type=float, default=475, help="seconds until the remaining checks are canceled")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        checker = GpuChecker(options, Path(work_directory))
        timer = threading.Timer(options.time_limit, checker.cancel_checks)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            # In a thread, since the interrupted main thread may hold the lock.
            signal.signal(signal_number, lambda *_: threading.Thread(target=checker.cancel_checks).start())
        timer.start()
        try:
            checker.run_checks()
        finally:
            timer.cancel()
            checker.cancel_checks()
    failed_names = [name for name, result in checker.report.items() if not result["passed"]]
    sys.exit(f"Failed: {', '.join(failed_names)}. See {options.report}" if failed_names else 0)


if __name__ == "__main__":
    main()
