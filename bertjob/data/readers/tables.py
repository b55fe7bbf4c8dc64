"""Reads the text column of a table: JSON Lines, a JSON array, CSV, TSV, Parquet or Arrow."""

import re
import reprlib
import statistics
from collections.abc import Callable, Iterator
from itertools import chain, islice
from numbers import Number

from bertjob.data.readers.arrow_tables import read_arrow_rows, read_parquet_rows
from bertjob.data.readers.columns import SAMPLE_ROW_COUNT, ColumnKey, Row, check_text_column, sample_cells
from bertjob.data.readers.csv_tables import read_csv_rows
from bertjob.data.readers.input_files import InputFile
from bertjob.data.readers.json_tables import read_json_lines_rows, read_json_rows
from bertjob.data.readers.text import (
    LAYOUT_REMEDY,
    Paragraphs,
    is_blank,
    is_wikitext,
    mark_document_ends,
    peek_sample,
    split_into_blocks,
)

ROW_READERS: dict[str, Callable[[InputFile], Iterator[Row]]] = {
    "jsonl": read_json_lines_rows,
    "json": read_json_rows,
    "csv": read_csv_rows,
    "tsv": read_csv_rows,
    "parquet": read_parquet_rows,
    "arrow": read_arrow_rows,
}


def read_rows(file: InputFile) -> Iterator[Row]:
    """Yield the rows of the table in `file`. Unless `column` is configured, check the text column in the first rows."""
    rows = ROW_READERS[file.format](file)
    if file.source.column is None:
        sample: list[dict[ColumnKey, str]] = []
        text_key: ColumnKey = 0
        for row in islice(rows, SAMPLE_ROW_COUNT):
            yield row
            if cells := sample_cells(row):
                # A JSON record may have another text key than the first.
                text_key = text_key if sample else row.text_key
                sample.append({text_key if key == row.text_key else key: cell for key, cell in cells.items()})
        check_text_column(sample, text_key, file)
    yield from rows


def get_cell_text(row: Row, key: ColumnKey, file: InputFile) -> str:
    """Return the cell `key` of `row` as text. A list of strings is the paragraphs of one document."""
    value = row.cells.get(key)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n".join(value)
    if isinstance(value, str):
        # JSON can encode a lone surrogate, which the tokenizer does not accept and its normalizer would remove.
        return value if value.isascii() else value.encode(errors="ignore").decode()
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if file.is_labeled and isinstance(value, Number):
        return str(value)
    unit = "row" if file.format in ("parquet", "arrow") else "line"
    raise file.build_error(f"expected text, not {reprlib.repr(value):.60}", f"{unit} {row.number}")


def read_table(file: InputFile) -> Paragraphs:
    """Set `file.layout`, and yield the text column of `file` as paragraphs."""
    sample, rows = peek_sample(get_cell_text(row, row.text_key, file) for row in read_rows(file))
    file.layout = file.source.layout
    if file.layout == "auto":
        file.layout = "wikitext" if is_wikitext(sample) else "line"
        if file.layout == "line" and _has_grouped_sentence_rows(split_into_blocks(sample)):
            raise file.build_error(
                'its rows are single sentences with empty rows between groups, so a document may be a row ("line") '
                f'or a group ("blank_lines"). {LAYOUT_REMEDY}'
            )
    yield from mark_document_ends(_count_empty_rows(rows, file), file.layout)


def _count_empty_rows(rows: Iterator[str], file: InputFile) -> Iterator[str]:
    """Yield `rows` unchanged, and count the empty documents among them in `file.dropped`."""
    for row in rows:
        file.dropped["empty documents"] += file.layout == "line" and is_blank(row)
        yield row


def _has_grouped_sentence_rows(blocks: list[list[str]]) -> bool:
    """Return whether there are many `blocks` of several rows, and most rows are single sentences."""
    if len(blocks) < 10 or statistics.median(map(len, blocks)) < 2:
        return False
    rows = list(chain.from_iterable(blocks))
    multi_sentence_count = sum(bool(re.search(r"\n|[.!?] +\w|[。！？].", row)) for row in rows)
    return multi_sentence_count < 0.2 * len(rows)
