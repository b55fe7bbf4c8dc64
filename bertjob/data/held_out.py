"""Selects the text that is held out of training, and the part of it that may be scored.

What a document holds out depends on that document alone, so other files cannot move it from training to validation.
Only a dataset in which that rule yields too few documents needs a fallback that depends on the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertjob.batch import Array
from bertjob.data.blocks import MAX_BLOCK_DOCUMENTS
from bertjob.data.spans import NO_SPANS, get_document_spans
from bertjob.data.token_store import TokenStore

# A document is reserved if its hash is in this lowest fraction. A long one holds out this fraction, at its end.
VALIDATION_FRACTION = 0.02
RESERVED_HASH_LIMIT = np.uint64(VALIDATION_FRACTION * 2**64)
MAX_RESERVED_DOCUMENT_TOKENS = 1 << 16
MAX_VALIDATION_BUDGET = 200_000  # scored tokens of one dataset
MAX_HELD_OUT_FRACTION = 0.4  # of a dataset's tokens
NO_HASHES = np.zeros(0, np.uint64)


class _Candidates(NamedTuple):
    """Distinct documents of a store, in hash order."""

    hashes: Array
    document_indices: Array
    copy_counts: Array


@dataclass(frozen=True)
class HeldOutText:
    """What `store` holds out. Its `spans` are the part that may be scored, which training text must not overlap."""

    store: TokenStore
    spans: Array  # in hash order
    hashes: Array  # of the complete documents among `spans`
    is_preferred: Array  # whether each of `spans` is a short, complete document without copies
    min_span_count: int
    exempt_hashes: Array  # of reserved documents that are too large a part of the store to hold out
    tail_hashes: Array  # of a document that holds out its end although it is not long

    def find_reserved(self, documents: slice) -> Array:
        """Return whether each of the store's `documents` is held out completely because of its hash."""
        hashes = self.store.hashes[documents]
        is_reserved = _is_reserved(hashes, get_document_spans(self.store, documents))
        return is_reserved & ~np.isin(hashes, self.exempt_hashes)

    def find_training_spans(self, documents: slice) -> Array:
        """Return the spans of the store's `documents`, without their held-out ends."""
        spans = get_document_spans(self.store, documents)
        has_tail = _is_long(spans) | np.isin(self.store.hashes[documents], self.tail_hashes)
        spans[1, has_tail] = _find_tail_starts(self.store, spans[:, has_tail])
        return spans

    def select_scored_spans(self, has_twin: Array) -> Array:
        """Return the sorted `spans` to score. `has_twin` is whether the corpus has a near-duplicate of each.

        Those are avoided, since a run on an earlier version of the corpus may have trained on the near-duplicate.
        """
        lengths, budget = self.spans[1] - self.spans[0], _compute_validation_budget(self.store)
        for is_eligible in (self.is_preferred & ~has_twin, ~has_twin, np.ones_like(has_twin)):
            if is_eligible.sum() >= self.min_span_count and lengths[is_eligible].sum() >= lengths.sum() / 10:
                break
        span_count = max(int(np.searchsorted(lengths[is_eligible].cumsum(), budget)) + 1, self.min_span_count)
        return np.sort(self.spans[:, is_eligible][:, :span_count])


def select_held_out_text(store: TokenStore) -> HeldOutText:
    """Return the validation text of `store`, for a job without `validation.path`."""
    # Random pairs need two documents, and a corpus of ten is large enough to hold out two.
    min_span_count = 2 if len(store.hashes) >= 10 else 1
    max_total_cost = MAX_HELD_OUT_FRACTION * len(store.tokens)
    candidates = _collect_lowest_hashes(
        store, lambda hashes, spans: _is_reserved(hashes, spans) | _is_long(spans), MAX_VALIDATION_BUDGET
    )
    reserved_count = len(candidates.hashes)
    is_selected = _is_affordable(store, candidates, max_total_cost)
    if is_selected.sum() < min_span_count:
        # The next lowest hashes: an added file can only displace them with its own documents.
        others = _collect_lowest_hashes(
            store, lambda hashes, spans: ~_is_reserved(hashes, spans) & ~_is_long(spans), MAX_VALIDATION_BUDGET
        )
        candidates = _Candidates(*map(np.concatenate, zip(candidates, others, strict=True)))
        is_selected = _is_affordable(store, candidates, max_total_cost)
        is_selected &= is_selected.cumsum() <= min_span_count
    exempt_hashes = candidates.hashes[:reserved_count][~is_selected[:reserved_count]]

    hashes, document_indices, copy_counts = (array[is_selected] for array in candidates)
    spans = get_document_spans(store, document_indices)
    is_complete = ~_is_long(spans)
    spans = _get_held_out_spans(store, spans)
    budget, tail_hashes = _compute_validation_budget(store), NO_HASHES
    is_preferred = is_complete & (copy_counts == 1) & (spans[1] - spans[0] <= budget / 2)
    if not spans.size and not store.is_pretokenized:
        spans, tail_hashes = _select_longest_tail(store)
        is_preferred = np.zeros(spans.shape[1], bool)
    return HeldOutText(store, spans, hashes[is_complete], is_preferred, min_span_count, exempt_hashes, tail_hashes)


