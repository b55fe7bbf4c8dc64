"""Detects the format of an input file and dispatches to its reader."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow.parquet as pq

from bertjob.data.readers.columns import TEXT_COLUMNS
from bertjob.data.readers.conll import is_conll, read_conll
from bertjob.data.readers.decompression import COMPRESSION_SUFFIX
from bertjob.data.readers.input_files import InputFile
from bertjob.data.readers.pretokenized import PAIR_READERS, SentencePair, TokenizerInfo, compute_masked_crc, read_pairs
from bertjob.data.readers.tables import read_table
from bertjob.data.readers.text import Paragraphs, read_text
from bertjob.data.readers.wikiextractor import read_wikiextractor
from bertjob.errors import InputError

READER_VERSION = 2  # increment it with every change to the paragraphs that any reader yields for any file
PREFIX_BYTES = 1 << 14
PREFIX_CHARACTERS = 4096
PICKLE_SIGNATURES = [bytes([0x80, protocol]) for protocol in range(2, 6)]
FORMAT_BY_SIGNATURE = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x89HDF": "hdf5",
} | dict.fromkeys(PICKLE_SIGNATURES, "azureml")
# Plain text may start with a bracket or a brace, so these patterns match more than the first character.
PREFIX_PATTERNS = {
    "wikiextractor": re.compile(r"<doc [^\n]*>"),
    "jsonl": re.compile(r'\{\s*"'),
    "json": re.compile(r'\[\s*\{\s*"'),
}
TEXT_COLUMN_PATTERN = rf'"?(?:{"|".join(TEXT_COLUMNS)})"?'
HEADER_PATTERNS = {  # a first line of only "text" is no header
    "tsv": re.compile(rf'(?i)(?=.*\t)(?:[\w" ]*\t)*{TEXT_COLUMN_PATTERN}(?:\t[\w" ]*)*\n'),
    "csv": re.compile(rf'(?i)(?=.*[,;])(?:[\w"]*[,;])*{TEXT_COLUMN_PATTERN}(?:[,;][\w"]*)*\n'),
}
MARKUP_PATTERN = re.compile(r"(?i)<\?xml|<!doctype|<html|<mediawiki")
CONLL_SUFFIXES = ("conll", "conllu", "conllx")
TEXT_READERS = {"text": read_text, "wikiextractor": read_wikiextractor, "conll": read_conll}


@contextmanager
def wrap_read_errors(file: InputFile) -> Iterator[None]:
    """Convert any exception to an `InputError` that names `file`: decompressors and parsers share no exception type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        problem = f"cannot be read as {file.format}" if file.format else "cannot be read"
        raise file.build_error(f"{problem}: {error}") from None


def is_pretokenized(file: InputFile) -> bool:
    """Set `file.format`, and return whether it is a format of pretokenized examples rather than of raw text."""
    with wrap_read_errors(file):
        file.format = _detect_format(file) if file.source.format == "auto" else file.source.format
    return file.format in PAIR_READERS


def read_paragraphs(file: InputFile) -> Paragraphs:
    """Yield the paragraphs of the raw text in `file`, whose format `is_pretokenized` has set."""
    with wrap_read_errors(file):
        yield from TEXT_READERS.get(file.format, read_table)(file)


def read_examples(file: InputFile, tokenizer_info: TokenizerInfo) -> Iterator[SentencePair]:
    """Yield the pretokenized examples in `file`, validated against `tokenizer_info`."""
    with wrap_read_errors(file):
        yield from read_pairs(file, tokenizer_info)


def _detect_format(file: InputFile) -> str:
    header = file.read_prefix(PREFIX_BYTES)
    return _detect_binary_format(file, header) or _detect_text_format(file, header)


def _detect_binary_format(file: InputFile, header: bytes) -> str | None:
    """Return the binary format that `header`, the first bytes of `file`, identifies, if any. Reject archives."""
    for signature, format_name in FORMAT_BY_SIGNATURE.items():
        if header.startswith(signature):
            if format_name != "parquet":
                return format_name
            with file.open_bytes() as stream:
                return "lddl" if "is_random_next" in pq.read_schema(stream).names else "parquet"
    if header[8:12] == compute_masked_crc(header[:8]):  # a TFRecord starts with a length and its checksum
        return "tfrecord"
    is_zip, is_tar = header.startswith(b"PK\x03\x04"), header[257:262] == b"ustar"
    if is_zip or is_tar:
        raise file.build_error("this is an archive or an office document; extract it, or save it as text or CSV")
    return None


def _detect_text_format(file: InputFile, header: bytes) -> str:
    """Return the format that the suffix or the `header` of `file` indicates. Reject binary data and markup."""
    prefix = codecs.decode(header, file.detect_encoding(header), "replace")
    prefix = prefix.replace("\r\n", "\n").replace("\r", "\n").lstrip()[:PREFIX_CHARACTERS]
    is_binary = prefix.count("\0") > len(prefix) / 500 + 1  # text may contain an occasional NUL
    if is_binary or prefix.startswith("%PDF-"):
        raise file.build_error(
            "this is not text, nor a supported binary format; move it, or select the input files with a glob"
        )
    _, dot, suffix = COMPRESSION_SUFFIX.sub("", file.name.lower()).rpartition(".")
    suffix = suffix if dot else ""
    if suffix in ("json", "jsonl", "ndjson"):
        return "json" if re.match(r"\[|\{ *\n", prefix) else "jsonl"
    if file.source.column is None and is_conll(prefix.split("\n")[:-1], suffix in CONLL_SUFFIXES):
        return "conll"
    if suffix in ("csv", "tsv"):
        return suffix
    if suffix != "txt" and MARKUP_PATTERN.match(prefix):
        raise file.build_error('this is markup. Extract its text first, or set the dataset\'s "format" to "text"')
    for format_name, pattern in (PREFIX_PATTERNS | HEADER_PATTERNS).items():
        if pattern.match(prefix):
            return format_name
    return "text"
