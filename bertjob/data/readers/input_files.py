"""The only module that lists, opens, sizes and hashes input files. It accesses them through fsspec."""

import codecs
import io
import json
import os
import posixpath
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from bertjob.config.paths import expand_glob, is_symlink_loop
from bertjob.config.schema import DatasetConfig, SourceConfig
from bertjob.data.readers.decompression import open_decompressed
from bertjob.errors import InputError
from bertjob.filesystem import compute_fingerprint, read_checksummed_json, write_checksummed_json

MAX_LINE_LENGTH = 256 << 20
ENCODING_SAMPLE_BYTES = 4 << 20
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
IGNORED_NAMES = {"__MACOSX", "Thumbs.db", "desktop.ini", "_SUCCESS"}
DIGEST_THREAD_COUNT = 8
DIGEST_BLOCK_BYTES = 1 << 16
DIGEST_BATCH_COUNT = 256  # a thread takes a batch of files, since a future costs more than hashing a small file
# A newer file could change again within the resolution of its timestamps, so its digest is not cached.
MIN_CACHEABLE_AGE_SECONDS = 3


class NativeLocalFileSystem(LocalFileSystem):
    """fsspec's local file system, with the paths and file objects of the built-in `open`."""

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """Return `path` unchanged. The base class would interpret a name that starts with `file:` or `~`."""
        return path

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        """Return a built-in file object. The base class's wrapper adds a Python call to every line that is read."""
        return open(path, mode)


LOCAL_FILESYSTEM = NativeLocalFileSystem()


