"""Detects and reads CoNLL files, which have a word and its tags on each line and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from bertjob.data.readers.input_files import InputFile
from bertjob.data.readers.text import Paragraphs, peek_sample

DETECTION_LINE_COUNT = 1000
MAX_SENTENCE_WORD_COUNT = 10_000  # a longer sentence is split, to bound memory
MIN_MATCHING_FRACTION = 0.9
MIN_DEPENDENCY_FIELD_COUNT = 8
INDEX_COLUMNS = (0, 2)  # CoNLL-2012 starts each line with a document id and a part number
DOCUMENT_START = re.compile(r"-DOCSTART-|#\s*newdoc\b|#begin document")
COMMENT = re.compile(r"#(?:\s*[\w. \[\]-]+=(?:\s|\S*$)|end document)")
WORD_INDEX = re.compile(r"(\d{1,9})(?:-(\d{1,9})|(\.\d+))?")  # CoNLL-U adds multiword ranges and empty nodes
SPAN_TAG = re.compile(r"[Oo]|[BIESLUM][-_][^\W\d]\S*|[BI]")
PART_OF_SPEECH_TAG = re.compile(r"[^a-z\d\s]{1,8}")
NOUN_TAGS = {"NN", "NNS", "NNP", "NOUN", "PROPN"}


class ConllColumns(NamedTuple):
    """Where the lines of a file have their words."""

    separator: str | None  # None for any whitespace
    word_column: int
    is_indexed: bool  # the field before the word is its index in the sentence


def is_conll(lines: list[str], has_conll_suffix: bool) -> bool:
    """Return whether `lines` have equally many fields, with a word and, unless `has_conll_suffix`, a known tag."""
    lines = lines[:DETECTION_LINE_COUNT]
    if len(lines) < 2:
        return False
    columns = _detect_columns(lines)
    rows = _split_word_lines(lines, columns.separator)
    if len(rows) < 2:
        return False
    [(field_count, row_count)] = Counter(map(len, rows)).most_common(1)
    if field_count <= columns.word_column or row_count < MIN_MATCHING_FRACTION * len(rows):
        return False
    tag_columns = list(zip(*(row for row in rows if len(row) == field_count), strict=True))
    words = tag_columns.pop(columns.word_column)
    if not _is_mostly([" " not in word for word in words]):
        return False
    if has_conll_suffix:
        return True
    if columns.is_indexed and field_count >= MIN_DEPENDENCY_FIELD_COUNT and any("_" in tags for tags in tag_columns):
        return True
    has_sentences = "." in words or any(not line.strip() for line in lines[1:-1])
    return any(_is_tag_column(tags, has_sentences) for tags in tag_columns)


def _is_mostly(conditions: list[bool]) -> bool:
    return sum(conditions) >= MIN_MATCHING_FRACTION * len(conditions) > 0


def _is_tag_column(tags: tuple[str, ...], has_sentences: bool) -> bool:
    """Return whether `tags` are span tags or parts of speech. Without `has_sentences`, the latter are a lexicon."""
    if _is_mostly([bool(SPAN_TAG.fullmatch(tag)) for tag in tags]):
        return any(len(tag) > 2 for tag in tags) or (has_sentences and "O" in tags) or tags.count("O") > 50
    return (
        has_sentences
        and not NOUN_TAGS.isdisjoint(tags)
        and _is_mostly([bool(PART_OF_SPEECH_TAG.fullmatch(tag)) for tag in tags])
    )


def _is_comment(line: str, separator: str | None) -> bool:
    """Return whether `line` is a comment. A word may also start with `#`, but it has tags."""
    if not line.startswith("#"):
        return False
    return separator not in line or line.startswith("# ") if separator else bool(COMMENT.match(line))


def _split_word_lines(lines: Iterable[str], separator: str | None) -> list[list[str]]:
    return [
        line.strip().split(separator)
        for line in lines
        if line.strip() and not _is_comment(line, separator) and not DOCUMENT_START.match(line)
    ]


def _detect_columns(lines: list[str]) -> ConllColumns:
    word_lines = [line for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    separator = "\t" if _is_mostly(["\t" in line.strip() for line in word_lines]) else None
    rows = [line.strip().split(separator, 8) for line in word_lines]
    for index_column in INDEX_COLUMNS:
        if _is_mostly(
            [len(row) > 2 * index_column + 2 and bool(WORD_INDEX.fullmatch(row[index_column])) for row in rows]
        ):
            return ConllColumns(separator, index_column + 1, is_indexed=True)
    has_tag_first = _is_mostly([len(row) == 2 and bool(SPAN_TAG.fullmatch(row[0])) for row in rows])
    return ConllColumns(separator, int(has_tag_first), is_indexed=False)


def read_conll(file: InputFile) -> Paragraphs:
    """Yield each sentence of `file`. A document ends at a marker, unless `layout` is configured."""
    layout = file.source.layout
    file.layout = "" if layout == "auto" else layout
    sample, lines = peek_sample(line for _, line in file.read_lines())
    for sentence in _parse_sentences(lines, _detect_columns(sample[:DETECTION_LINE_COUNT])):
        if sentence is not None or layout != "file":
            yield sentence
        if sentence is not None and layout in ("line", "blank_lines"):
            yield None
    yield None


def _parse_sentences(lines: Iterator[str], columns: ConllColumns) -> Paragraphs:
    """Yield the text of each sentence in `lines`, and None at each document marker."""
    words: list[str] = []  # each with the space that follows it
    range_end = -1  # the last index of the current multiword token, whose parts are not in the text
    for line in chain(lines, [""]):
        is_document_start = DOCUMENT_START.match(line)
        is_sentence_end = is_document_start or not line.strip()
        if words and (is_sentence_end or len(words) >= MAX_SENTENCE_WORD_COUNT):
            yield "".join(words).rstrip()
            words, range_end = [], -1
        if is_document_start:
            yield None
        if is_sentence_end or _is_comment(line, columns.separator):
            continue
        fields = line.rstrip("\n").split(columns.separator, 16)
        if len(fields) <= columns.word_column:
            continue
        if columns.is_indexed:
            index = WORD_INDEX.fullmatch(fields[columns.word_column - 1])
            if not index or index[3] or int(index[1]) <= range_end:
                continue
            range_end = int(index[2] or -1)
        words.append(fields[columns.word_column] + ("" if "SpaceAfter=No" in fields[-1] else " "))
