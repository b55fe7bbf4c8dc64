"""Decompresses input files, and limits how far one may expand."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from xopen import xopen

COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)\Z")
COMPRESSION_SIGNATURE = re.compile(rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ\0|\x28\xb5\x2f\xfd")
# Text expands to about 4 bytes and 0.1 lines per stored byte. The allowances exempt small files from the ratios.
MAX_BYTES_PER_STORED_BYTE = 500
MAX_LINES_PER_STORED_BYTE = 16
BYTE_ALLOWANCE = 512 << 20
LINE_ALLOWANCE = 2_500_000  # exceeds the rows of a spreadsheet, each with two newline characters
BUFFER_BYTES = 1 << 16


def check_expansion(stored_byte_count: int, line_count: int, byte_count: int = 0) -> None:
    """Raise `ValueError` if `line_count` or `byte_count` is too large to come from `stored_byte_count` bytes."""
    if line_count > max(LINE_ALLOWANCE, MAX_LINES_PER_STORED_BYTE * stored_byte_count):
        limit = f"{MAX_LINES_PER_STORED_BYTE} lines or rows"
    elif byte_count > max(BYTE_ALLOWANCE, MAX_BYTES_PER_STORED_BYTE * stored_byte_count):
        limit = f"{MAX_BYTES_PER_STORED_BYTE} bytes"
    else:
        return
    raise ValueError(
        f"it expands to more than the limit of {limit} per stored byte. If that is intended, decompress it"
    )


class _StreamWrapper(io.RawIOBase):
    """Delegates to `stream`, at most `BUFFER_BYTES` at a time, so that its position shows how much has been used."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(min(len(buffer), BUFFER_BYTES))
        buffer[: len(content)] = content
        self._check_content(content)
        return len(content)

    def _check_content(self, content: bytes) -> None:
        """Inspect the `content` of one read."""


class _LimitedStream(_StreamWrapper):
    """Reads `decompressed`, and applies `check_expansion` to the part of `stored` that it has consumed."""

    def __init__(self, decompressed: BinaryIO, stored: BinaryIO) -> None:
        super().__init__(decompressed)
        self._stored = stored
        self._line_count = self._byte_count = self._stored_byte_count = 0

    def _check_content(self, content: bytes) -> None:
        self._byte_count += len(content)
        self._line_count += content.count(b"\n") + content.count(b"\r")
        self._stored_byte_count = max(self._stored_byte_count, self._stored.tell())
        check_expansion(self._stored_byte_count, self._line_count, self._byte_count)


@contextmanager
def open_decompressed(stored: BinaryIO, name: str) -> Iterator[BinaryIO]:
    """Yield the decompressed bytes of `stored`. The suffix of its file `name`, or its content, selects the codec."""
    suffix = COMPRESSION_SUFFIX.search(name.lower())
    has_signature = COMPRESSION_SIGNATURE.match(stored.read(6))
    stored.seek(0)
    if not suffix and not has_signature:
        yield stored
        return
    source: Any = _StreamWrapper(stored)
    with xopen(source, "rb", threads=0, format=suffix[1] if suffix else None) as decompressed:
        yield io.BufferedReader(_LimitedStream(decompressed, stored), BUFFER_BYTES)
