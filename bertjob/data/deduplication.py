"""Finds the documents that repeat an earlier one: exactly, by hash, or nearly, by MinHash with banding.

Documents are numbered consecutively through all stores. Per-document data is in scratch files, not in memory.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from bertjob.batch import Array
from bertjob.data.blocks import MAX_BLOCK_DOCUMENTS, create_scratch_array, iterate_blocks, map_in_threads
from bertjob.data.ngram_hashes import SCAN_TOKEN_COUNT, RollingHasher
from bertjob.data.rng import create_key, fold_in
from bertjob.data.spans import get_document_spans
from bertjob.data.token_store import TokenStore
from bertjob.logging_utils import track_progress

PARTITION_KEY_COUNT = 1 << 19
MAX_PARTITION_COUNT = 256  # each is an open file
MIN_SIMILARITY = 0.7  # the Jaccard similarity of two near-duplicates' shingles
SHINGLE_WORD_COUNT = 5
MAX_SHINGLE_TOKENS = 16
WORD_LENGTH_SAMPLE_TOKENS = 1 << 20
# Two documents share a band with a probability of 92% at MIN_SIMILARITY, and of 99.8% at a similarity of 0.8.
BAND_COUNT, BAND_LENGTH = 20, 6
MULTIPLIERS = fold_in(create_key("minhash"), np.arange(BAND_COUNT * BAND_LENGTH)).astype(np.uint32) | np.uint32(1)


def mark_exact_duplicates(stores: list[TokenStore], is_dropped: Array, scratch_directory: Path) -> int:
    """Set `is_dropped` for each document of `stores` that equals an earlier one, and return their number.

    Documents for which it is already set are ignored.
    """

    def iterate_hashes() -> Iterator[tuple[Array, Array]]:
        first_index = 0
        for store in stores:
            for indices in _iterate_kept_indices(is_dropped[first_index : first_index + len(store.hashes)]):
                yield store.hashes[indices], first_index + indices
            first_index += len(store.hashes)

    duplicate_count = 0
    for indices, _ in _iterate_repeats(iterate_hashes(), len(is_dropped), scratch_directory):
        is_dropped[indices] = True
        duplicate_count += len(indices)
    return duplicate_count


def mark_near_duplicates(
    stores: list[TokenStore], is_continuation: Array, is_dropped: Array, scratch_directory: Path
) -> None:
    """Set `is_dropped` for each document of `stores` that has `MIN_SIMILARITY` with an earlier one.

    Documents for which it is already set are ignored. `is_continuation` is whether each token id continues a word.
    """
    word_start_fraction = np.mean(
        [1 - is_continuation[store.tokens[:WORD_LENGTH_SAMPLE_TOKENS]].mean() for store in stores]
    )
    shingle_length = round(SHINGLE_WORD_COUNT / max(word_start_fraction, SHINGLE_WORD_COUNT / MAX_SHINGLE_TOKENS))
    signatures = create_scratch_array(scratch_directory, (BAND_COUNT, len(is_dropped), BAND_LENGTH), np.uint8)
    first_index = 0
    with track_progress("Finding near-duplicates", len(is_dropped)) as advance_progress:
        for store in stores:
            blocks = iterate_blocks(store.documents[1:], SCAN_TOKEN_COUNT)
            for batch in map_in_threads(partial(_compute_signatures, store, shingle_length), blocks):
                signatures[:, first_index : first_index + batch.shape[1]] = batch
                first_index += batch.shape[1]
                advance_progress(batch.shape[1])

    # Kept apart until the end, so that the result does not depend on the order in which matches are found.
    is_duplicate = create_scratch_array(scratch_directory, len(is_dropped), bool)
    for band in signatures:
        keys = ((_hash_rows(band[indices]), indices) for indices in _iterate_kept_indices(is_dropped))
        for indices, earlier_indices in _iterate_repeats(keys, len(is_dropped), scratch_directory):
            is_new = ~is_duplicate[indices]
            indices, earlier_indices = indices[is_new], earlier_indices[is_new]
            agreements = (signatures[:, indices] == signatures[:, earlier_indices]).sum((0, 2))
            is_duplicate[indices[agreements >= MIN_SIMILARITY * len(MULTIPLIERS)]] = True
    is_dropped |= is_duplicate


def _iterate_kept_indices(is_dropped: Array) -> Iterator[Array]:
    for first_index in range(0, len(is_dropped), MAX_BLOCK_DOCUMENTS):
        yield first_index + np.flatnonzero(~is_dropped[first_index : first_index + MAX_BLOCK_DOCUMENTS])


def _hash_rows(rows: Array) -> Array:
    """Return a distinct, uniformly distributed uint64 for each distinct row of `BAND_LENGTH` bytes in `rows`."""
    padded_rows = np.zeros((len(rows), 8), np.uint8)
    padded_rows[:, :BAND_LENGTH] = rows
    return fold_in(padded_rows.view("<u8")[:, 0], 0)


def _compute_signatures(store: TokenStore, shingle_length: int, block: slice) -> Array:
    """Return [BAND_COUNT, documents, BAND_LENGTH]: one byte of each MinHash of the documents of `store` in `block`."""
    starts, ends = get_document_spans(store, block)
    # The last shingle of a document ends with it. A document that is shorter than a shingle is its only one.
    shingle_counts = np.maximum(ends - starts - shingle_length + 1, 1)
    minima = np.full((len(MULTIPLIERS), len(starts)), np.iinfo(np.uint32).max, np.uint32)
    # Only a block of a single document takes more than one iteration.
    for skipped_count in range(0, int(shingle_counts.max()), SCAN_TOKEN_COUNT):
        counts = np.minimum(shingle_counts - skipped_count, SCAN_TOKEN_COUNT)
        first_shingles, scan_start = counts.cumsum() - counts, starts[0] + skipped_count
        offsets = np.arange(counts.sum()) + (starts - starts[0] - first_shingles).repeat(counts)
        hasher = RollingHasher(store.tokens[scan_start : scan_start + SCAN_TOKEN_COUNT + shingle_length])
        hashes = hasher.hash_ranges(offsets, np.minimum(offsets + shingle_length, (ends - scan_start).repeat(counts)))
        shingles = fold_in(hashes, 0).astype(np.uint32)
        for row, multiplier in zip(minima, MULTIPLIERS, strict=True):
            np.minimum(row, np.minimum.reduceat(shingles * multiplier, first_shingles), out=row)
    signatures = (minima * MULTIPLIERS[0] >> 24).astype(np.uint8)
    return signatures.reshape(BAND_COUNT, BAND_LENGTH, -1).transpose(0, 2, 1)


def _iterate_repeats(
    blocks: Iterable[tuple[Array, Array]], max_key_count: int, scratch_directory: Path
) -> Iterator[tuple[Array, Array]]:
    """Yield batches of the indices whose key an earlier index has, and of such an earlier index for each.

    `blocks` yields uniformly distributed keys and their ascending indices, up to `max_key_count` in total. They are
    partitioned by key into files in `scratch_directory`, so that only one partition is in memory.
    """
    partition_count = min(1 + max_key_count // PARTITION_KEY_COUNT, MAX_PARTITION_COUNT)
    partition_limits = np.array([index * 2**64 // partition_count for index in range(1, partition_count)], np.uint64)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch_directory)) for _ in range(partition_count)]
        for keys, indices in blocks:
            # Resolving each block first keeps a very frequent key from filling its partition.
            records, repeats = _split_repeats(keys, indices)
            yield repeats
            for file, part in zip(
                files, np.split(records, np.searchsorted(records[:, 0], partition_limits)), strict=True
            ):
                file.write(part.tobytes())
        for file in files:
            file.seek(0)
            keys, indices = np.frombuffer(file.read(), np.uint64).reshape(-1, 2).T
            _, repeats = _split_repeats(keys, indices.astype(np.int64))
            for start in range(0, len(repeats[0]), MAX_BLOCK_DOCUMENTS):
                yield repeats[0][start : start + MAX_BLOCK_DOCUMENTS], repeats[1][start : start + MAX_BLOCK_DOCUMENTS]


def _split_repeats(keys: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    """Return the sorted [distinct `keys`, 2] with the lowest of their `indices`; and the others with that lowest."""
    distinct_keys, inverse = np.unique(keys, return_inverse=True)
    first_indices = np.full(len(distinct_keys), np.iinfo(np.int64).max)
    np.minimum.at(first_indices, inverse, indices)
    is_repeat = first_indices[inverse] != indices
    records = np.stack([distinct_keys, first_indices.astype(np.uint64)], 1)
    return records, (indices[is_repeat], first_indices[inverse[is_repeat]])
