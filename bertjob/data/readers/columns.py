"""Chooses the text column of a table by its name, and checks the choice against the cells."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from bertjob.data.readers.input_files import InputFile
from bertjob.errors import AmbiguousInputError

TEXT_COLUMNS = ["text", "content", "body", "document", "article", "sentence"]
COLUMN_REMEDY = 'Set the dataset\'s "column" (or --column) to a name or, in a table without a header, an index from 0'
SAMPLE_ROW_COUNT = 256
SAMPLE_CELL_LENGTH = 400
MIN_PROSE_WORD_COUNT = 5
# In scripts without spaces, a word is about two characters of the first group, or four of the second.
KANA_AND_HAN = "\u3040-\u30ff\u3400-\u9fff"
THAI_TO_KHMER = "\u0e00-\u109f\u1780-\u17ff"  # also Lao, Tibetan and Burmese
WORD = re.compile(rf"[{KANA_AND_HAN}]{{1,2}}|[{THAI_TO_KHMER}]{{1,4}}|[^\s{KANA_AND_HAN}{THAI_TO_KHMER}]+")
LETTER = re.compile(r"[^\W\d_]")
SENTENCE_END = re.compile(r"[.!?。！？।؟][\"”’»」]?\Z")

type ColumnKey = str | int  # a name, or the index of a column that has none


class Row(NamedTuple):
    """One row of a table. `text_key` is the key of the text column in `cells`."""

    number: int  # of its first line or, in a binary format, of the row; from 1
    text_key: ColumnKey
    cells: Mapping[Any, Any]


class MissingColumnError(AmbiguousInputError):
    """The table does not have exactly one column with the requested name."""


def count_words(cell: str) -> int:
    """Return the approximate number of words at the start of `cell`, without numbers and punctuation."""
    return sum(bool(LETTER.search(word)) for word in WORD.findall(cell, 0, SAMPLE_CELL_LENGTH))


def ends_sentence(cell: str) -> bool:
    """Return whether `cell` ends with the final punctuation of a sentence."""
    return bool(SENTENCE_END.search(cell.rstrip()[-2:]))


def is_prose(cell: str) -> bool:
    """Return whether `cell` has `MIN_PROSE_WORD_COUNT` words, or is a shorter sentence with final punctuation."""
    word_count = count_words(cell)
    return word_count >= MIN_PROSE_WORD_COUNT or (word_count > 1 and ends_sentence(cell))


def compute_prose_fraction(cells: Sequence[str]) -> float:
    """Return the fraction of the non-empty `cells` that are prose."""
    return fmean([is_prose(cell) for cell in cells if cell.strip()] or [0])


def find_columns(names: Sequence[ColumnKey], requested: ColumnKey | None) -> list[int]:
    """Return the indices in `names` that match the `requested` name or index, by default those of text columns."""
    if isinstance(requested, int):
        return [requested] if requested < len(names) else []
    if names.count(requested or "text") == 1:
        return [names.index(requested or "text")]
    normalized_names = [str(name).strip().casefold() for name in names]
    default_candidates = ["text"] if "text" in normalized_names else TEXT_COLUMNS
    candidates = [requested.strip().casefold()] if requested else default_candidates
    return [index for index, name in enumerate(normalized_names) if name in candidates]


def require_column(names: Sequence[str], file: InputFile, location: str = "") -> int:
    """Return the index in `names` of the column to read from `file`, or raise `MissingColumnError`."""
    indices = find_columns(names, file.source.column)
    if len(indices) != 1:
        raise build_column_error(names, file, location, indices[0] if indices else None)
    return indices[0]


def build_column_error(
    names: Sequence[str], file: InputFile, location: str, suggestion: ColumnKey | None
) -> MissingColumnError:
    """Return the error for a table whose `names` do not identify the column to read. `suggestion` is the likeliest."""
    requested = file.source.column
    problem = f"there is no column {'text' if requested is None else requested!r}"
    if len(find_columns(names, requested)) > 1:
        problem = "more than one column may contain the text"
    message = file.build_error(f"{problem} among {format_names(names)}. {COLUMN_REMEDY}", location)
    return MissingColumnError(str(message), None if suggestion is None else {"column": suggestion})


def format_names(names: Sequence[ColumnKey]) -> str:
    """Return the first of the column `names`, quoted and truncated for a message."""
    return ", ".join(f"{name!r:.40}" for name in names[:20])


def sample_cells(row: Row) -> dict[ColumnKey, str]:
    """Return the start of each cell of `row` that is a string or a list of strings."""
    cells = {}
    for key, cell in row.cells.items():
        if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
            cell = " ".join(cell[:SAMPLE_CELL_LENGTH])
        if isinstance(cell, str) and (text := cell.strip()[:SAMPLE_CELL_LENGTH]):
            cells[key] = text
    return cells


def check_text_column(sample: list[dict[ColumnKey, str]], text_key: ColumnKey, file: InputFile) -> None:
    """Raise `AmbiguousInputError` if the column `text_key` is not prose in the rows of `sample`, but another is."""
    texts = [cells[text_key] for cells in sample if text_key in cells]
    if compute_prose_fraction(texts) > 0.25:
        return
    columns: dict[ColumnKey, list[str]] = defaultdict(list)
    for cells in sample:
        for key, cell in cells.items():
            columns[key].append(cell)
    word_counts = {key: fmean(map(count_words, cells)) for key, cells in columns.items()}
    text_word_count = max(word_counts.get(text_key, 0), 1)
    for key in sorted(columns, key=word_counts.__getitem__, reverse=True):
        cells_of_column = columns[key]
        is_constant = len(cells_of_column) > 10 and len(set(cells_of_column)) == 1  # such as a license notice
        is_other_prose = compute_prose_fraction(cells_of_column) >= 0.5
        is_much_longer = bool(texts) and word_counts[key] >= 3 * text_word_count
        if not is_constant and (is_much_longer or (is_other_prose and word_counts[key] >= 1.5 * text_word_count)):
            content = f"has values such as {texts[0]!r:.40}" if texts else "is empty"
            problem = f"the column {text_key!r:.40} {content}, but the column {key!r:.40} is prose"
            message = file.build_error(f"{problem}. The columns are {format_names(list(columns))}. {COLUMN_REMEDY}")
            raise AmbiguousInputError(str(message), {"column": key})
