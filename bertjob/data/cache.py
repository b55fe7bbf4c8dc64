"""Directories in the cache that are built by whichever process needs them first, and rebuilt if they are corrupt."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bertjob.data.checksums import is_directory_intact, record_as_intact, write_manifest
from bertjob.errors import InputError
from bertjob.filesystem import build_partial_path, lock_if_missing, remove_path, write_atomically

logger = logging.getLogger(__name__)


def ensure_cached_directory(directory: Path, write_files: Callable[[Path], None]) -> None:
    """Make `directory` exist with intact contents. If needed, `write_files` fills an empty directory with them."""
    with wrap_write_errors(directory), lock_if_missing(directory, is_valid=is_directory_intact) as lock_acquired:
        if not lock_acquired:
            return
        if os.path.lexists(directory):
            logger.warning("%s does not match its checksums. Rebuilding it", directory)
            # No file is overwritten, since other processes may have mapped it.
            remove_path(directory.rename(build_partial_path(directory)))
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            write_files(temporary_path)
            write_manifest(temporary_path)
        record_as_intact(directory)


@contextmanager
def wrap_write_errors(directory: Path) -> Iterator[None]:
    """Convert the error of a read-only cache to an `InputError` that says why `directory` must be written."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        problem = "does not match its checksums" if os.path.exists(directory) else "has not been prepared"
        raise InputError(
            f"{directory} {problem}, and the cache is not writable ({error.filename}: {error.strerror}). "
            "Make it writable, or pass a writable --cache-dir"
        ) from None
