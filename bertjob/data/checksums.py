"""Block checksums for the files of a cached directory, and their verification.

A small file is verified completely on every use. A large file is verified completely by one process whenever its
timestamps have changed, and otherwise by a sample of its blocks. A stamp file records a complete verification.
"""

import logging
import os
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import xxhash

from bertjob.errors import BertJobError
from bertjob.filesystem import (
    compute_fingerprint,
    lock_if_missing,
    read_checksummed_json,
    write_checksummed_json,
)

logger = logging.getLogger(__name__)
MANIFEST_NAME = "checksums.json"
BLOCK_BYTES = 4 << 20  # content fingerprints depend on it, and runs store those
MAX_SMALL_FILE_BYTES = 512 << 20
SAMPLE_BLOCK_COUNT = 64
SAMPLE_PERIOD_SECONDS = 24 * 3600  # ranks verify the same blocks and so agree, but later launches verify others


class FileChecksums(TypedDict):
    """A file's size in bytes, and the hexadecimal XXH3-64 digest of each of its blocks."""

    size: int
    blocks: list[str]


type Manifest = dict[str, FileChecksums]  # by file name


def write_manifest(directory: Path) -> None:
    """Write the checksums of the files in `directory` into it."""
    manifest = {}
    for path in sorted(directory.iterdir()):
        size = path.stat().st_size
        block_indices = range(-(-size // BLOCK_BYTES))
        manifest[path.name] = FileChecksums(size=size, blocks=list(_hash_blocks(path, block_indices)))
    write_checksummed_json(directory / MANIFEST_NAME, {"files": manifest})


def compute_content_fingerprint(directory: Path, names: list[str]) -> str:
    """Return a hash of the contents of the files `names` in the verified `directory`, without reading them."""
    if (manifest := _read_manifest(directory)) is None:
        raise BertJobError(f"{directory} was changed or deleted while in use. Run the same command again")
    return compute_fingerprint({name: manifest[name] for name in names})


def is_directory_intact(directory: Path) -> bool:
    """Return whether `directory` has a manifest, and every file in the manifest matches it."""
    if (manifest := _read_manifest(directory)) is None:
        return False
    try:
        if any((directory / name).stat().st_size != checksums["size"] for name, checksums in manifest.items()):
            return False
        if not _verify_blocks(directory, manifest, sample_large_files=True):
            return False
        return not _has_large_file(manifest) or _verify_completely_once(directory, manifest)
    except OSError:
        return False


def record_as_intact(directory: Path) -> None:
    """Write the stamp of `directory`, whose manifest has just been computed from its files."""
    if (manifest := _read_manifest(directory)) and _has_large_file(manifest):
        with suppress(OSError):  # without a stamp, the next use verifies the directory completely
            write_checksummed_json(_list_stamp_paths(directory, manifest)[0], {"is_intact": True})


def _read_manifest(directory: Path) -> Manifest | None:
    return (read_checksummed_json(directory / MANIFEST_NAME) or {}).get("files")


def _has_large_file(manifest: Manifest) -> bool:
    return any(checksums["size"] > MAX_SMALL_FILE_BYTES for checksums in manifest.values())


def _hash_blocks(path: Path, block_indices: Iterable[int]) -> Iterator[str]:
    """Yield the digest of each block of `path` in `block_indices`."""
    with path.open("rb") as file:
        for block_index in block_indices:
            file.seek(block_index * BLOCK_BYTES)
            yield xxhash.xxh3_64_hexdigest(file.read(BLOCK_BYTES))


def _verify_blocks(directory: Path, manifest: Manifest, sample_large_files: bool) -> bool:
    """Return whether the blocks in `directory` match `manifest`: all, or only a sample if `sample_large_files`."""
    generator = random.Random(time.time() // SAMPLE_PERIOD_SECONDS)
    for name, checksums in manifest.items():
        expected_digests = checksums["blocks"]
        block_indices = list(range(len(expected_digests)))
        if sample_large_files and checksums["size"] > MAX_SMALL_FILE_BYTES:
            block_indices = sorted(generator.sample(block_indices, SAMPLE_BLOCK_COUNT))
        digests = zip(block_indices, _hash_blocks(directory / name, block_indices), strict=True)
        if any(digest != expected_digests[block_index] for block_index, digest in digests):
            return False
    return True


def _list_stamp_paths(directory: Path, manifest: Manifest) -> list[Path]:
    """Return the paths for the stamp of `directory`: in its cache and, in case that is read-only, in the user's.

    The stamp's name is a hash of the files' timestamps, so any write to one of them invalidates it.
    """
    statuses = [(directory / name).stat() for name in manifest]
    stamp_key = compute_fingerprint([manifest, [(status.st_mtime_ns, status.st_ctime_ns) for status in statuses]])
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bertjob")
    return [root / "verified" / f"{stamp_key}.json" for root in (directory.parent, user_cache_directory)]


def _verify_completely_once(directory: Path, manifest: Manifest) -> bool:
    """Return whether every block in `directory` matches `manifest`, from a stamp if there is one.

    One process reads the files and writes the stamp, while the others wait for it.
    """
    for stamp_path in _list_stamp_paths(directory, manifest):
        with suppress(OSError), lock_if_missing(stamp_path, is_valid=_is_stamp_valid) as lock_acquired:
            if lock_acquired:
                logger.info("Verifying %s", directory)
                is_intact = _verify_blocks(directory, manifest, sample_large_files=False)
                write_checksummed_json(stamp_path, {"is_intact": is_intact})
        if stamp := read_checksummed_json(stamp_path):
            return stamp["is_intact"]
    return _verify_blocks(directory, manifest, sample_large_files=False)


def _is_stamp_valid(stamp_path: Path) -> bool:
    return read_checksummed_json(stamp_path) is not None
