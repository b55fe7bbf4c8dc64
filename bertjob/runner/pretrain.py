"""One launch of `bertjob pretrain`, from the rendezvous to the exported model."""

import logging
import math
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from bertjob.allocator import limit_onednn_caches
from bertjob.config.options import LaunchOptions
from bertjob.config.schema import JobConfig
from bertjob.data.pipeline import PreparedData, get_preparation_versions
from bertjob.data.sampler import SAMPLER_VERSION
from bertjob.data.tokenizer import load_saved_tokenizer
from bertjob.distributed.process_group import DistributedContext, LaunchPlan, init_distributed
from bertjob.distributed.signals import StopRequest
from bertjob.errors import EXIT_STOPPED, InputError, Stopped, format_error
from bertjob.filesystem import write_json
from bertjob.logging_utils import FILE_ONLY, log_to_file, track_progress
from bertjob.run_directory import ErrorRecord, Identity, RunDirectory, RunRecord, build_archive_path
from bertjob.runner import builders, dry_run
from bertjob.runner.export import build_model_card, export_model
from bertjob.runner.identity import get_identity_settings, require_same_run, select_immutable_settings
from bertjob.runner.migration import restore_sampled_values
from bertjob.runner.resume import (
    ResumeState,
    archive_previous_run,
    find_resume_state,
    resolve_run_record,
    write_run_record,
)
from bertjob.runner.run_lock import lock_run_directory
from bertjob.training import autotune
from bertjob.training.checkpoint import (
    FORMAT_VERSION,
    AsyncCheckpointWriter,
    CheckpointState,
    TrainState,
    quarantine_corrupt_checkpoints,
)
from bertjob.training.engine import TrainingEngine
from bertjob.training.kernel_selection import serialize_selection
from bertjob.training.metric_writers import JsonLinesWriter, MetricWriter, MlflowWriter, TensorBoardWriter
from bertjob.training.metrics import MetricsProcessor
from bertjob.training.trainer import Trainer

logger = logging.getLogger(__name__)
# These may change between launches, but ranks that disagreed on one would block in different collectives.
COLLECTIVE_OPTIONS = {"restart", "dry_run", "batch_per_rank"}
COLLECTIVE_TRAINING_KEYS = {
    *("log_steps", "validation_steps", "checkpoint_steps"),
    *("kernels", "cuda_graphs", "gradient_reduction"),
}


def run_pretraining(
    plan: LaunchPlan, job: JobConfig, options: LaunchOptions, stop_request: StopRequest, start_time: float
) -> None:
    """Join the other ranks of `plan`, lock the run directory, and train `job` or dry-run it."""
    run_directory = RunDirectory(options.get_run_directory(job.name))
    common_settings = get_identity_settings(job) | job.training.model_dump(include=COLLECTIVE_TRAINING_KEYS)
    common_settings |= options.model_dump(include=COLLECTIVE_OPTIONS)
    rendezvous_directory = options.get_cache_directory(job.name) if options.dry_run else run_directory.path
    limit_onednn_caches()
    if options.deterministic:
        autotune.use_deterministic_kernels()
    with init_distributed(plan, options, common_settings, rendezvous_directory) as distributed:
        if options.dry_run:
            return dry_run.run_dry_run(job, options, distributed, run_directory, start_time)
        with lock_run_directory(run_directory, distributed) as is_writer:
            record, should_archive = resolve_run_record(run_directory, options, distributed, is_writer, start_time)
            job = builders.resolve_global_batch_size(job, options, record, distributed.world_size)
            launch = PretrainingLaunch(job, options, distributed, run_directory, record, is_writer, stop_request)
            launch.run_job(should_archive)


