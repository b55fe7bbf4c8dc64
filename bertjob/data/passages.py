"""An index of the passages of the validation text, which finds them at any offset of any token store."""

from typing import NamedTuple

import numpy as np

from bertjob.batch import Array
from bertjob.data.ngram_hashes import RollingHasher
from bertjob.data.spans import count_covered_tokens, merge_spans
from bertjob.data.token_store import TokenStore

# A punctuation mark or a Chinese character counts as a word.
PASSAGE_WORD_COUNT = 13
MAX_PHRASE_WORD_COUNT = 7
MIN_PASSAGE_TOKENS = 5
MAX_PASSAGE_TOKENS = MIN_PASSAGE_TOKENS + 31  # each length is one bit of a uint32


class Matches(NamedTuple):
    """Occurrences of passages in a token store."""

    spans: Array
    passage_indices: Array


class PassageIndex:
    """The distinct passages in `sources`, each of which is a store and spans of it.

    A passage is a run of `PASSAGE_WORD_COUNT` words or `MAX_PASSAGE_TOKENS` tokens, or a shorter sentence or document.
    In a short document it is half of the words, so that changing one word leaves a passage intact. `is_continuation`
    is whether each token id continues a word.
    """

    def __init__(self, sources: list[tuple[TokenStore, Array]], is_continuation: Array) -> None:
        self._occurrences, anchor_arrays, hash_arrays, phrase_arrays = [], [], [], []
        for store, spans in sources:
            lengths = spans[1] - spans[0]
            offsets = np.arange(lengths.sum()) + (spans[1] - lengths.cumsum()).repeat(lengths)
            tokens = store.tokens[offsets]
            is_sentence_start = store.sentences[np.searchsorted(store.sentences, offsets)] == offsets
            starts, ends, is_phrase = _list_passages(lengths, is_sentence_start, ~is_continuation[tokens])
            hasher = RollingHasher(tokens)
            anchor_arrays.append(hasher.hash_ranges(starts, starts + MIN_PASSAGE_TOKENS))
            hash_arrays.append(hasher.hash_ranges(starts, ends))
            phrase_arrays.append(is_phrase)
            self._occurrences.append(np.stack([offsets[starts], offsets[ends - 1] + 1]))
        self._hashes, firsts, passage_indices = np.unique(np.concatenate(hash_arrays), True, True)
        self._passage_indices = np.split(
            passage_indices, np.cumsum([len(hashes) for hashes in hash_arrays[:-1]], dtype=int)
        )
        self.is_phrase = np.concatenate(phrase_arrays)[firsts]  # whether it has at most MAX_PHRASE_WORD_COUNT words

        # Two prefilters: the lengths of the passages by the hash of their first tokens, and a bitmap of their hashes.
        bit_count = min(max(len(self).bit_length() + 3, 16), 24)
        self._shift = np.uint64(64 - bit_count)
        self._length_masks, self._bitmap = np.zeros(1 << bit_count, np.uint32), np.zeros(1 << bit_count, bool)
        for anchors, (starts, ends) in zip(anchor_arrays, self._occurrences, strict=True):
            length_bits = (1 << (ends - starts - MIN_PASSAGE_TOKENS)).astype(np.uint32)
            np.bitwise_or.at(self._length_masks, self._get_slots(anchors), length_bits)
        self._has_anchor = self._length_masks > 0
        self._bitmap[self._get_slots(self._hashes)] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def _get_slots(self, hashes: Array) -> Array:
        return (hashes >> self._shift).view(np.int64)

    def find_matches(self, store: TokenStore, start: int, end: int) -> Matches:
        """Return the occurrences of passages that start in `store` between the offsets `start` and `end`."""
        tokens = store.tokens[start : end + MAX_PASSAGE_TOKENS]
        hasher = RollingHasher(tokens)
        slots = self._get_slots(hasher.hash_ngrams(MIN_PASSAGE_TOKENS)[: end - start])
        starts = np.flatnonzero(self._has_anchor.take(slots))
        length_masks = self._length_masks.take(slots[starts])
        batches = [np.zeros((2, 0), np.int64)]
        while len(starts):  # once for each set bit
            other_masks = length_masks & (length_masks - 1)
            lengths = MIN_PASSAGE_TOKENS + np.bitwise_count((length_masks ^ other_masks) - 1)
            ends = np.minimum(starts + lengths, len(tokens))
            hits = np.flatnonzero(self._bitmap.take(self._get_slots(hasher.hash_ranges(starts, ends))))
            hits = hits[ends[hits] - starts[hits] == lengths[hits]]
            batches.append(np.stack([starts[hits], ends[hits]]))
            remaining = np.flatnonzero(other_masks > 0)
            starts, length_masks = starts[remaining], other_masks[remaining]
        spans = np.concatenate(batches, 1)
        hashes = hasher.hash_ranges(*spans)
        passage_indices = np.searchsorted(self._hashes, hashes)
        is_match = self._hashes.take(passage_indices, mode="clip") == hashes
        return Matches(start + spans[:, is_match], passage_indices[is_match])

    def locate_passages(self, source_index: int, is_selected: Array) -> Array:
        """Return the merged spans of the passages that `is_selected` marks, in the source at `source_index`."""
        return merge_spans(self._occurrences[source_index][:, is_selected[self._passage_indices[source_index]]])

    def find_overlapping_passages(self, is_selected: Array) -> Array:
        """Return whether each passage shares a token of the validation text with one that `is_selected` marks."""
        is_overlapping = np.zeros(len(self), bool)
        for source_index, spans in enumerate(self._occurrences):
            covered_counts = count_covered_tokens(spans, self.locate_passages(source_index, is_selected))
            is_overlapping[self._passage_indices[source_index][covered_counts > 0]] = True
        return is_overlapping


