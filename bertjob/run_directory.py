"""The paths of a run directory, its `run.json`, and reading its `metrics.jsonl`. Nothing here imports torch."""

import json
import math
import mmap
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel, ConfigDict

from bertjob.errors import InputError
from bertjob.filesystem import compute_file_digest, read_json, write_json

FORMAT_VERSION = 2
# The keys of run.json that differ from the attribute names below.
STORED_KEYS = {
    "exit_status": "ended",
    "archived_origin": "moved_origin",
    "agent_ids": "agents",
    "submission_ids": "submissions",
    "requeue_count": "requeues",
    "start_time": "began",
    "allocation_start_time": "started",
}
SPLITS = ("train", "validation")
type MetricsRecord = dict[str, Any]
type Identity = dict[str, Any]

_update_lock = threading.Lock()  # the checkpoint writer and the watchdog update run.json from their threads


class _StoredModel(BaseModel):
    # Keys that a later release adds within this format version are kept.
    model_config = ConfigDict(
        alias_generator=lambda name: STORED_KEYS.get(name, name), populate_by_name=True, extra="allow"
    )


class LaunchRecord(_StoredModel):
    """Identifies a launch, so that the next one can tell whether it is an automatic restart."""

    agent_ids: list[str] = []
    submission_ids: list[str] = []
    requeue_count: int = 0
    start_time: float = 0
    allocation_start_time: float = 0  # `--time-limit` counts from here, across restarts within one allocation


class ErrorRecord(_StoredModel):
    """The first error of a launch, as `rank` logged it at `time`."""

    message: str
    time: float
    rank: int


class RunRecord(_StoredModel):
    """The contents of `run.json`. `launch`, `exit_status` and `error` describe the latest launch."""

    version: int = FORMAT_VERSION
    created_version: int = FORMAT_VERSION  # the format in which the run started
    origin: str | None = None  # the value of `--from-checkpoint`
    relative_origin: str | None = None  # the same relative to the run directory, which holds if both are moved
    archived_origin: str | None = None  # where `--restart` moved `origin`
    launch: LaunchRecord = LaunchRecord()
    exit_status: int | None = None  # None while it runs, and if it finished or was killed
    error: ErrorRecord | None = None
    identity: Identity | None = None
    batch_per_rank: int | None = None
    global_batch_size: int | None = None
    saved_step: int | None = None  # of the latest checkpoint
    model_checksums: dict[str, str] | None = None  # of the exported model's files, once the run is finished


def build_archive_path(path: Path) -> Path:
    """Return an unused `NAME.before-TIME` beside `path`."""
    archive_path = path.with_name(f"{path.name}.before-{time.strftime('%Y%m%d-%H%M%S')}")
    while archive_path.exists():
        archive_path = archive_path.with_name(f"{archive_path.name}+")
    return archive_path


def parse_metrics_line(line: bytes) -> MetricsRecord | None:
    """Return the record in `line`, or None if a crash or a disk error has left it truncated or corrupt."""
    with suppress(ValueError, AttributeError, KeyError, TypeError, OverflowError, RecursionError):
        record: MetricsRecord = json.loads(line)
        has_numbers = all(value is None or math.isfinite(value) for key, value in record.items() if key != "split")
        if has_numbers and record["split"] in SPLITS and isinstance(record["step"], int) and "loss" in record:
            return record
    return None


