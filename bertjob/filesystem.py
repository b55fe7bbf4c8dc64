"""Atomic writes, file locks and digests."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash

from bertjob.errors import InputError

PARTIAL_PREFIX = ".bertjob-partial-"
FINGERPRINT_LENGTH = 20


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    """Remove the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def require_empty_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is empty or does not exist."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists; specify a new or empty directory")


def build_partial_path(path: Path) -> Path:
    """Return a unique temporary path next to `path`, with a name that `remove_partial_files` matches."""
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")


def remove_partial_files(directory: Path, name_pattern: str = "*") -> None:
    """Remove the temporary files that killed writers left in `directory`, for targets that match `name_pattern`.

    The caller must hold the lock that those writers held.
    """
    for path in directory.glob(f"{PARTIAL_PREFIX}*-{name_pattern}"):
        remove_path(path)


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or a flat directory, then fsync it and rename it to `path`.

    If `durable` is false, a file is not synced, and a power failure may leave it truncated.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = build_partial_path(path)
    try:
        yield temporary_path
        if temporary_path.is_dir():
            for file_path in temporary_path.iterdir():
                # safetensors ignores the umask, which would leave its files unreadable by other users.
                file_path.chmod(temporary_path.stat().st_mode & 0o666)
                _fsync_path(file_path)
        if durable:
            _fsync_path(temporary_path)
        temporary_path.replace(path)
        if durable:
            _fsync_path(path.parent)
    finally:
        remove_path(temporary_path)


@contextmanager
def lock_if_missing(path: Path, wait: bool = True, is_valid: Callable[[Path], bool] = Path.exists) -> Iterator[bool]:
    """Yield whether this process should write `path`: it fails `is_valid`, and this process holds its lock.

    If another process holds the lock, block until it is released, or yield false immediately if `wait` is false.
    """
    lock_path = path.with_name(f"{path.name}.lock")
    lock = filelock.FileLock(lock_path)
    if not is_valid(path):
        with suppress(filelock.Timeout):
            lock.acquire(blocking=wait)
    try:
        should_write = lock.is_locked and not is_valid(path)
        if should_write:
            remove_partial_files(path.parent, path.name)
        yield should_write
        if lock.is_locked:
            # Two processes can now lock different inodes, which is safe only because both will find `path` valid.
            with suppress(OSError):
                lock_path.unlink()
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as JSON. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file at `path`."""
    return json.loads(path.read_bytes())


def write_checksummed_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` atomically, with a checksum for `read_checksummed_json`. The file is not synced."""
    with write_atomically(path, durable=False) as temporary_path:
        temporary_path.write_text(json.dumps(content | {"checksum": compute_fingerprint(content)}))


def read_checksummed_json(path: Path) -> dict[str, Any] | None:
    """Return the content that `write_checksummed_json` wrote to `path`, or None if it is missing or corrupt."""
    try:
        content = read_json(path)
    except (OSError, ValueError, RecursionError):
        return None
    is_intact = isinstance(content, dict) and content.pop("checksum", None) == compute_fingerprint(content)
    return content if is_intact else None


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal XXH3-128 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def compute_fingerprint(content: Any) -> str:
    """Return a truncated SHA-256 digest of the JSON-serializable `content`, independent of its key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:FINGERPRINT_LENGTH]
