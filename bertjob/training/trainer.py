"""The training loop: when to step, log, validate, checkpoint and stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bertjob.config.phases import Phase
from bertjob.data.pipeline import PreparedData
from bertjob.errors import BertJobError, Stopped
from bertjob.training.checkpoint import AsyncCheckpointWriter, TrainState
from bertjob.training.dataloader import LocalBatch
from bertjob.training.engine import TrainingEngine
from bertjob.training.lr_scheduler import compute_learning_rate
from bertjob.training.metrics import MetricsProcessor

MAX_CONSECUTIVE_FAILURES = 10


@dataclass
class Trainer:
    """Runs the remaining steps of a job on `engine`, on all ranks together."""

    engine: TrainingEngine
    data: PreparedData
    state: TrainState
    metrics: MetricsProcessor
    checkpoint_writer: AsyncCheckpointWriter | None  # only one rank writes to each run directory
    stop_at_step: int | None
    get_external_stop_reason: Callable[[], str | None]  # a signal or the time limit

    def train(self) -> None:
        """Return once the last step is checkpointed, or raise `Stopped` after an earlier checkpoint."""
        engine, state, training = self.engine, self.state, self.engine.job.training
        if state.step == 0 and engine.job.use_pretrain:
            self.metrics.log_validation(engine.run_validation(self.data.validation))
        last_checkpoint_time, needs_checkpoint = time.monotonic(), False
        for phase in engine.phases:
            self._wait_for_checkpoint()  # no other thread may run while the phase's CUDA graphs are captured
            example_index = state.example_counts.get(str(phase.index), 0)
            dataloader = engine.iterate_local_batches(phase, self.data.samplers[phase.index], example_index)
            for step in range(max(state.step, phase.steps.start) + 1, phase.steps.stop + 1):
                local_batch = next(dataloader)
                is_overdue = time.monotonic() - last_checkpoint_time > 60 * training.checkpoint_minutes
                # Clocks and signals differ between ranks, so the ranks agree on both through this collective.
                target_count, token_count, stop_votes, overdue_votes = engine.distributed.all_reduce_counts(
                    local_batch.target_count, local_batch.token_count, bool(self._get_stop_reason()), is_overdue
                )
                needs_checkpoint |= bool(stop_votes or overdue_votes)
                # After a skipped step the parameters may be unusable, so a checkpoint waits for a successful one.
                has_failed_step = self._check_divergence(force_sync=needs_checkpoint)
                if needs_checkpoint and not has_failed_step:
                    self._save_checkpoint(blocking=bool(stop_votes))
                    last_checkpoint_time, needs_checkpoint = time.monotonic(), False
                    if stop_votes:
                        raise self._build_stop_exception()
                self._train_step(phase, local_batch, target_count, token_count)
                self.metrics.flush()  # the previous step's record, now that the GPU has more work queued
                is_last_step = step == training.total_training_steps
                if step % training.log_steps == 0 or is_last_step:
                    self.metrics.log_training(phase)
                if step % training.validation_steps == 0 or is_last_step:
                    self._run_validation()
                needs_checkpoint |= step % training.checkpoint_steps == 0 or step == state.best_step
        self._check_divergence(force_sync=True)
        self._save_checkpoint(blocking=True)

    def _train_step(
        self, phase: Phase, local_batch: LocalBatch, global_target_count: int, global_token_count: int
    ) -> None:
        state, step, phase_key = self.state, self.state.step + 1, str(phase.index)
        metric_sums = self.engine.forward_backward(local_batch, global_target_count, phase.global_batch_size, step)
        if self.checkpoint_writer:
            self.checkpoint_writer.copy_unwritten_tensors()
        learning_rate = compute_learning_rate(step, phase, self.engine.job.training)
        grad_norm = self.engine.optimizer.step(learning_rate)
        state.step = step
        state.token_count += global_token_count
        state.example_counts[phase_key] = state.example_counts.get(phase_key, 0) + phase.global_batch_size
        self.metrics.record_step(metric_sums, grad_norm, learning_rate)

    def _run_validation(self) -> None:
        """Log the validation metrics, and record the current step as the best if its loss is the lowest so far."""
        self.metrics.flush()
        with self.metrics.exclude_from_throughput():
            validation_metrics = self.engine.run_validation(self.data.validation)
        self.metrics.log_validation(validation_metrics)
        loss, state = validation_metrics["loss"], self.state
        if loss is None and state.step == self.engine.job.training.total_training_steps:
            raise self._build_divergence_error("the validation loss is not finite")
        if loss is not None and loss < (state.best_loss or torch.inf):
            state.best_step, state.best_loss = state.step, loss

    def _check_divergence(self, force_sync: bool) -> bool:
        """Raise after `MAX_CONSECUTIVE_FAILURES` unrecoverable steps, and return whether the last step was one.

        Reading the count synchronizes with a GPU. So there, without `force_sync`, it is read only every
        `MAX_CONSECUTIVE_FAILURES` steps, and the other steps return false.
        """
        failure_count = self.engine.optimizer.consecutive_failures
        if not (force_sync or failure_count.is_cpu or self.state.step % MAX_CONSECUTIVE_FAILURES == 0):
            return False
        if failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise self._build_divergence_error(f"the gradient was not finite in {int(failure_count)} consecutive steps")
        return bool(failure_count)

    def _build_divergence_error(self, reason: str) -> BertJobError:
        """Finish the pending writes, and return the error to raise."""
        self.metrics.flush()
        self._wait_for_checkpoint()
        return BertJobError(
            f"Training diverged by step {self.state.step}: {reason}. Start from an earlier checkpoint with a lower "
            "learning rate or a longer warmup (--from-checkpoint DIR --output-dir NEW --set training.learning_rate=X); "
            "in fp16, try bf16"
        )

    def _save_checkpoint(self, blocking: bool) -> None:
        self.metrics.reduce_metrics()
        if self.checkpoint_writer and self.state.step:
            self.checkpoint_writer.save_checkpoint(self.engine.state_dict(), self.state)
        if blocking:
            self._wait_for_checkpoint()

    def _wait_for_checkpoint(self) -> None:
        if self.checkpoint_writer:
            self.checkpoint_writer.wait_for_write()

    def _get_stop_reason(self) -> str | None:
        is_at_stop_step = self.stop_at_step is not None and self.state.step >= self.stop_at_step
        return "--stop-at-step" if is_at_stop_step else self.get_external_stop_reason()

    def _build_stop_exception(self) -> Stopped:
        """Return the exception that all ranks raise, with the reason of the first rank that has one."""
        reason = next(filter(None, self.engine.distributed.all_gather_json(self._get_stop_reason())))
        message = f"Stopped by {reason} at step {self.state.step}. Run the same command to resume"
        return Stopped(message, is_collective=True)