def _list_passages(lengths: Array, is_sentence_start: Array, is_word_start: Array) -> tuple[Array, Array, Array]:
    """Return the start and end of each passage of concatenated documents with `lengths`, and whether it is a phrase.

    `is_sentence_start` and `is_word_start` have an element for each token.
    """
    token_count, document_ends = len(is_word_start), lengths.cumsum()
    document_starts = document_ends - lengths
    is_word_start[document_starts] = is_sentence_start[document_starts] = True
    word_indices = is_word_start.cumsum() - 1
    word_starts = np.append(np.flatnonzero(is_word_start), [token_count, token_count + MAX_PASSAGE_TOKENS])

    document_word_counts = word_indices[document_ends - 1] - word_indices[document_starts] + 1
    word_counts = np.clip(document_word_counts // 2, MAX_PHRASE_WORD_COUNT + 1, PASSAGE_WORD_COUNT)
    ends = word_starts.take(word_indices + word_counts.repeat(lengths), mode="clip")
    np.minimum(ends, np.arange(token_count) + MAX_PASSAGE_TOKENS, out=ends)
    run_starts = np.flatnonzero(ends <= document_ends.repeat(lengths))

    boundaries = np.append(np.flatnonzero(is_sentence_start), token_count)
    unit_starts, unit_ends = np.append(boundaries[:-1], document_starts), np.append(boundaries[1:], document_ends)
    is_short = (unit_ends - unit_starts >= MIN_PASSAGE_TOKENS) & (unit_ends - unit_starts <= MAX_PASSAGE_TOKENS)
    unit_starts, unit_ends = unit_starts[is_short], unit_ends[is_short]
    is_phrase = word_indices[unit_ends - 1] - word_indices[unit_starts] < MAX_PHRASE_WORD_COUNT
    return (
        np.append(run_starts, unit_starts),
        np.append(ends[run_starts], unit_ends),
        np.append(np.zeros(len(run_starts), bool), is_phrase),
    )
