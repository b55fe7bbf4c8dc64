"""Decides whether a launch starts from scratch, resumes, or initializes from another run; applies `--restart`."""

import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig

from bertjob.config.options import LaunchOptions
from bertjob.config.paths import to_absolute_path
from bertjob.config.schema import JobConfig
from bertjob.data.tokenizer import WordPieceTokenizer, load_saved_tokenizer
from bertjob.distributed.launchers import RestartInfo
from bertjob.distributed.process_group import DistributedContext
from bertjob.errors import BertJobError, InputError, build_input_error
from bertjob.filesystem import remove_partial_files
from bertjob.model.loading import get_model_family
from bertjob.run_directory import LaunchRecord, RunDirectory, RunRecord
from bertjob.training.checkpoint import (
    Checkpoint,
    CheckpointState,
    TrainState,
    find_latest_valid_checkpoint,
    open_checkpoint,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumeState:
    """The checkpoint that a launch loads, if any. Only `source_rank` reads it, so nodes need no shared disk."""

    checkpoint: Checkpoint | None = None
    source_rank: int = 0
    is_new_run: bool = True  # from scratch, or with `--from-checkpoint`

    @property
    def resumed_state(self) -> CheckpointState | None:
        """The state of the run that this launch continues, or None for a new run."""
        return self.checkpoint.state if self.checkpoint and not self.is_new_run else None

    def load_tokenizer(self, distributed: DistributedContext) -> WordPieceTokenizer:
        """Return the checkpoint's tokenizer on every rank."""
        assert self.checkpoint
        local_files = self.checkpoint.read_tokenizer_files() if distributed.rank == self.source_rank else None
        with tempfile.TemporaryDirectory() as directory:
            for name, text in distributed.all_gather_json(local_files)[self.source_rank].items():
                Path(directory, Path(name).name).write_bytes(text.encode())
            return load_saved_tokenizer(Path(directory))

    def build_train_state(self) -> TrainState:
        """Return the checkpoint's train state. A new run inherits its counters, but not its metrics."""
        if not self.checkpoint:
            return TrainState()
        state = self.checkpoint.state.train_state.model_copy(deep=True)
        if self.is_new_run:
            state.metric_sums, state.best_step, state.best_loss = [], None, None
        return state

    def restore_tensors(self, tensors: dict[str, Tensor], distributed: DistributedContext) -> None:
        """Load the checkpoint, if any, into `tensors` on the source rank, and broadcast them to all ranks."""
        if self.checkpoint and distributed.rank == self.source_rank:
            self.checkpoint.load_tensors(tensors)
        distributed.broadcast_tensors(tensors.values(), self.source_rank)

    def require_compatible_job(self, job: JobConfig, config: PreTrainedConfig, tokenizer_fingerprint: str) -> None:
        """Raise `InputError` if `job` cannot start from another run's checkpoint. A resume checks the identity."""
        if not (self.checkpoint and self.is_new_run):
            return
        state, total_steps = self.checkpoint.state, job.training.total_training_steps
        issues = [
            f"bert_model_config.{key}: {state.transformers_config[key]} in the checkpoint, {getattr(config, key)} now"
            for key in get_model_family(config).shape_keys
            if state.transformers_config[key] != getattr(config, key)
        ]
        if state.tokenizer_fingerprint != tokenizer_fingerprint:
            issues.append(f"bert_token_file: {job.bert_token_file} is not the checkpoint's tokenizer")
        if state.train_state.step >= total_steps:
            issues.append(
                f"training.total_training_steps: {total_steps} must exceed the checkpoint's step "
                f"{state.train_state.step}, from which steps continue to count"
            )
        if issues:
            raise build_input_error(f"The job cannot start from {self.checkpoint.path}:", issues)


def resolve_run_record(
    run_directory: RunDirectory,
    options: LaunchOptions,
    distributed: DistributedContext,
    is_writer: bool,
    start_time: float,
) -> tuple[RunRecord, bool]:
    """Return the record of the run with this launch in it, and whether `--restart` must archive a previous run first.

    It writes nothing. `--restart` has no effect if a launcher or a scheduler is only repeating the previous launch.
    """
    record = gather_first_record(run_directory.read_record() if is_writer else None, distributed)
    launch, is_automatic_restart = _build_launch_record(record.launch, distributed, start_time)
    should_archive = False
    if options.restart and not is_automatic_restart:
        record, should_archive = (
            RunRecord(),
            any(distributed.all_gather_json(is_writer and _contains_run(run_directory))),
        )
    origin = get_origin_path(options)
    relative_origin = origin and os.path.relpath(origin, run_directory.path)
    is_same_origin = origin is not None and _is_recorded_origin(record, origin, relative_origin)
    if origin and record.saved_step and not is_same_origin:
        raise InputError(
            f"{run_directory.path} already holds a run, but --from-checkpoint starts a new one. Pass a new --output-dir"
        )
    if origin or not record.saved_step:
        record.archived_origin = record.archived_origin if is_same_origin else None
        record.origin, record.relative_origin = origin, relative_origin
    record.launch, record.exit_status, record.error = launch, None, None
    return gather_first_record(record, distributed), should_archive


def _is_recorded_origin(record: RunRecord, origin: str, relative_origin: str | None) -> bool:
    """Return whether `origin` is what the run in `record` started from, even if either has been moved or copied."""
    if not record.origin:
        return False
    has_moved = not os.path.exists(record.origin) and Path(record.origin).name == Path(origin).name
    return origin == record.origin or relative_origin == record.relative_origin or has_moved


def archive_previous_run(run_directory: RunDirectory, record: RunRecord) -> None:
    """Apply `--restart` to `run_directory`. If that moves the origin in `record`, update `record`."""
    if _contains_run(run_directory):
        archive_directory = run_directory.archive_contents()
        logger.warning("Archived the previous run in %s", archive_directory)
        if record.origin and Path(record.origin).is_relative_to(run_directory.path):
            record.archived_origin = str(archive_directory / Path(record.origin).relative_to(run_directory.path))


def write_run_record(run_directory: RunDirectory, record: RunRecord) -> None:
    """Store `record` in `run.json`, unless the run would overwrite a user's files in `run_directory`."""
    _require_no_user_files(run_directory)
    remove_partial_files(run_directory.path)
    # Where nodes have separate run directories, each keeps what describes its own files.
    names = (record.model_fields_set & RunRecord.model_fields.keys()) - {"model_checksums", "created_version"}
    run_directory.update_record(**{name: getattr(record, name) for name in names})


def get_origin_path(options: LaunchOptions) -> str | None:
    """Return the absolute path of `--from-checkpoint`, if it is set."""
    return to_absolute_path(options.from_checkpoint) if options.from_checkpoint else None


def gather_first_record(local_record: RunRecord | None, distributed: DistributedContext) -> RunRecord:
    """Return the `local_record` of the first rank that has a non-empty one, or else an empty record."""
    contents = distributed.all_gather_json(local_record and local_record.model_dump(exclude_unset=True))
    return RunRecord.model_validate(next(filter(None, contents), {}))


def _build_launch_record(
    previous: LaunchRecord, distributed: DistributedContext, start_time: float
) -> tuple[LaunchRecord, bool]:
    """Return this launch's record, and whether it is an automatic restart or requeue of the `previous` one."""
    infos = [RestartInfo(**fields) for fields in distributed.all_gather_json(vars(distributed.restart_info))]
    agent_ids = sorted({info.agent_id for info in infos} - {""})
    submission_ids = sorted({info.submission_id for info in infos} - {""})
    requeue_count = max(info.requeue_count for info in infos)
    is_same_submission = submission_ids in ([], previous.submission_ids)
    if agent_ids:
        is_restart = not set(agent_ids).isdisjoint(previous.agent_ids)
    else:
        is_restart = is_same_submission and any(info.restart_count for info in infos)
    is_same_allocation = is_restart and previous.start_time and requeue_count == previous.requeue_count
    launch = LaunchRecord(
        agent_ids=agent_ids,
        submission_ids=submission_ids,
        requeue_count=requeue_count,
        start_time=start_time,
        allocation_start_time=previous.allocation_start_time if is_same_allocation else start_time,
    )
    return launch, is_restart or (requeue_count > 0 and is_same_submission)


def _contains_run(run_directory: RunDirectory) -> bool:
    return run_directory.run_file.exists() or bool(run_directory.list_checkpoints())


def _require_no_user_files(run_directory: RunDirectory) -> None:
    """Raise `InputError` if a new run would overwrite files in `run_directory` that belong to no run."""
    if _contains_run(run_directory):
        return
    names = [
        path.name
        for path in run_directory.list_contents()
        if path != run_directory.logs_directory and (path.is_file() or any(path.iterdir()))
    ]
    if names:
        raise InputError(
            f"{run_directory.path} is not a run directory, and training would overwrite its {', '.join(names)}. "
            "Pass another --output-dir"
        )


def find_resume_state(
    run_directory: RunDirectory, record: RunRecord, distributed: DistributedContext, should_read_checkpoints: bool
) -> ResumeState:
    """Return the latest valid checkpoint on any node, else the origin in `record`, else a start from scratch."""
    checkpoints = _gather_checkpoints(
        find_latest_valid_checkpoint(run_directory) if should_read_checkpoints else None, distributed
    )
    if checkpoints:
        source_rank = max(checkpoints, key=lambda rank: checkpoints[rank].state.train_state.step)
        return ResumeState(checkpoints[source_rank], source_rank, is_new_run=False)
    if (
        any(distributed.all_gather_json(should_read_checkpoints and bool(run_directory.list_checkpoints())))
        or record.saved_step
    ):
        progress = (
            "finished, but its model is missing or has changed, and"
            if record.model_checksums
            else "trained before, but"
        )
        raise BertJobError(
            f"{run_directory.path} has {progress} none of its checkpoints is valid. Restore one to "
            f"{run_directory.checkpoints_directory}, or pass --restart to archive the run and start from scratch"
        )
    origin = record.archived_origin or record.origin
    return _open_origin(Path(origin), distributed) if origin else ResumeState()


def _open_origin(origin: Path, distributed: DistributedContext) -> ResumeState:
    """Open another run's checkpoint on the first rank that can see `origin`."""
    is_visible = distributed.all_gather_json(origin.exists())
    source_rank = is_visible.index(True) if any(is_visible) else 0
    checkpoints = _gather_checkpoints(open_checkpoint(origin) if distributed.rank == source_rank else None, distributed)
    return ResumeState(checkpoints[source_rank], source_rank, is_new_run=True)


def _gather_checkpoints(local_checkpoint: Checkpoint | None, distributed: DistributedContext) -> dict[int, Checkpoint]:
    """Return the `local_checkpoint` of each rank that has one, by rank."""
    contents = distributed.all_gather_json(
        local_checkpoint and local_checkpoint.model_dump() | {"path": str(local_checkpoint.path)}
    )
    return {rank: Checkpoint.model_validate(content) for rank, content in enumerate(contents) if content}
