"""Spans of a token store: set operations, and the file that lists those of a split.

An array of spans has the shape [2, spans]: the start offsets, then the exclusive end offsets.
"""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bertjob.batch import Array
from bertjob.data.token_store import TokenStore

NO_SPANS = np.zeros((2, 0), np.int64)


def get_document_spans(store: TokenStore, documents: slice | Array) -> Array:
    """Return the spans of the `documents` of `store`, which are a slice or indices."""
    return np.stack([store.documents[:-1][documents], store.documents[1:][documents]])


def merge_spans(spans: Array) -> Array:
    """Return the union of `spans`, as sorted spans that do not touch."""
    if not spans.size:
        return NO_SPANS
    starts, ends = spans[:, spans[0].argsort(kind="stable")]
    ends = np.maximum.accumulate(ends)
    has_gap = starts[1:] > ends[:-1]
    return np.stack([starts[np.append(True, has_gap)], ends[np.append(has_gap, True)]])


def count_covered_tokens(spans: Array, cover: Array) -> Array:
    """Return how many tokens of each of `spans` are in `cover`, whose spans are sorted and disjoint."""
    indices = np.searchsorted(cover[0], spans)
    cumulative_lengths = np.append(0, (cover[1] - cover[0]).cumsum())
    counts_before = cumulative_lengths[indices] - np.maximum(np.append(0, cover[1])[indices] - spans, 0)
    return counts_before[1] - counts_before[0]


def subtract_spans(spans: Array, cuts: Array) -> tuple[Array, Array]:
    """Return the fragments of `spans` outside `cuts`, and the index in `spans` of each. Both are sorted, disjoint."""
    gap_starts, gap_ends = np.append(0, cuts[1]), np.append(cuts[0], np.iinfo(np.int64).max)
    first_gaps = np.searchsorted(gap_ends, spans[0], "right")
    gap_counts = np.searchsorted(gap_starts, spans[1]) - first_gaps
    span_indices = np.arange(spans.shape[1]).repeat(gap_counts)
    gaps = np.arange(len(span_indices)) + (first_gaps - gap_counts.cumsum() + gap_counts)[span_indices]
    starts, ends = spans[:, span_indices]
    return np.stack([np.maximum(starts, gap_starts[gaps]), np.minimum(ends, gap_ends[gaps])]), span_indices


def write_spans(blocks: Iterable[Array], path: Path) -> None:
    """Write the spans in `blocks` to `path`, in the layout of `DatasetSplit.spans`."""
    with ExitStack() as stack:
        row_files = [stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in range(3)]
        span_count = concatenated_length = 0
        for starts, ends in blocks:
            lengths = ends - starts + 1
            for row_file, row in zip(row_files, (starts, ends, concatenated_length + lengths.cumsum()), strict=True):
                row_file.write(row.astype("<i8").tobytes())
            span_count += len(starts)
            concatenated_length += int(lengths.sum())
        with path.open("wb") as file:
            header = {"descr": "<i8", "fortran_order": False, "shape": (3, span_count)}
            np.lib.format.write_array_header_1_0(file, header)
            for row_file in row_files:
                row_file.seek(0)
                shutil.copyfileobj(row_file, file)


class SpanCounter:
    """Accumulates the statistics of a split of `store`."""

    def __init__(self, store: TokenStore) -> None:
        self._sentence_starts = store.sentences
        self._length_counts: Counter[int] = Counter()
        self.sentence_count = self.token_count = 0

    def add_spans(self, spans: Array) -> None:
        """Count the tokens of `spans`, and the sentences that start in them."""
        first_sentences, sentence_ends = np.searchsorted(self._sentence_starts, spans)
        self.sentence_count += int((sentence_ends - first_sentences).sum())
        self.token_count += int((spans[1] - spans[0]).sum())

    def add_documents(self, lengths: Array) -> None:
        """Count documents with the token counts `lengths`."""
        distinct_lengths, counts = np.unique(lengths, return_counts=True)
        self._length_counts.update(dict(zip(distinct_lengths.tolist(), counts.tolist(), strict=True)))

    def build_statistics(self) -> dict[str, Any]:
        """Return the counts, and the minimum, median and maximum document length."""
        document_count = self._length_counts.total()
        lengths, counts = np.array(sorted(self._length_counts.items()) or [(0, 1)]).T
        middle_lengths = lengths[
            np.searchsorted(counts.cumsum(), [(document_count - 1) // 2, document_count // 2], "right")
        ]
        return {
            "documents": document_count,
            "sentences": self.sentence_count,
            "tokens": self.token_count,
            "document_lengths": [int(lengths[0]), int(middle_lengths.mean()), int(lengths[-1])],
        }
