"""`bertjob benchmark`: times `bertjob pretrain` and the baselines in interleaved rounds, each in a new process."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from bertjob.config.recipes import MODEL_SIZES
from bertjob.errors import EXIT_FAILED, EXIT_STOPPED, BertJobError, InputError
from bertjob.filesystem import write_json
from bertjob.run_directory import RunDirectory
from bertjob.training.checkpoint import CheckpointState, load_verified_checkpoint

logger = logging.getLogger(__name__)
BASELINES = ("stock", "tuned", "expert")
MAX_STDERR_LENGTH = 2000
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class BenchmarkCase:
    """The workload that every implementation runs. The field names are keys of the `--json` output."""

    model: str  # a key of `MODEL_SIZES`
    length: int  # sequence length
    batch: int  # batch size
    dropout: float
    precision: str

    @property
    def model_config(self) -> dict[str, Any]:
        """The transformers config keys for `model` and `dropout`."""
        return MODEL_SIZES[self.model] | {
            "hidden_dropout_prob": self.dropout,
            "attention_probs_dropout_prob": self.dropout,
        }

    @property
    def step_counts(self) -> tuple[int, int]:
        """The numbers of warm-up steps and of timed steps in one round of bertjob."""
        return (20, 20) if self.model in ("tiny", "mini") else (6, 6)


class _Measurements:
    """The measurements of one `case`, accumulated over rounds."""

    def __init__(self, case: BenchmarkCase) -> None:
        self._case = case
        self._step_seconds: dict[str, list[float]] = defaultdict(list)  # by implementation
        self._peak_memory_bytes: dict[str, int] = {}  # by implementation, in its latest round
        self._token_counts: list[int] = []  # for each timed step of bertjob, without padding
        self._mfu_values: list[float] = []  # for each timed step of bertjob

    def time_bertjob(self, job_file: Path, run_directory: RunDirectory) -> CheckpointState:
        """Time one round of `bertjob pretrain` on `job_file`, and return the state of its checkpoint."""
        warmup_steps, timed_steps = self._case.step_counts
        last_step = warmup_steps + timed_steps
        _, self._peak_memory_bytes["bertjob"] = _run_module(
            "bertjob",
            "pretrain",
            job_file,
            f"--set=training.global_batch_size={self._case.batch}",
            f"--set=training.precision={self._case.precision}",
            f"--output-dir={run_directory.path}",
            f"--stop-at-step={last_step}",
            "--devices=1",
        )
        for previous_record, record in pairwise(run_directory.read_metrics()[warmup_steps - 1 :]):
            # Only fp16 may skip steps, while it searches for its loss scale.
            if record["skipped_steps"] and "loss_scale" not in record:
                raise BertJobError(
                    f"The gradient was not finite (skipped_steps={record['skipped_steps']} at step {record['step']}), "
                    "so the step times are invalid"
                )
            token_count = record["tokens"] - previous_record["tokens"]
            self._token_counts.append(token_count)
            self._step_seconds["bertjob"].append(token_count / record["tokens_per_second"])
            self._mfu_values.append(record["peak_share"])
        return load_verified_checkpoint(run_directory.get_checkpoint_path(last_step)).state

    def time_baseline(self, baseline: str, bertjob_state: CheckpointState) -> None:
        """Time one round of `baseline`, with the vocabulary size and the precision of `bertjob_state`."""
        step_arguments = {
            "baseline": baseline,
            "config": self._case.model_config | {"vocab_size": bertjob_state.transformers_config["vocab_size"]},
            "seq_length": self._case.length,
            "batch_size": self._case.batch,
            "use_bf16": bertjob_state.dtype != "float32",
        }
        stdout, self._peak_memory_bytes[baseline] = _run_module("bertjob.tools.baselines", json.dumps(step_arguments))
        self._step_seconds[baseline] += json.loads(stdout.splitlines()[-1])

    def build_result(self) -> dict[str, Any]:
        """Return the `--json` output.

        A baseline pads its batch, so it is credited with the non-padding tokens of an average bertjob step.
        """
        tokens_per_step = sum(self._token_counts) / len(self._token_counts)
        median_seconds = {name: median(seconds) for name, seconds in self._step_seconds.items()}
        implementations = {
            name: {
                "seconds_per_step": seconds,
                "tokens_per_second": tokens_per_step / seconds,
                "peak_memory": self._peak_memory_bytes[name],
                "ratio": seconds / median_seconds["bertjob"],
            }
            for name, seconds in median_seconds.items()
        }
        return asdict(self._case) | {
            "fill": tokens_per_step / self._case.batch / self._case.length,
            "peak_share": median(self._mfu_values),
            "contenders": implementations,
        }


def run_benchmark(
    case: BenchmarkCase, corpus_path: str, tokenizer_name: str, baselines: list[str], round_count: int
) -> dict[str, Any]:
    """Time bertjob and each of `baselines` on `case` for `round_count` rounds, and return the `--json` output.

    bertjob trains on the text at `corpus_path`. Empty names in `baselines` are ignored.
    """
    baselines = [name for name in baselines if name]
    if unknown_names := set(baselines) - set(BASELINES):
        raise InputError(f"--against takes {', '.join(BASELINES)}, not {unknown_names.pop()!r}")
    job = {
        "name": "benchmark",
        "bert_token_file": tokenizer_name,
        "bert_model_config": case.model_config,
        "data": {"datasets": {"text": corpus_path}, "max_seq_length": case.length},
        "training": {"total_training_steps": 1_000_000, "learning_rate": 1e-4, "log_steps": 1, "keep_checkpoints": 1},
    }
    measurements = _Measurements(case)
    with tempfile.TemporaryDirectory() as temporary_directory:
        job_file = Path(temporary_directory, "job.json")
        write_json(job_file, job)
        for round_index in range(round_count):
            logger.info("Round %d of %d: bertjob", round_index + 1, round_count)
            run_directory = RunDirectory(Path(temporary_directory, f"run-{round_index}"))
            bertjob_state = measurements.time_bertjob(job_file, run_directory)
            for baseline in baselines:
                logger.info("Round %d of %d: %s", round_index + 1, round_count, baseline)
                measurements.time_baseline(baseline, bertjob_state)
    return measurements.build_result()


def format_benchmark(result: dict[str, Any]) -> list[str]:
    """Return the `result` of `run_benchmark` as a heading and one line per implementation."""
    lines = [
        f"BERT-{result['model']}, sequence length {result['length']}, batch size {result['batch']}: "
        f"{result['fill']:.1%} non-padding tokens, MFU {result['peak_share']:.0%}"
    ]
    for name, metrics in result["contenders"].items():
        speedup = "" if name == "bertjob" else f"   bertjob is {metrics['ratio']:.2f}x"
        lines.append(
            f"{name:8} {metrics['seconds_per_step']:8.3f} s/step {metrics['tokens_per_second']:11,.0f} tokens/s "
            f"{metrics['peak_memory'] / 1e9:6.2f} GB of host memory{speedup}"
        )
    return lines


def _run_module(module_name: str, *arguments: object) -> tuple[str, int]:
    """Run `python -m module_name` with `arguments`, and return its stdout and its peak resident memory in bytes."""
    with tempfile.TemporaryFile("w+") as stderr_file:
        command = [sys.executable, "-m", module_name, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr_file)
        assert process.stdout
        stdout = process.stdout.read().decode()
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        exit_status = os.waitstatus_to_exitcode(wait_status)  # negative after a signal
        if exit_status not in (0, EXIT_STOPPED):
            stderr_file.seek(0)
            stderr_tail = stderr_file.read()[-MAX_STDERR_LENGTH:].strip()
            raise BertJobError(f"{module_name} failed: {stderr_tail}", max(exit_status, EXIT_FAILED))
    return stdout, resource_usage.ru_maxrss * MAXRSS_UNIT_BYTES
