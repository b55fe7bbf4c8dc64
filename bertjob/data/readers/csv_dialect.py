"""Detects the delimiter and the quoting of CSV and TSV files, and parses their lines into records."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from bertjob.data.readers.columns import find_columns, is_prose
from bertjob.data.readers.input_files import MAX_LINE_LENGTH, InputFile

DELIMITERS = "\t;|,"  # a tie goes to the one that is rarer in text
NO_DELIMITER = "\x1f"  # for a table of one column, whose commas and semicolons are text
HEADER_SEARCH_ROWS = 20
DELIMITER_SAMPLE_LINES = 500
DELIMITER_SAMPLE_LINE_LENGTH = 1 << 20
MAX_MULTILINE_RECORD_LENGTH = 64 << 20
MAX_FIELD_COUNT = 1 << 22
NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
QUOTE_REMEDY = "Enclose a field that contains quotes in quotes, and double the quotes inside it"


class Dialect(NamedTuple):
    """How a file separates its fields. Unless `is_quoted`, a quote is an ordinary character."""

    delimiter: str
    is_quoted: bool


class Record(NamedTuple):
    """The `fields` of one row, and the `lines` that it spans, of which the first has `line_number`."""

    line_number: int
    fields: list[str]
    lines: list[str]


class RecordError(Exception):
    """The record that starts at `line_number` is malformed."""

    def __init__(self, message: str, line_number: int) -> None:
        super().__init__(message)
        self.line_number = line_number


def get_width(fields: list[str]) -> int:
    """Return the number of `fields` without the trailing blank ones, with which spreadsheets pad a row."""
    width = len(fields)
    while width and not fields[width - 1].strip():
        width -= 1
    return width


def has_only_names(fields: list[str]) -> bool:
    """Return whether none of `fields` is a number or prose."""
    return not any(NUMBER.fullmatch(field) or is_prose(field) for field in fields)


def parse_records(lines: Iterable[str], dialect: Dialect) -> Iterator[Record]:
    """Yield the records in `lines`. Raise `RecordError` for invalid quoting or a record that exceeds a limit."""
    line_number = 1
    record_lines: list[str] = []

    def collect_lines() -> Iterator[str]:
        length = delimiter_count = 0
        for line in lines:
            if not record_lines:
                length = delimiter_count = 0
            elif length > MAX_MULTILINE_RECORD_LENGTH:
                raise csv.Error(f"a quote is not closed within the limit of {MAX_MULTILINE_RECORD_LENGTH >> 20} MB")
            length += len(line)
            delimiter_count += line.count(dialect.delimiter)
            if delimiter_count > MAX_FIELD_COUNT:
                raise RecordError(f"the row has more than the limit of {MAX_FIELD_COUNT:,} delimiters", line_number)
            record_lines.append(line)
            yield line

    csv.field_size_limit(MAX_LINE_LENGTH)
    reader = csv.reader(
        collect_lines(),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=True,
    )
    try:
        for fields in reader:
            yield Record(line_number, fields, record_lines)
            line_number += len(record_lines)
            record_lines = []
    except csv.Error as error:
        raise RecordError(f"not valid CSV: {error}. {QUOTE_REMEDY}", line_number) from None


def has_merged_rows(record: Record, delimiter: str) -> bool:
    """Return whether `record` spans lines that are complete rows by themselves, as between two stray quotes."""
    if len(record.lines) < 2:
        return False
    field_count = len(record.fields)
    if delimiter == "\t":  # the quotes may be in different columns, so that the record has lost fields
        field_count = max(field_count, record.lines[0].count("\t") + 1)
    rows = (line.split(delimiter) for line in record.lines if line.strip())
    return field_count > 1 and all(len(row) == field_count and not _is_punctuated(row, delimiter) for row in rows)


def has_escaped_field(sample: list[str], delimiter: str) -> bool:
    """Return whether a field in `sample` is quoted because it must be, which shows that its writer escapes quotes."""
    if not any('"' in line for line in sample):
        return False
    with suppress(RecordError):
        for record in parse_records(sample, Dialect(delimiter, is_quoted=True)):
            if '"' in record.lines[0] and not has_merged_rows(record, delimiter):
                for field in record.fields:
                    needs_quotes = '"' in field or "\n" in field or delimiter in field
                    if needs_quotes and '"' + field.replace('"', '""') + '"' in "".join(record.lines):
                        return True
    return False


def detect_dialect(sample: list[str], file: InputFile) -> Dialect:
    """Return the dialect of `file`, whose first lines are `sample`."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    lines = [line[:DELIMITER_SAMPLE_LINE_LENGTH] for line in sample[:DELIMITER_SAMPLE_LINES]]
    scores = {delimiter: _score_delimiter(lines, delimiter, file) for delimiter in DELIMITERS}
    delimiter = max(DELIMITERS, key=scores.__getitem__)
    if not any(scores[delimiter]):
        delimiter = "\t" if file.format == "tsv" else NO_DELIMITER
    if file.source.quoting != "auto":
        return Dialect(delimiter, is_quoted=file.source.quoting == "csv")
    return Dialect(delimiter, delimiter not in ("\t", NO_DELIMITER) or _is_quoted(sample, delimiter))