@dataclass
class InputFile:
    """The file at `path` on `filesystem`, to be read with the options in `source`.

    Readers record the detected `format` and `layout`, and count what they drop by reason in `dropped`.
    """

    filesystem: AbstractFileSystem
    path: str
    source: SourceConfig = field(default_factory=SourceConfig)
    is_only_file: bool = True  # its dataset has no other file
    is_labeled: bool = False  # a table whose other columns are needed too, and may be numeric
    format: str = ""
    layout: str = ""
    dropped: Counter[str] = field(default_factory=Counter)

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return posixpath.basename(self.path)

    @property
    def size(self) -> int:
        """The stored size in bytes, before decompression."""
        return self.filesystem.size(self.path)

    def is_compressed(self) -> bool:
        """Return whether `open_bytes` decompresses the file."""
        with self.open_bytes() as decompressed, self._open_stored_bytes() as stored:
            return decompressed.read(16) != stored.read(16)

    def compute_digest(self) -> str:
        """Return the hexadecimal XXH3-128 digest of the stored bytes."""
        hasher = xxhash.xxh3_128()
        with self._open_stored_bytes() as stored:
            while block := stored.read(DIGEST_BLOCK_BYTES):
                hasher.update(block)
        return hasher.hexdigest()

    @contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        """Yield a seekable stream of the decompressed bytes."""
        with self._open_stored_bytes() as stored, open_decompressed(stored, self.name) as stream:
            yield stream

    def read_prefix(self, byte_count: int) -> bytes:
        """Return the first `byte_count` decompressed bytes."""
        with self.open_bytes() as stream:
            return stream.read(byte_count)

    def detect_encoding(self, prefix: bytes) -> str:
        """Return the encoding of the file, which starts with `prefix`.

        A dataset has one `encoding` for all its files, so it does not apply to those that show another by themselves.
        """
        encoding = self.source.encoding
        if not encoding or prefix.startswith(BYTE_ORDER_MARKS) or codecs.lookup(encoding).name == "utf-8":
            return json.detect_encoding(prefix[:4])
        with suppress(UnicodeDecodeError):
            if b"\0" not in prefix and not codecs.getincrementaldecoder("utf-8")().decode(prefix).isascii():
                return "utf-8"
        return encoding

    @contextmanager
    def open_text(self, errors: str) -> Iterator[io.TextIOWrapper]:
        """Yield the decompressed text, decoded with the codec error handler `errors`."""
        with self.open_bytes() as stream:
            encoding = self.detect_encoding(stream.read(ENCODING_SAMPLE_BYTES if self.source.encoding else 4))
            stream.seek(0)
            with io.TextIOWrapper(stream, encoding, errors) as text:
                yield text

    def read_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line with its line number, from 1. Raise `InputError` if a line is too long or undecodable."""
        with self.open_text("surrogateescape") as text:
            for line_number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH), ""), 1):
                if len(line) == MAX_LINE_LENGTH:
                    raise self.build_error(
                        f"longer than the limit of {MAX_LINE_LENGTH >> 20} MB", f"line {line_number}"
                    )
                if not line.isascii() and (escaped_byte := re.search("[\udc80-\udcff]", line)):
                    raise self.build_error(
                        f"byte 0x{ord(escaped_byte[0]) & 0xFF:02x} is not valid {text.encoding}. "
                        'Save the file as UTF-8, or set the dataset\'s "encoding", such as "cp1252"',
                        f"line {line_number}",
                    )
                yield line_number, line.lstrip("\ufeff")  # concatenated files keep their byte-order marks

    def build_error(self, message: str, location: str = "") -> InputError:
        """Return an error that prefixes `message` with the path and an optional `location`, such as `line 3`."""
        prefix = f"{self.path}, {location}" if location else self.path
        return InputError(f"{prefix}: {message}")

    def _open_stored_bytes(self) -> io.BufferedReader:
        return self.filesystem.open(self.path, "rb")


def list_input_files(source: SourceConfig, filesystem: AbstractFileSystem = LOCAL_FILESYSTEM) -> list[InputFile]:
    """Return the files that `source` names on `filesystem`, in name order and without duplicates."""
    split = source.split or ("train" if isinstance(source, DatasetConfig) else "validation")
    try:
        if source.hub:
            filesystem, paths = LOCAL_FILESYSTEM, _download_hub_dataset(source, split)
        else:
            matches = _expand_pattern(filesystem, str(source.path))
            walker = _DirectoryWalker(filesystem, split)
            # A glob can match both a directory and the files in it, and a file can have several links.
            paths = list(dict(entry for match in matches for entry in walker.walk_files(match)).values())
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}") from None
    if not paths:
        raise InputError(f"There are no files in {source.path or source.hub}")
    return [InputFile(filesystem, path, source, is_only_file=len(paths) == 1) for path in paths]


def _expand_pattern(filesystem: AbstractFileSystem, pattern: str) -> list[str]:
    """Return the sorted paths that match `pattern`. A path that exists is literal, even if it contains brackets."""
    if isinstance(filesystem, LocalFileSystem):
        return [str(path) for path in expand_glob(pattern)]
    return [pattern] if filesystem.exists(pattern) else sorted(filesystem.glob(pattern))


@dataclass
class _DirectoryWalker:
    """Lists input files on `filesystem`. In a `save_to_disk` directory, those are the shards of `split`."""

    filesystem: AbstractFileSystem
    split: str
    visited_directories: set[str] = field(default_factory=set)  # by real path; symlinks may form a cycle

    def walk_files(self, path: str) -> Iterator[tuple[str, str]]:
        """Yield the real path and the path of each input file at or under `path`."""
        real_path = os.path.realpath(path) if isinstance(self.filesystem, LocalFileSystem) else path
        if self.filesystem.isfile(path):
            yield real_path, path
        elif not self.filesystem.isdir(path):
            raise InputError(f"{path} is not a regular file: a pipe or a broken symlink cannot be read twice")
        elif real_path not in self.visited_directories:
            self.visited_directories.add(real_path)
            for name, is_regular_file in self._select_children(path):
                child = posixpath.join(path, name)
                if is_regular_file:
                    yield posixpath.join(real_path, name), child
                elif not (isinstance(self.filesystem, LocalFileSystem) and is_symlink_loop(child)):
                    yield from self.walk_files(child)

    def _select_children(self, directory: str) -> list[tuple[str, bool]]:
        """Return the sorted names of the input in `directory`, each with whether it is known to be a regular file."""
        if isinstance(self.filesystem, LocalFileSystem):
            with os.scandir(directory) as entries:  # needs no system call per file
                children = {entry.name: entry.is_file(follow_symlinks=False) for entry in entries}
        else:
            children = dict.fromkeys(map(posixpath.basename, self.filesystem.ls(directory, detail=False)), False)
        if "dataset_dict.json" in children:
            splits = json.loads(self.filesystem.cat_file(posixpath.join(directory, "dataset_dict.json")))["splits"]
            if self.split not in splits:
                raise InputError(
                    f'{directory} has no split {self.split!r}. Set the dataset\'s "split" to one of {splits}'
                )
            return [(self.split, False)]
        if "state.json" in children and "dataset_info.json" in children:
            return sorted(child for child in children.items() if fnmatchcase(child[0], "data-*.arrow"))
        return sorted(child for child in children.items() if not _is_ignored_name(child[0]))


def _is_ignored_name(name: str) -> bool:
    """Return whether `name` is a hidden file, an editor's backup or lock file, or another tool's metadata."""
    return name.startswith((".", "~$")) or name.endswith("~") or name in IGNORED_NAMES


def _download_hub_dataset(source: SourceConfig, split: str) -> list[str]:
    """Load `split` of `source.hub` with the datasets library, and return the local paths of its Arrow files."""
    if not split.replace("_", "").isalnum():
        raise InputError(f'The dataset\'s "split" must be a plain name, not {split!r}: slices are not supported')
    try:
        import datasets
    except ImportError:
        raise InputError(f"Reading {source.hub} requires the datasets library: pip install datasets") from None
    try:
        dataset = datasets.load_dataset(source.hub, source.subset, split=split)
    except Exception as error:  # the library, the hub client and the dataset builders share no exception type
        raise InputError(f"Cannot load the dataset {source.hub}: {error}") from None
    return [str(Path(cache_file["filename"])) for cache_file in dataset.cache_files]


def compute_content_digests(files: list[InputFile], cache_directory: Path) -> list[str]:
    """Return the digest of each of `files`, which belong to one dataset.

    Digests are cached in `cache_directory` by size, timestamps and path, so that a restart does not reread the corpus.
    """
    source = files[0].source
    cache_path = cache_directory / "digests" / f"{compute_fingerprint([source.path, source.hub])}.json"
    cached_digests = (read_checksummed_json(cache_path) or {}).get("digests", {})
    cacheable_digests: dict[str, str] = {}

    def get_digest(file: InputFile) -> str:
        try:
            if not isinstance(file.filesystem, LocalFileSystem):
                return file.compute_digest()  # the cache key needs a change time, which only local files have
            status = os.stat(file.path)  # fsspec does not report timestamps in nanoseconds
            cache_key = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {file.path}"
            is_cacheable = time.time() - status.st_ctime > MIN_CACHEABLE_AGE_SECONDS
            digest = cached_digests.get(cache_key) or file.compute_digest()
        except OSError as error:
            raise file.build_error(f"cannot be read: {error.strerror}") from None
        if is_cacheable:
            cacheable_digests[cache_key] = digest
        return digest

    batches = batched(files, len(files) // DIGEST_BATCH_COUNT + 1)
    with ThreadPoolExecutor(DIGEST_THREAD_COUNT) as pool:
        digests = list(chain.from_iterable(pool.map(lambda batch: list(map(get_digest, batch)), batches)))
    if cacheable_digests != cached_digests:
        with suppress(OSError):  # the cache may be read-only, and only saves time
            write_checksummed_json(cache_path, {"digests": cacheable_digests})
    return digests
