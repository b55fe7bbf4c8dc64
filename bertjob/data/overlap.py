"""Removes the passages of the validation text from the training text."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bertjob.batch import Array
from bertjob.data.blocks import iterate_blocks, map_in_threads
from bertjob.data.ngram_hashes import SCAN_TOKEN_COUNT
from bertjob.data.passages import MAX_PASSAGE_TOKENS, MIN_PASSAGE_TOKENS, Matches, PassageIndex
from bertjob.data.spans import NO_SPANS, count_covered_tokens, merge_spans, subtract_spans
from bertjob.data.token_store import TokenStore

MAX_RARE_COUNT = 10  # a passage with more occurrences in a dataset is common
MAX_RARE_COUNT_IF_TINY = 2  # replaces it where less than MIN_REMAINING_FRACTION of a dataset would remain
MIN_REMAINING_FRACTION = 0.25
# Common passages are boilerplate, and are not cut, if the cuts would exceed one of these fractions of a dataset.
MAX_CUT_FRACTION = 0.1
MAX_REQUIRED_CUT_FRACTION = 0.5  # with `validation.path`, or where most passages are common
MAX_TWIN_FRACTION = 0.5
# A twin is a document with at least this fraction of its tokens in passages. Only its long fragments are kept.
MIN_TWIN_COVERAGE = 0.5
MIN_TWIN_FRAGMENT_TOKENS = 128
MAX_SENTENCE_REMAINDER = 64  # a cut extends to a sentence boundary within this many tokens
MAX_CACHED_MATCHES = 1 << 20
CACHE_ENTRY_OVERHEAD = 32  # in matches


class CutBlock(NamedTuple):
    """A block of training documents, and what remains of them."""

    document_indices: Array
    original_lengths: Array
    remaining_lengths: Array
    fragments: Array  # the remaining spans


class OverlapRemover:
    """Cuts the passages of `index` out of the training documents of `store`.

    `get_documents` takes a slice of the store's documents, and returns the indices and spans of those for training.
    """

    def __init__(
        self, store: TokenStore, get_documents: Callable[[slice], tuple[Array, Array]], index: PassageIndex
    ) -> None:
        self._store, self._get_documents, self._index = store, get_documents, index
        self._cached_matches: dict[tuple[int, int], Matches] = {}
        self._cache_size = 0
        self.occurrence_counts = np.zeros(len(index), np.int64)  # of each passage
        for passage_indices, counts in map_in_threads(self._count_passages, iterate_blocks(store.documents[1:])):
            self.occurrence_counts[passage_indices] += counts

    def select_passages(self, is_explicit: bool) -> tuple[Array, Array]:
        """Return whether to cut each passage, and whether it is boilerplate, which the training text keeps.

        `is_explicit` is whether the passages come from `validation.path`.
        """
        is_common = self.occurrence_counts > MAX_RARE_COUNT
        should_cut = ~(is_common & self._index.is_phrase)
        is_boilerplate = np.zeros_like(should_cut)
        if self.occurrence_counts.max(initial=0) <= MAX_RARE_COUNT_IF_TINY:
            return should_cut, is_boilerplate
        cut_fraction, twin_fraction = self._measure_loss(should_cut)
        # Boilerplate is removed from the validation text instead, which must not replace or empty that text.
        is_required = is_explicit or is_common.mean() > 0.5
        max_cut_fraction = MAX_REQUIRED_CUT_FRACTION if is_required else MAX_CUT_FRACTION
        if cut_fraction <= max_cut_fraction and twin_fraction <= MAX_TWIN_FRACTION:
            return should_cut, is_boilerplate
        # A passage that includes a part of the boilerplate repeats by chance.
        should_cut = ~self._index.find_overlapping_passages(is_common)
        if not is_explicit and 1 - sum(self._measure_loss(should_cut)) < MIN_REMAINING_FRACTION:
            is_common = self.occurrence_counts > MAX_RARE_COUNT_IF_TINY
            should_cut = ~self._index.find_overlapping_passages(is_common)
        return should_cut, is_common

    def cut_passages(self, should_cut: Array) -> Iterator[CutBlock]:
        """Yield the training documents in order, without the passages that `should_cut` marks."""
        return map_in_threads(
            lambda block: self._cut_block(block, should_cut), iterate_blocks(self._store.documents[1:])
        )

    def _measure_loss(self, should_cut: Array) -> tuple[float, float]:
        """Return the fractions of the tokens that `should_cut` removes: from parts of documents, and as twins."""
        token_count = removed_count = twin_count = 0
        for block in self.cut_passages(should_cut):
            token_count += block.original_lengths.sum()
            removed_count += block.original_lengths.sum() - block.remaining_lengths.sum()
            twin_count += block.original_lengths[block.remaining_lengths == 0].sum()
        return (removed_count - twin_count) / max(token_count, 1), twin_count / max(token_count, 1)

    def _iterate_matches(self, spans: Array) -> Iterator[Matches]:
        """Yield the matches that overlap `spans`. A match may cross documents, which another layout could join."""
        if not spans.size or not len(self._index):
            return
        scan_end = int(spans[1, -1])
        for start in range(max(int(spans[0, 0]) - MAX_PASSAGE_TOKENS, 0), scan_end, SCAN_TOKEN_COUNT):
            scan_range = start, min(start + SCAN_TOKEN_COUNT, scan_end)
            matches = self._cached_matches.get(scan_range)
            if matches is None:
                match_spans, passage_indices = self._index.find_matches(self._store, *scan_range)
                is_overlapping = count_covered_tokens(match_spans, spans) > 0
                matches = Matches(match_spans[:, is_overlapping], passage_indices[is_overlapping])
                if self._cache_size < MAX_CACHED_MATCHES:
                    self._cache_size += len(matches.passage_indices) + CACHE_ENTRY_OVERHEAD
                    self._cached_matches[scan_range] = matches
            yield matches

    def _count_passages(self, block: slice) -> tuple[Array, Array]:
        """Return the indices of the passages that start in the training documents of `block`, and their counts."""
        _, spans = self._get_documents(block)
        counts = np.zeros(len(self._index), np.int64)
        for (starts, _), passage_indices in self._iterate_matches(spans):
            np.add.at(counts, passage_indices, count_covered_tokens(np.stack([starts, starts + 1]), spans))
        return np.flatnonzero(counts), counts[counts > 0]

    def _cut_block(self, block: slice, should_cut: Array) -> CutBlock:
        document_indices, spans = self._get_documents(block)
        lengths = spans[1] - spans[0]
        batches = [merge_spans(found[:, should_cut[indices]]) for found, indices in self._iterate_matches(spans)]
        overlap = merge_spans(np.concatenate([NO_SPANS, *batches], 1))
        if not overlap.size:
            return CutBlock(document_indices, lengths, lengths, spans)
        covered_counts = count_covered_tokens(spans, overlap)
        if self._store.is_pretokenized:
            is_kept = covered_counts == 0
            return CutBlock(document_indices, lengths, lengths * is_kept, spans[:, is_kept])
        fragments, owners = subtract_spans(spans, align_cuts(self._store, overlap))
        fragment_lengths = fragments[1] - fragments[0]
        is_twin = covered_counts >= MIN_TWIN_COVERAGE * lengths
        min_lengths = np.where(is_twin, MIN_TWIN_FRAGMENT_TOKENS, np.minimum(lengths, MIN_PASSAGE_TOKENS))
        is_kept = fragment_lengths >= min_lengths[owners]
        remaining_lengths = np.bincount(owners, fragment_lengths * is_kept, len(lengths)).astype(np.int64)
        return CutBlock(document_indices, lengths, remaining_lengths, fragments[:, is_kept])


def align_cuts(store: TokenStore, cuts: Array) -> Array:
    """Return the merged `cuts`, with each edge moved to a sentence boundary of `store` if one is near.

    A cut takes the sentences that it overlaps, except one of which it has too few tokens to be more than chance.
    """
    starts, ends = cuts
    first_sentences = np.searchsorted(store.sentences, starts, "right") - 1
    last_sentences = np.searchsorted(store.sentences, ends) - 1
    outer_starts, inner_starts = store.sentences[first_sentences], store.sentences[first_sentences + 1]
    inner_ends, outer_ends = store.sentences[last_sentences], store.sentences[last_sentences + 1]
    can_shrink = ends - starts >= 2 * MIN_PASSAGE_TOKENS
    aligned_starts = np.select(
        [
            can_shrink & (outer_starts < starts) & (inner_starts - starts < MIN_PASSAGE_TOKENS),
            starts - outer_starts <= MAX_SENTENCE_REMAINDER,
        ],
        [inner_starts, outer_starts],
        starts,
    )
    aligned_ends = np.select(
        [
            can_shrink & (ends < outer_ends) & (ends - inner_ends < MIN_PASSAGE_TOKENS),
            outer_ends - ends <= MAX_SENTENCE_REMAINDER,
        ],
        [inner_ends, outer_ends],
        ends,
    )
    return merge_spans(np.stack([aligned_starts, aligned_ends]))
