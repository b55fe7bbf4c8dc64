"""Reads raw text and labeled tables that are named on the command line, for the tools that run without a job."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertjob.config.paths import expand_glob, to_absolute_path
from bertjob.config.schema import DatasetConfig
from bertjob.config.validation import find_encoding_error
from bertjob.data.readers.columns import ColumnKey, MissingColumnError, Row, find_columns, format_names, is_prose
from bertjob.data.readers.format_detection import is_pretokenized, read_paragraphs, wrap_read_errors
from bertjob.data.readers.input_files import LOCAL_FILESYSTEM, InputFile
from bertjob.data.readers.tables import ROW_READERS, get_cell_text, read_rows
from bertjob.errors import InputError

MAX_LABEL_COUNT = 1000
MISSING_VALUE = re.compile(r"NaN|#N/A|#[A-Z/0]+[!?]")  # as pandas and spreadsheets write one
COLUMN_REMEDY = "Set --column and --label to column names or, in a table without a header, indices from 0"

LabeledRow = tuple[str, str]  # text and label


def build_dataset_config(path: str, layout: Any, column: str | None, encoding: str | None) -> DatasetConfig:
    """Validate the command-line options for the text at `path`, and return them as a dataset.

    A `column` of only digits is an index.
    """
    absolute_path = to_absolute_path(path)
    if not expand_glob(absolute_path):
        raise InputError(f"No file or directory matches {path}")
    if encoding_error := find_encoding_error(encoding):
        raise InputError(f"--encoding: {encoding_error}")
    return DatasetConfig(path=absolute_path, layout=layout, column=_parse_column(column), encoding=encoding or None)


def _parse_column(column: str | None) -> ColumnKey | None:
    return int(column) if column and column.isdecimal() else column or None


def read_texts(file: InputFile) -> Iterator[str]:
    """Return the paragraphs of the raw text in `file`, without document boundaries."""
    if is_pretokenized(file):
        raise file.build_error(f"it contains pretokenized examples ({file.format}), but this command needs raw text")
    return filter(None, read_paragraphs(file))


def normalize_text(text: str) -> str:
    """Return `text` in a form that is the same for any case, spacing and Unicode composition."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_labeled_rows(
    path: Path, text_column: str | None, label_column: str | None, encoding: str | None
) -> list[LabeledRow]:
    """Return the text and normalized label of each non-empty row of the table at `path`.

    A column that is None is detected.
    """
    try:
        rows = _read_text_and_labels(path, text_column, _parse_column(label_column), encoding)
    except MissingColumnError as error:
        if text_column or label_column:
            raise
        # Two columns without a header, and with texts too short to be prose: the labels have fewer distinct values.
        try:
            rows = _read_text_and_labels(path, "0", None, encoding)
        except InputError:
            raise error from None
        if len({text for text, _ in rows}) < len({label for _, label in rows}):
            rows = [(label, text) for text, label in rows]
        if _starts_with_header(rows):
            raise
    if incomplete_rows := [row for row in rows if not all(row) or MISSING_VALUE.fullmatch(row[1])]:
        raise InputError(
            f"{path}: {len(incomplete_rows)} rows are missing a text or a label, such as {incomplete_rows[0]!r:.80}"
        )
    if text_column and text_column.isdecimal() and _starts_with_header(rows) and not is_prose(rows[0][0]):
        raise InputError(f"{path} seems to have the header {rows[0]!r:.80}. {COLUMN_REMEDY}")
    # A table that has passed through floating point has 1.0 for the label 1.
    rows = [(text, re.sub(r"\A(-?\d+)\.0\Z", r"\1", normalize_text(label))) for text, label in rows]
    label_count = len({label for _, label in rows})
    if not rows or label_count > MAX_LABEL_COUNT:
        raise InputError(f"{path} has {len(rows)} rows and {label_count} distinct labels. {COLUMN_REMEDY}")
    return rows


def _starts_with_header(rows: list[LabeledRow]) -> bool:
    """Return whether the label of the first of `rows` is not a number and occurs in no other row."""
    labels = [normalize_text(label) for _, label in rows]
    return bool(labels) and not labels[0].isdecimal() and labels.count(labels[0]) == 1


def _read_text_and_labels(
    path: Path, text_column: str | None, label_column: ColumnKey | None, encoding: str | None
) -> list[LabeledRow]:
    source = build_dataset_config(str(path), "line", text_column, encoding)
    file = InputFile(LOCAL_FILESYSTEM, str(path), source, is_labeled=True)
    if is_pretokenized(file) or file.format not in ROW_READERS:
        raise file.build_error(
            f"its format is {file.format}, but labeled rows must be CSV, TSV, JSON, JSON Lines, Parquet or Arrow"
        )
    rows = []
    label_key = None
    with wrap_read_errors(file):
        for row in read_rows(file):
            if not any(str(cell).strip() for cell in row.cells.values() if cell is not None):
                continue
            if label_key is None:
                label_key = _find_label_key(row, label_column, file)
            rows.append((get_cell_text(row, row.text_key, file).strip(), get_cell_text(row, label_key, file).strip()))
    return [row for row in rows if any(row)]


def _find_label_key(row: Row, requested: ColumnKey | None, file: InputFile) -> ColumnKey:
    """Return the key in `row` of the `requested` label column: by default `label`, or the other of two unnamed ones."""
    keys: list[ColumnKey] = list(row.cells)
    indices = find_columns(keys, "label" if requested is None else requested)
    if requested is None and keys[:2] == [0, 1] and not any(row.cells[key] for key in keys[2:]):
        indices = [0, 1]
    label_keys = [keys[index] for index in indices if keys[index] != row.text_key]
    if len(label_keys) != 1:
        problem = f"there is no label column {'label' if requested is None else requested!r} among {format_names(keys)}"
        raise file.build_error(f"{problem}. {COLUMN_REMEDY}")
    return label_keys[0]