class RunDirectory:
    """The files that a run keeps under `path`."""

    def __init__(self, path: Path) -> None:
        if path.is_file():
            raise InputError(f"{path} is a file, but a run needs a directory")
        self.path = path
        self.job_file = path / "job.json"
        self.run_file = path / "run.json"
        self.health_file = path / "data.json"
        self.metrics_file = path / "metrics.jsonl"
        self.mlflow_file = path / "mlflow.json"
        self.owner_file = path / ".owner"
        self.logs_directory = path / "logs"
        self.tensorboard_directory = path / "tensorboard"
        self.checkpoints_directory = path / "checkpoints"
        self.model_directory = path / "model"

    def is_finished(self) -> bool:
        """Return whether `run.json` records an exported model, and `model/` still matches its checksums."""
        expected = self.read_record().model_checksums
        with suppress(OSError):
            return bool(expected) and expected == self.compute_model_checksums(list(expected or []))
        return False

    def compute_model_checksums(self, names: list[str] | None = None) -> dict[str, str]:
        """Return the digests of the files `names` in `model/`. The default is all but the model card, for editing."""
        names = names or sorted(path.name for path in self.model_directory.glob("*.*") if path.name != "README.md")
        return {name: compute_file_digest(self.model_directory / name) for name in names}

    def list_contents(self) -> list[Path]:
        """Return the run's existing paths. `run.json` is last, since it marks the others as belonging to a run."""
        directories = self.model_directory, self.checkpoints_directory, self.tensorboard_directory, self.logs_directory
        files = self.metrics_file, self.job_file, self.health_file, self.mlflow_file, self.run_file
        return [path for path in (*directories, *files) if path.exists()]

    def create_lock(self) -> filelock.BaseFileLock:
        """Return the lock of the launch that writes here. The kernel releases it at exit, so it is never stale."""
        return filelock.FileLock(self.path / ".lock", thread_local=False)

    def read_record(self) -> RunRecord:
        """Return the contents of `run.json`, or an empty record if there is no such file."""
        try:
            content = read_json(self.run_file) if self.run_file.exists() else {}
            if (version := content.get("version", FORMAT_VERSION)) > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, from a newer bertjob; upgrade bertjob to open it"
                )
            record = RunRecord.model_validate(content)
        except (ValueError, TypeError, AttributeError):
            raise InputError(f"{self.run_file} is corrupt. Delete it; the checkpoints suffice to resume") from None
        return self._migrate_version_1(record) if version == 1 else record

    def _migrate_version_1(self, record: RunRecord) -> RunRecord:
        """Add the checksums of a finished run's model to `record`, which version 1 did not store."""
        from safetensors import SafetensorError, safe_open

        record.created_version = 1
        if record.identity and record.saved_step == record.identity["training.total_training_steps"]:
            with suppress(OSError, SafetensorError), safe_open(self.model_directory / "model.safetensors", "np"):
                record.model_checksums = self.compute_model_checksums()
        return record

    def update_record(self, **changes: Any) -> None:
        """Atomically set the fields of `RunRecord` named in `changes` in `run.json`."""
        assert changes.keys() <= RunRecord.model_fields.keys(), changes  # `model_copy` does not validate
        with _update_lock:
            record = self.read_record()
            versions = {"version": FORMAT_VERSION, "created_version": record.created_version}
            record = record.model_copy(update=changes | versions)
            write_json(self.run_file, record.model_dump(by_alias=True, exclude_unset=True))

    def read_job(self) -> dict[str, Any]:
        """Return the contents of `job.json`, or an empty dict if it is missing or corrupt. Each launch rewrites it."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(read_json(self.job_file))
        return {}

    def get_log_path(self, rank: int) -> Path:
        """Return the log file of `rank`."""
        return self.logs_directory / f"rank-{rank}.log"

    def get_checkpoint_path(self, step: int) -> Path:
        """Return the directory for the checkpoint of `step`."""
        return self.checkpoints_directory / f"step-{step:07}"

    def list_checkpoints(self) -> dict[int, Path]:
        """Return the checkpoint directories by step, latest first, without verifying them."""
        paths = {
            int(match[1]): path
            for path in self.checkpoints_directory.glob("step-*")
            if (match := re.fullmatch(r"step-(\d+)", path.name)) and path.is_dir()
        }
        return dict(sorted(paths.items(), reverse=True))

    def archive_contents(self) -> Path:
        """Move the run's files, and no others, to a new archive directory, and return it."""
        # A rename cannot leave a mount point, or the file system that a symlink may point to.
        parent = self.path if self.path.resolve().is_mount() or self.path.is_symlink() else self.path.parent
        archive_directory = build_archive_path(parent / self.path.name)
        archive_directory.mkdir()
        for path in self.list_contents():
            path.rename(archive_directory / path.name)
        return archive_directory

    def read_metrics(self) -> list[MetricsRecord]:
        """Return the valid records of `metrics.jsonl`, in order."""
        return list(self.read_metrics_in_reverse())[::-1]

    def read_metrics_in_reverse(self) -> Iterator[MetricsRecord]:
        """Yield the valid records of `metrics.jsonl`, latest first."""
        if not self.metrics_file.exists() or not self.metrics_file.stat().st_size:
            return
        with self.metrics_file.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if record := parse_metrics_line(content[start:end]):
                    yield record
                end = start
