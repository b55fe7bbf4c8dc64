"""Reads the rows of CSV and TSV files."""

from collections.abc import Iterator
from itertools import chain, dropwhile, islice

from bertjob.data.readers.columns import SAMPLE_ROW_COUNT, Row
from bertjob.data.readers.csv_dialect import (
    QUOTE_REMEDY,
    Dialect,
    Record,
    RecordError,
    detect_dialect,
    get_width,
    has_escaped_field,
    has_merged_rows,
    parse_records,
)
from bertjob.data.readers.csv_header import TableStructure, detect_structure
from bertjob.data.readers.input_files import InputFile
from bertjob.data.readers.text import peek_sample
from bertjob.errors import AmbiguousInputError


def read_csv_rows(file: InputFile) -> Iterator[Row]:
    """Yield the data rows of the CSV or TSV `file`."""
    sample, lines = peek_sample(line for _, line in file.read_lines())
    dialect = detect_dialect(sample, file)
    # Where the writer escapes fields, a multi-line field with commas is text. Tabs are too rare in text for that.
    checks_merged_rows = dialect.delimiter == "\t" or not has_escaped_field(sample, dialect.delimiter)
    records: Iterator[Record] = dropwhile(lambda record: not get_width(record.fields), parse_records(lines, dialect))
    if checks_merged_rows and file.source.quoting == "auto":
        records = _reject_merged_rows(records, dialect, file)
    try:
        first_records, all_records = _peek_records(records, sum(map(len, sample)))
        if first_records:
            yield from _convert_records(all_records, detect_structure(first_records, file))
    except RecordError as error:
        raise file.build_error(str(error), f"line {error.line_number}") from None


def _peek_records(records: Iterator[Record], max_length: int) -> tuple[list[Record], Iterator[Record]]:
    """Return the first `SAMPLE_ROW_COUNT` `records`, up to about `max_length` characters, and an iterator over all."""
    first_records = []
    for record in islice(records, SAMPLE_ROW_COUNT):
        first_records.append(record)
        max_length -= sum(map(len, record.lines))
        if max_length < 0:
            break
    return first_records, chain(first_records, records)


def _reject_merged_rows(records: Iterator[Record], dialect: Dialect, file: InputFile) -> Iterator[Record]:
    for record in records:
        if has_merged_rows(record, dialect.delimiter):
            last_line_number = record.line_number + len(record.lines) - 1
            problem = f"a quote here and one in line {last_line_number} would merge {len(record.lines)} rows into one"
            remedy = f'{QUOTE_REMEDY}, or set the dataset\'s "quoting" to "none" (quotes are text) or "csv" (one row)'
            error = file.build_error(f"{problem}. {remedy}", f"line {record.line_number}")
            raise AmbiguousInputError(str(error), {"quoting": "csv"})
        yield record


def _convert_records(records: Iterator[Record], structure: TableStructure) -> Iterator[Row]:
    """Yield the data rows among `records`. Reject a row with too many fields, or too few to contain the text."""
    data_line_number, keys, text_index = structure
    for line_number, fields, _ in records:
        if line_number < data_line_number:
            continue
        if (
            len(fields) != len(keys)
            and (width := get_width(fields))
            and (width > len(keys) or len(fields) <= text_index)
        ):
            problem = f"{len(fields)} fields, but the first row has {len(keys)}; the text may need quotes"
            raise RecordError(problem, line_number)
        yield Row(line_number, keys[text_index], dict(zip(keys, fields, strict=False)))
