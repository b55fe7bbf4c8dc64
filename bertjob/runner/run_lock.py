"""Elects one writer for each run directory that a launch's ranks see, and locks other launches out."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

from bertjob.distributed.process_group import DistributedContext
from bertjob.errors import InputError
from bertjob.filesystem import write_text
from bertjob.run_directory import RunDirectory

LOCK_TIMEOUT_SECONDS = 4  # enough for a launch that is already exiting
POLL_INTERVAL_SECONDS = 0.2


@contextmanager
def lock_run_directory(run_directory: RunDirectory, distributed: DistributedContext) -> Iterator[bool]:
    """Hold the lock of `run_directory`, and yield whether this rank is its writer. Rank 0 always is one."""
    rank_info = distributed.rank_info
    launch_token = distributed.all_gather_json(f"{uuid.uuid4().hex} {rank_info.host}, process {rank_info.pid}")[0]
    lock = run_directory.create_lock()
    try:
        # Rank 0 tries first, then each node's first rank, then every rank that still sees no writer.
        for is_candidate in (distributed.rank == 0, rank_info == distributed.local_ranks[0], True):
            if is_candidate:
                _acquire_unless_owned(run_directory, lock, launch_token)
            distributed.barrier()
        yield lock.is_locked
    finally:
        lock.release(force=True)


def _read_owner_token(run_directory: RunDirectory) -> str:
    with suppress(FileNotFoundError):
        return run_directory.owner_file.read_text()
    return ""


def _acquire_unless_owned(run_directory: RunDirectory, lock: filelock.BaseFileLock, launch_token: str) -> None:
    """Acquire `lock`, unless another rank of this launch has already written `launch_token` to the owner file."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while _read_owner_token(run_directory) != launch_token:
        try:
            lock.acquire(timeout=POLL_INTERVAL_SECONDS)
            write_text(run_directory.owner_file, launch_token)
        except filelock.Timeout:
            if time.monotonic() > deadline:
                owner = _read_owner_token(run_directory).partition(" ")[2]
                raise InputError(
                    f"{run_directory.path} is in use by another launch ({owner}). Stop that launch, or pass another "
                    "--output-dir"
                ) from None
