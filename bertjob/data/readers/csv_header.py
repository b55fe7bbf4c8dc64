"""Finds the header of a CSV or TSV table.

The header is the first row that names the text column and has only titles above it. Without one, the first row must
be data, and exactly one column must be prose.
"""

import re
from collections import Counter
from itertools import dropwhile
from statistics import median_high
from typing import NamedTuple

from bertjob.data.readers.columns import (
    ColumnKey,
    build_column_error,
    compute_prose_fraction,
    ends_sentence,
    find_columns,
    is_prose,
    require_column,
)
from bertjob.data.readers.csv_dialect import HEADER_SEARCH_ROWS, NUMBER, Record, get_width, has_only_names
from bertjob.data.readers.input_files import InputFile

MAX_TITLE_ROWS = 5  # above a header whose names are unknown
NAME = re.compile(r"(?i)(?!(?:nan|na|inf|null|none)\Z)[a-z_]\w*")  # not a missing number


class TableStructure(NamedTuple):
    """Where the data of a table starts, the key of each column, and the index of the text column."""

    data_line_number: int
    keys: list[ColumnKey]
    text_index: int


def detect_structure(records: list[Record], file: InputFile) -> TableStructure:
    """Return the structure of the table in `file` that starts with `records`, of which the first is not blank."""
    requested = file.source.column
    name = None if isinstance(requested, int) else requested
    rows = [record for record in records if get_width(record.fields)]
    table_width = median_high(get_width(row.fields) for row in rows[len(rows) // 2 :])
    candidates = [row for row in rows[:HEADER_SEARCH_ROWS] if find_columns(row.fields, name)]
    # A title may be a column's name, such as "Content". The header is then further down, or has a second field.
    if table_width == 1:
        candidates.sort(key=lambda row: not find_columns(row.fields, name or "text"))
    else:
        named_rows = [row for row in candidates if find_columns(row.fields, name or "text")]
        candidates = [row for row in candidates if get_width(row.fields) > 1] or named_rows
    for candidate in candidates:
        names = candidate.fields
        is_header = _has_only_titles_above(candidate, records, name)
        if requested is None:
            is_header = is_header and not _has_prose_in_prose_column(candidate, rows)
        elif name is None:
            is_header = is_header and has_only_names(names)
        else:
            is_header = is_header or has_only_names(names)
        if is_header:
            text_index = require_column(names, file, f"line {candidate.line_number}")
            counts = Counter(names)
            keys: list[ColumnKey] = [key if key and counts[key] == 1 else index for index, key in enumerate(names)]
            return TableStructure(candidate.line_number + 1, keys, text_index)
    return _detect_headerless_structure(rows, table_width, candidates, file)


def _get_cells(rows: list[Record], index: int) -> list[str]:
    return [row.fields[index] for row in rows if index < len(row.fields)]


def _has_only_titles_above(header: Record, records: list[Record], name: str | None) -> bool:
    """Return whether the `records` above `header`, which names the column `name`, are titles rather than table rows."""
    header_index = records.index(header)
    rows_above = [record.fields for record in records[:header_index]]
    if all(get_width(fields) < get_width(header.fields) for fields in rows_above):
        return True
    if not has_only_names(header.fields):
        return False
    if not get_width(rows_above[-1]) or all(len(fields) != len(header.fields) for fields in rows_above):
        return True
    # The rows above have the shape of the table, so they are titles only if the sentences start below the header.
    texts = _get_cells(records[header_index + 1 :], find_columns(header.fields, name)[0])
    has_sentence_above = any(ends_sentence(field) for fields in rows_above for field in fields)
    return not has_sentence_above and 2 * sum(map(ends_sentence, texts)) > len(texts)


def _find_prose_columns(rows: list[Record]) -> list[int]:
    """Return the indices of the fields of the first of `rows` whose columns are mostly prose."""
    return [index for index in range(len(rows[0].fields)) if compute_prose_fraction(_get_cells(rows, index)) >= 0.5]


def _has_prose_in_prose_column(candidate: Record, rows: list[Record]) -> bool:
    """Return whether `candidate` has prose in the only prose column of `rows`, so that its "text" cell is a value."""
    if not any(map(is_prose, candidate.fields)) or candidate is rows[-1]:
        return False
    prose_indices = _find_prose_columns(rows[rows.index(candidate) + 1 :])
    return len(prose_indices) == 1 and any(map(is_prose, _get_cells([candidate], prose_indices[0])))


def _detect_headerless_structure(
    rows: list[Record], table_width: int, candidates: list[Record], file: InputFile
) -> TableStructure:
    """Return the structure of the non-blank `rows` as a table without a header, or raise `MissingColumnError`.

    `candidates` are the rows that name the text column but did not qualify as the header.
    """
    requested = file.source.column

    def is_title(row: Record) -> bool:
        # With a configured index, a row that has all its fields is data, however many are empty.
        width = len(row.fields) if isinstance(requested, int) else get_width(row.fields)
        return width < table_width and not any(map(ends_sentence, row.fields))

    data_rows = list(dropwhile(is_title, rows))
    line_number, fields, _ = data_rows[0]
    keys: list[ColumnKey] = list(range(max(len(fields), table_width)))
    if isinstance(requested, int):
        return TableStructure(line_number, keys, require_column(fields, file, f"line {line_number}"))

    first_prose_indices = [index for index, field in enumerate(fields) if is_prose(field)]
    prose_indices = _find_prose_columns(data_rows) or first_prose_indices
    is_data = _starts_with_data(data_rows, prose_indices)
    possible_headers = [row for row in candidates if has_only_names(row.fields)]
    if requested is None and is_data and len(prose_indices) == 1 and not possible_headers:
        [text_index] = prose_indices
        padded_titles = [row for row in rows if row.line_number < line_number and len(row.fields) >= table_width]
        if not any(map(is_prose, _get_cells(padded_titles, text_index))):  # those might be rows without a label
            return TableStructure(line_number, keys, text_index)

    suggestion: ColumnKey | None = None
    if prose_indices:
        text_index = (first_prose_indices or prose_indices)[0]
        suggestion = text_index if is_data or first_prose_indices else fields[text_index] or text_index
    for row in possible_headers[:1]:
        if (index := find_columns(row.fields, requested)[0]) in prose_indices:
            suggestion = row.fields[index]
    raise build_column_error(fields, file, f"line {line_number}", suggestion)


def _starts_with_data(rows: list[Record], prose_indices: list[int]) -> bool:
    """Return whether the first of `rows` is data, and not a header with unknown names or a title above one."""
    fields = rows[0].fields
    numeric_indices = [
        index
        for index in range(len(fields))
        if 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in _get_cells(rows[1:], index)) >= len(rows)
    ]
    for row in rows[:MAX_TITLE_ROWS]:
        names_numbers = any(NAME.fullmatch(cell) for index in numeric_indices for cell in _get_cells([row], index))
        if names_numbers and not any(field.endswith(".") for field in row.fields):
            return False
    if any(_has_name_below_titles(rows, index) for index in prose_indices):
        return False
    has_number = any(NUMBER.fullmatch(fields[index]) for index in numeric_indices)
    return has_number or any(is_prose(fields[index]) for index in prose_indices)


def _has_name_below_titles(rows: list[Record], text_index: int) -> bool:
    """Return whether the column at `text_index` of `rows` has a few phrases, then one word, then sentences."""
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        cell = "".join(_get_cells([row], text_index))
        if ends_sentence(cell):
            return False
        if index and cell.isascii() and NAME.fullmatch(cell) and has_only_names(row.fields):
            return any(map(ends_sentence, _get_cells(rows[index:], text_index)))
    return False
