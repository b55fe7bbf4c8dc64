"""Reduces training metrics over steps and ranks, adds throughput and MFU, and passes records to the writers."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from bertjob.config.phases import Phase
from bertjob.logging_utils import FILE_ONLY, format_duration, should_show_progress_bars
from bertjob.run_directory import MetricsRecord
from bertjob.training import autotune
from bertjob.training.checkpoint import TrainState
from bertjob.training.engine import TrainingEngine
from bertjob.training.evaluation import METRIC_SUM_NAMES, LossMetrics, compute_metrics, replace_nonfinite
from bertjob.training.metric_writers import MetricWriter

logger = logging.getLogger(__name__)
TASK_METRIC_FORMATS = {"mlm_loss": ".4f", "mlm_accuracy": ".1%", "nsp_loss": ".4f", "nsp_accuracy": ".1%"}


def _format_metric(record: MetricsRecord, name: str, format_spec: str) -> str:
    return f"{name} {'not finite' if record[name] is None else format(record[name], format_spec)}"


def format_losses(record: MetricsRecord) -> str:
    """Return the total loss of `record`, then each task's loss and accuracy, as one line."""
    task_metrics = [_format_metric(record, name, spec) for name, spec in TASK_METRIC_FORMATS.items() if name in record]
    return f"{_format_metric(record, 'loss', '.4f')} ({', '.join(task_metrics)})"


def _add_sums(previous_sums: list[float], sums: list[float]) -> list[float]:
    """Return the elementwise sum. `previous_sums` may be empty."""
    return [previous + value for previous, value in zip(previous_sums or [0.0] * len(sums), sums, strict=True)]


class PendingRecord(NamedTuple):
    """A training record whose values may still be in transfer from the GPU."""

    phase: Phase
    state: TrainState
    learning_rate: float
    values: Tensor  # the gradient norm, the skipped steps, the loss scale, then `METRIC_SUM_NAMES`
    copy_event: torch.cuda.Event | None  # `values` is valid after it