def select_explicit_spans(store: TokenStore, max_token_count: int) -> Array:
    """Return the sorted spans to score of a validation `store`: all, or about `max_token_count` tokens by hash."""
    if len(store.tokens) <= max_token_count:
        return get_document_spans(store, slice(None))
    candidates = _collect_lowest_hashes(
        store, lambda hashes, _: np.ones(len(hashes), bool), max_token_count, holds_out_tails=False
    )
    starts, ends = get_document_spans(store, candidates.document_indices)
    remaining_counts = max_token_count - (ends - starts).cumsum() + (ends - starts)
    if not store.is_pretokenized:
        ends = np.minimum(ends, starts + remaining_counts)
    return np.sort(np.stack([starts, ends])[:, remaining_counts > 0])


def _is_long(spans: Array) -> Array:
    return spans[1] - spans[0] > MAX_RESERVED_DOCUMENT_TOKENS


def _is_reserved(hashes: Array, spans: Array) -> Array:
    return (hashes < RESERVED_HASH_LIMIT) & ~_is_long(spans)


def _compute_validation_budget(store: TokenStore) -> float:
    return min(VALIDATION_FRACTION * len(store.tokens), MAX_VALIDATION_BUDGET)


def _collect_lowest_hashes(
    store: TokenStore,
    is_eligible: Callable[[Array, Array], Array],
    max_token_count: int,
    holds_out_tails: bool = True,
) -> _Candidates:
    """Return the documents of `store` with the lowest hashes, until they exceed `max_token_count` tokens.

    `is_eligible` filters them by their hashes and spans. If `holds_out_tails`, only the end of a long one counts.
    """
    kept = _Candidates(NO_HASHES, np.zeros(0, np.int64), np.zeros(0, np.int64))
    max_hash = np.uint64(2**64 - 1)
    for first_index in range(0, len(store.hashes), MAX_BLOCK_DOCUMENTS):
        block = slice(first_index, first_index + MAX_BLOCK_DOCUMENTS)
        hashes = store.hashes[block]
        indices = np.flatnonzero(is_eligible(hashes, get_document_spans(store, block)) & (hashes <= max_hash))
        hashes, firsts, inverse = np.unique(np.append(kept.hashes, hashes[indices]), True, True)
        copy_counts = np.bincount(inverse, np.append(kept.copy_counts, np.ones_like(indices))).astype(np.int64)
        document_indices = np.append(kept.document_indices, first_index + indices)[firsts]
        spans = get_document_spans(store, document_indices)
        starts, ends = _get_held_out_spans(store, spans) if holds_out_tails else spans
        count = int(np.searchsorted((ends - starts).cumsum(), max_token_count, "right")) + 1
        kept = _Candidates(hashes[:count], document_indices[:count], copy_counts[:count])
        if count <= len(hashes):
            max_hash = hashes[count - 1]
    return kept


def _is_affordable(store: TokenStore, candidates: _Candidates, max_total_cost: float) -> Array:
    """Return which `candidates` can be held out, in their order, for up to `max_total_cost` tokens with the copies."""
    starts, ends = _get_held_out_spans(store, get_document_spans(store, candidates.document_indices))
    costs = (ends - starts) * candidates.copy_counts
    is_affordable = costs <= max_total_cost
    return is_affordable & ((costs * is_affordable).cumsum() <= max_total_cost)


def _get_held_out_spans(store: TokenStore, document_spans: Array) -> Array:
    """Return `document_spans`, with each long document reduced to its end."""
    spans, is_long = document_spans.copy(), _is_long(document_spans)
    spans[0, is_long] = _find_tail_starts(store, spans[:, is_long])
    return spans


def _find_tail_starts(store: TokenStore, document_spans: Array) -> Array:
    """Return the offset of the held-out end of each of `document_spans`, at a sentence start if one is near."""
    starts, ends = document_spans
    lengths = ends - starts
    tail_lengths = np.clip((VALIDATION_FRACTION * lengths).astype(np.int64), 2, MAX_VALIDATION_BUDGET)
    tail_starts = ends - np.minimum(tail_lengths, lengths // 2)
    sentence_starts = store.sentences[np.searchsorted(store.sentences, tail_starts, "right") - 1]
    is_near = ends - sentence_starts < np.minimum(lengths / 4, 2 * MAX_VALIDATION_BUDGET)
    return np.where(is_near, sentence_starts, tail_starts)


def _select_longest_tail(store: TokenStore) -> tuple[Array, Array]:
    """Return the span of the end of the longest document of `store`, if it can be divided, and its hash."""
    index = np.diff(store.documents).argmax(keepdims=True)
    spans = get_document_spans(store, index)
    spans[0] = _find_tail_starts(store, spans)
    return (spans, store.hashes[index]) if spans[0] < spans[1] else (NO_SPANS, NO_HASHES)