def _is_punctuated(fields: list[str], delimiter: str) -> bool:
    """Return whether a space follows each `delimiter` between `fields`, as it follows a comma in a sentence."""
    return (
        delimiter != "\t"
        and all(field.startswith(" ") and not field.startswith(' "') for field in fields[1:])
        and not (NUMBER.fullmatch(fields[0]) or NUMBER.fullmatch(fields[-1]))
    )


def _score_delimiter(lines: list[str], delimiter: str, file: InputFile) -> tuple[bool, int, bool]:
    """Return the evidence that `delimiter` separates the fields of `lines`, strongest first.

    That is: whether it yields a header and rows of that length; how many rows of equal length; whether any header.
    """
    if not any(delimiter in line for line in lines):
        return False, 0, False
    quoting = csv.QUOTE_NONE if delimiter == "\t" and not has_escaped_field(lines, delimiter) else csv.QUOTE_MINIMAL
    rows = [row for row in csv.reader(lines, delimiter=delimiter, quoting=quoting) if get_width(row)]  # type: ignore[arg-type]
    requested = file.source.column
    name = None if isinstance(requested, int) else requested
    has_header = False
    for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        if not find_columns(row, name):
            continue
        is_punctuated = _is_punctuated(row, delimiter)
        if len(row) == 1 and all(_is_punctuated(other, delimiter) or len(other) == 1 for other in rows[index:][:5]):
            break  # the header of a single column
        if len(row) > 1 and (not is_punctuated or has_only_names(row)):
            has_header = has_header or index == 0 or not is_punctuated
            matches = [len(other) == len(row) for other in rows[index + 1 :]]
            if 2 * sum(matches) > len(matches):
                return True, sum(matches), True
    needs_second_column = isinstance(requested, int) and requested > 0
    lengths = Counter(
        len(row) for row in rows if len(row) > 1 and (needs_second_column or not _is_punctuated(row, delimiter))
    )
    if file.format == "tsv" and delimiter != "\t":  # the suffix is wrong only if every row says so
        is_delimited = (
            lengths.total() == len(rows) > 1 and len(lengths) == 1 and not any("\t" in line for line in lines)
        )
        return False, len(rows) if is_delimited else 0, False
    return False, max(lengths.values()) if 2 * lengths.total() >= len(rows) > 0 else 0, has_header


def _is_quoted(sample: list[str], delimiter: str) -> bool:
    """Return whether the lines in `sample` use CSV quoting. Spreadsheets do; most programs write TSV unescaped."""
    if not any(line.startswith('"') or delimiter + '"' in line for line in sample):
        return delimiter == NO_DELIMITER
    if has_escaped_field(sample, delimiter):
        return True
    try:
        records = parse_records(sample, Dialect(delimiter, is_quoted=True))
        return not any(has_merged_rows(record, delimiter) for record in records)
    except RecordError:
        return False