@dataclass
class PretrainingLaunch:
    """This rank's work in a locked run directory."""

    job: JobConfig
    options: LaunchOptions
    distributed: DistributedContext
    run_directory: RunDirectory
    run_record: RunRecord  # as of the start of this launch
    is_writer: bool
    stop_request: StopRequest

    def run_job(self, should_archive: bool) -> None:
        """Train and export the model, in place of a previous run if `should_archive`.

        If the launch ends early, record its exit status and error in `run.json`.
        """
        self.distributed.set_abort_callback(self._record_exit)
        try:
            self._train_and_export(should_archive)
        except (Exception, Stopped) as error:
            message, exit_status = format_error(error)
            # With several ranks, `error` may only follow from another rank's, so the watchdog reports the first.
            if exit_status == EXIT_STOPPED or self.distributed.world_size == 1:
                level = logging.INFO if exit_status == EXIT_STOPPED else logging.ERROR
                logger.log(level, "%s", message, extra=FILE_ONLY)
                if self.is_writer:
                    self._record_exit(message, exit_status)
            raise

    def _train_and_export(self, should_archive: bool) -> None:
        options, distributed, run_directory = self.options, self.distributed, self.run_directory
        should_read_checkpoints = self.is_writer and not should_archive
        if not should_archive:
            self._open_run()
        builders.log_environment(self.job, distributed)
        if not should_archive and all(distributed.all_gather_json(not self.is_writer or run_directory.is_finished())):
            return self._confirm_finished_run()
        resume = find_resume_state(run_directory, self.run_record, distributed, should_read_checkpoints)
        self.job = job = builders.migrate_job(self.job, resume)
        data, identity = builders.build_data(job, options, distributed, resume)
        engine, state = builders.build_engine(job, options, distributed, data, resume)
        if should_archive:  # only now, so that an invalid job or dataset leaves the previous run in place
            if self.is_writer:
                archive_previous_run(run_directory, self.run_record)
            distributed.barrier()
            self._open_run()
        if self.is_writer:
            quarantine_corrupt_checkpoints(run_directory, state.step)
            logger.info("%s", dry_run.check_disk_space(engine, run_directory))
            self._write_run_metadata(data, identity)
        builders.prepare_engine(engine, options, data, resume)
        logger.info("%s", "\n".join(dry_run.format_plan(engine)))
        with ExitStack() as stack:
            writers = self._open_metric_writers(resume, stack)
            checkpoints = (
                self._build_checkpoint_writer(engine, data, identity, resume, writers) if self.is_writer else None
            )
            progress = stack.enter_context(track_progress("Training", job.training.total_training_steps, state.step))
            metrics = MetricsProcessor(engine, state, writers, progress)
            self.stop_request.is_deferred = True
            Trainer(engine, data, state, metrics, checkpoints, self._get_stop_step(data), self._get_stop_reason).train()
            if self.is_writer and not run_directory.is_finished():
                self._export_final_model(engine, data, state)
        self._log_completion()

    def _open_run(self) -> None:
        """Record this launch in `run.json`, and start this rank's log file."""
        if self.is_writer:
            write_run_record(self.run_directory, self.run_record)
        self.distributed.barrier()
        rank = self.distributed.rank
        self.distributed.set_traceback_file(log_to_file(self.run_directory.get_log_path(rank), rank))

    def _confirm_finished_run(self) -> None:
        """Report that the run is finished, or raise `InputError` if the job describes another run."""
        record, model_directory = self.run_record, self.run_directory.model_directory
        if self.is_writer and record.identity:
            stored_job, tokenizer = self.run_directory.read_job(), load_saved_tokenizer(model_directory)
            job = restore_sampled_values(self.job, stored_job) if record.created_version == 1 else self.job
            require_same_run(job, self.options, record.identity, stored_job, tokenizer, record.created_version)
        self.distributed.barrier()
        logger.info("This run is already finished. Its model is in %s", model_directory)

    def _export_final_model(self, engine: TrainingEngine, data: PreparedData, state: TrainState) -> None:
        """Export the model, and record its checksums. Anything already in `model/` is archived."""
        model, directory = engine.model.transformers_model, self.run_directory.model_directory
        if directory.is_file() or any(directory.glob("*")):
            archive_path = directory.rename(build_archive_path(directory))
            logger.warning("%s was not this run's final model, and is now in %s", directory, archive_path)
        model_card = build_model_card(self.job, model, data.health, state, self.run_directory)
        export_model(model, data.corpus.tokenizer, model_card, directory)
        self.run_directory.update_record(model_checksums=self.run_directory.compute_model_checksums())

    def _write_run_metadata(self, data: PreparedData, identity: Identity) -> None:
        self.run_directory.update_record(
            identity=identity,
            batch_per_rank=self.options.batch_per_rank,
            global_batch_size=self.job.training.global_batch_size,
        )
        write_json(self.run_directory.job_file, self.job.to_dict())
        write_json(self.run_directory.health_file, data.health)

    def _open_metric_writers(self, resume: ResumeState, stack: ExitStack) -> list[MetricWriter]:
        """Return this rank's writers, positioned after the checkpoint in `resume`. `stack` closes them."""
        writers: list[MetricWriter] = []
        resumed_step = None
        if self.is_writer:
            checkpoint_step = 0 if resume.is_new_run else resume.build_train_state().step
            json_lines = stack.enter_context(JsonLinesWriter(self.run_directory, checkpoint_step))
            resumed_step = json_lines.resumed_step
            tensorboard = TensorBoardWriter(self.run_directory.tensorboard_directory, purge_step=resumed_step + 1)
            writers += [stack.enter_context(tensorboard), json_lines]
        if not resume.is_new_run:
            self._copy_missing_records(writers, resumed_step, resume.source_rank)
        if self.job.tracking.mlflow and self.distributed.rank == 0:
            hyperparameters = select_immutable_settings(self.job.to_dict())
            writers.append(stack.enter_context(MlflowWriter(self.job, hyperparameters, self.run_directory.mlflow_file)))
        return writers

    def _copy_missing_records(self, writers: list[MetricWriter], resumed_step: int | None, source_rank: int) -> None:
        """Where nodes have separate run directories, write the records of `source_rank` after `resumed_step`."""
        resumed_steps = self.distributed.all_gather_json(resumed_step)
        earliest_step = min(step for step in resumed_steps if step is not None)
        records = []
        if self.distributed.rank == source_rank and earliest_step < resumed_steps[source_rank]:
            records = [record for record in self.run_directory.read_metrics() if record["step"] > earliest_step]
        for record in self.distributed.all_gather_json(records)[source_rank]:
            for writer in writers:
                if record["step"] > resumed_step:
                    writer.write(record)

    def _build_checkpoint_writer(
        self,
        engine: TrainingEngine,
        data: PreparedData,
        identity: Identity,
        resume: ResumeState,
        metric_writers: list[MetricWriter],
    ) -> AsyncCheckpointWriter:
        state = CheckpointState(
            created_version=resume.resumed_state.created_version if resume.resumed_state else FORMAT_VERSION,
            identity=identity,
            job=self.job.to_dict(),
            transformers_config=engine.model.transformers_model.config.to_diff_dict(),
            dtype=str(engine.model.dtype).removeprefix("torch."),
            kernel_selection=serialize_selection(engine.selection),
            tokenizer_fingerprint=data.corpus.tokenizer.fingerprint,
            sampler_version=SAMPLER_VERSION,
            preparation_versions=get_preparation_versions(),
            health=data.health,
        )

        def write_extra_files(directory: Path) -> None:
            data.corpus.tokenizer.save_pretrained(directory)
            for writer in metric_writers:  # a checkpoint must not be durable before the records up to its step
                writer.sync_to_disk()

        return AsyncCheckpointWriter(self.run_directory, self.job.training.keep_checkpoints, state, write_extra_files)

    def _get_stop_step(self, data: PreparedData) -> int | None:
        """Return the step at which `--stop-at-step` or `--stop-after-shards` stops this launch."""
        steps = [self.options.stop_at_step]
        if self.options.stop_after_shards:
            file_count = sum(sum(dataset["read_as"].values()) for dataset in data.health["datasets"].values())
            example_count = self.options.stop_after_shards * data.samplers[0].dataset_sizes.sum() / file_count
            steps.append(math.ceil(example_count / self.job.training.global_batch_size))
        return min(filter(None, steps), default=None)

    def _get_stop_reason(self) -> str | None:
        deadline = self.run_record.launch.allocation_start_time + (self.options.time_limit or math.inf)
        return self.stop_request.get_reason() or ("--time-limit" if time.time() > deadline else None)

    def _record_exit(self, message: str, exit_status: int) -> None:
        """Store `exit_status` in `run.json`, with `message` if it is an error.

        The writer may be the rank that was killed or hangs, so after an error every rank tries, and the first wins.
        """
        error = ErrorRecord(message=message, time=time.time(), rank=self.distributed.rank)
        with suppress(OSError, InputError):  # a full disk must not hide the error that is being recorded
            stored = self.run_directory.read_record()
            if stored.launch == self.run_record.launch and stored.exit_status is None:
                is_error = exit_status != EXIT_STOPPED
                self.run_directory.update_record(exit_status=exit_status, error=error if is_error else None)

    def _log_completion(self) -> None:
        validations = [record for record in self.run_directory.read_metrics() if record["split"] == "validation"]
        if len(validations) > 1 and validations[0]["step"] == 0:
            logger.info("Validation loss before: %.4f, after: %.4f", validations[0]["loss"], validations[-1]["loss"])
        logger.info("Finished. The model is in %s", self.run_directory.model_directory)