class MetricsProcessor:
    """Accumulates the metrics of one launch. All ranks call its methods together."""

    def __init__(
        self,
        engine: TrainingEngine,
        state: TrainState,
        writers: list[MetricWriter],
        advance_progress: Callable[..., None],
    ) -> None:
        """Each of `writers` gets every record, and `advance_progress` updates the progress bar."""
        self._engine, self._state, self._writers, self._advance_progress = engine, state, writers, advance_progress
        distributed = engine.distributed
        self._peak_flops = distributed.world_size * autotune.measure_peak_flops(distributed.device, engine.model.dtype)
        self._local_sums = torch.zeros(len(METRIC_SUM_NAMES), dtype=torch.float64, device=distributed.device)
        self._grad_norm, self._learning_rate = torch.zeros(()), 0.0
        self._reported_skipped_steps = int(engine.optimizer.skipped_steps)
        # Throughput is measured over the interval since the previous record.
        self._interval_start_time, self._interval_start_state = time.perf_counter(), state.model_copy()
        self._progress_note = ""
        self._pending: PendingRecord | None = None

    def record_step(self, metric_sums: Tensor, grad_norm: Tensor, learning_rate: float) -> None:
        """Accumulate this rank's `metric_sums` of one step, unless any is not finite."""
        self._local_sums += torch.where(metric_sums.isfinite().all(), metric_sums, 0)
        self._grad_norm, self._learning_rate = grad_norm, learning_rate
        self._advance_progress(1, note=self._progress_note)

    def reduce_metrics(self) -> None:
        """Move the sums of all ranks into the `TrainState`, so that a checkpoint includes them."""
        self.flush()
        global_sums = self._engine.distributed.all_reduce_sum(self._local_sums).tolist()
        self._state.metric_sums = _add_sums(self._state.metric_sums, global_sums)
        self._local_sums.zero_()

    @contextmanager
    def exclude_from_throughput(self) -> Iterator[None]:
        """Leave the time spent in this context out of the throughput."""
        start_time = time.perf_counter()
        yield
        self._interval_start_time += time.perf_counter() - start_time

    def log_training(self, phase: Phase) -> None:
        """Start copying this step's metrics to the host. On a GPU a later `flush` writes them, to avoid a stall."""
        optimizer, device = self._engine.optimizer, self._local_sums.device
        scalars = torch.stack([self._grad_norm, optimizer.skipped_steps, optimizer.loss_scale])
        global_sums = self._engine.distributed.all_reduce_sum(self._local_sums)
        values = torch.cat([scalars, global_sums]).to("cpu", non_blocking=True)
        self._local_sums.zero_()
        copy_event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        self._pending = PendingRecord(phase, self._state.model_copy(), self._learning_rate, values, copy_event)
        self._state.metric_sums = []
        if not copy_event:
            self.flush()

    def flush(self) -> None:
        """Log and write the pending training record, if there is one."""
        if not self._pending:
            return
        pending, self._pending = self._pending, None
        if pending.copy_event:
            pending.copy_event.synchronize()
        end_time = time.perf_counter()
        record = self._build_training_record(pending, end_time - self._interval_start_time)
        self._interval_start_time, self._interval_start_state = end_time, pending.state
        self._log_training_record(record)
        self._write_record(record)

    def log_validation(self, metrics: LossMetrics) -> None:
        """Log and write the validation `metrics` of the current step."""
        logger.info("Validation at step %d: %s", self._state.step, format_losses(metrics))
        self._write_record({"split": "validation", "step": self._state.step} | metrics)

    def _build_training_record(self, pending: PendingRecord, interval_seconds: float) -> MetricsRecord:
        phase, state = pending.phase, pending.state
        grad_norm, skipped_steps, loss_scale, *sums = pending.values.tolist()
        tokens_per_second = (state.token_count - self._interval_start_state.token_count) / interval_seconds
        seconds_per_step = interval_seconds / (state.step - self._interval_start_state.step)
        mfu = tokens_per_second * self._estimate_flops_per_token(phase) / self._peak_flops
        record: MetricsRecord = {
            "split": "train",
            "step": state.step,
            **compute_metrics(_add_sums(state.metric_sums, sums), self._engine.job.data.next_sentence),
            "lr": pending.learning_rate,
            "grad_norm": replace_nonfinite(grad_norm),
            "tokens": state.token_count,
            "skipped_steps": int(skipped_steps),
            "tokens_per_second": round(tokens_per_second, 1),
            "peak_share": round(mfu, 3),
            "seconds_left": round(self._estimate_remaining_steps(phase, state.step) * seconds_per_step),
        }
        if self._engine.model.dtype == torch.float16:
            record["loss_scale"] = loss_scale
        return record

    def _log_training_record(self, record: MetricsRecord) -> None:
        step, total_steps = record["step"], self._engine.job.training.total_training_steps
        skipped_count = record["skipped_steps"] - self._reported_skipped_steps
        self._reported_skipped_steps = record["skipped_steps"]
        if skipped_count and self._engine.distributed.rank == 0:
            logger.warning("Skipped %d of the steps up to %d: the gradient was not finite", skipped_count, step)
        throughput = f"{record['tokens_per_second']:,.0f} tokens/s, MFU {record['peak_share']:.0%}"
        self._progress_note = f"step {step}, {_format_metric(record, 'loss', '.4f')}, {throughput}"
        message = (
            f"step {step}/{total_steps}: {format_losses(record)}, lr {record['lr']:.3g}, {throughput}, "
            f"ETA {format_duration(record['seconds_left'])}"
        )
        logger.info("%s", message, extra=FILE_ONLY if should_show_progress_bars() else None)

    def _estimate_flops_per_token(self, phase: Phase) -> float:
        config = self._engine.model.transformers_model.config
        return self._engine.family.estimate_flops_per_token(config, phase.max_seq_length, phase.masked_lm_prob)

    def _estimate_remaining_steps(self, current_phase: Phase, step: int) -> float:
        """Return the FLOPs that remain after `step`, in units of one step of `current_phase`."""

        def estimate_step_flops(phase: Phase) -> float:
            return phase.global_batch_size * phase.max_seq_length * self._estimate_flops_per_token(phase)

        remaining_flops = sum(
            len(range(max(phase.steps.start, step), phase.steps.stop)) * estimate_step_flops(phase)
            for phase in self._engine.phases
        )
        return remaining_flops / estimate_step_flops(current_phase)

    def _write_record(self, record: MetricsRecord) -> None:
        for writer in self._writers:
            writer.write(record)
