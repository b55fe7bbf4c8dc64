"""Datasets that build an unmasked example from an index and a random key.

Sentence pairs come from windows, which tile the documents. A window takes all the tokens that fit in one example, and
the sentence that it truncates starts the next window. So examples are full, and every token is in some window.
"""

from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from bertjob.batch import IGNORE_INDEX, Array
from bertjob.data.blocks import iterate_blocks
from bertjob.data.cache import ensure_cached_directory
from bertjob.data.rng import fold_in, sample_integers, sample_uniform
from bertjob.data.splits import DatasetSplit
from bertjob.data.token_store import TokenStore, map_array
from bertjob.data.tokenizer import WordPieceTokenizer

WINDOWS_VERSION = 2
# The columns of the stored window table.
WINDOW_COLUMN_COUNT = 6
(
    START,  # token offset
    DOCUMENT_END,  # token offset; of the fragment, if text was cut from the document
    FIRST_BOUNDARY,  # index of the first sentence that may start the second segment
    BOUNDARY_COUNT,  # number of such sentences
    DOCUMENT_FIRST_WINDOW,  # index of the first window of the same document
    DOCUMENT_WINDOW_COUNT,
) = range(WINDOW_COLUMN_COUNT)
BLOCK_WINDOW_COUNT = 1 << 18  # about this many windows are built at a time
SECTION_WINDOW_COUNT = 1024  # a long document is divided into sections of about this size, which are tiled in parallel
MAX_SAMPLED_DOCUMENTS = 100_000
MAX_SAMPLED_LABELS = 1_000_000
DOMINANT_DOCUMENT_FRACTION = 0.9


class UnmaskedExamples(NamedTuple):
    """The fields of `Examples`, before masking adds `labels`."""

    input_ids: Array  # [examples, max_seq_length]
    lengths: Array
    first_segment_lengths: Array
    next_sentence_labels: Array


class ExampleDataset(Protocol):
    """A fixed number of examples, with random access."""

    random_pair_fraction: float

    def __len__(self) -> int: ...

    def build_examples(self, indices: Array, keys: Array) -> UnmaskedExamples:
        """Return the examples at `indices`. Each one's random choices depend only on its element of `keys`."""


def open_example_dataset(
    split: DatasetSplit, tokenizer: WordPieceTokenizer, max_seq_length: int, next_sentence: bool
) -> ExampleDataset:
    """Return the dataset of `split`: sentence pairs if it is pretokenized or `next_sentence` is set, else full text."""
    if split.store.is_pretokenized:
        return PretokenizedPairDataset(split, tokenizer, max_seq_length)
    if next_sentence:
        return SentencePairDataset(split, tokenizer, max_seq_length)
    return ConcatenatedTextDataset(split, tokenizer, max_seq_length)


class _PairDataset:
    """The base of the datasets whose examples have two segments."""

    def __init__(self, split: DatasetSplit, tokenizer: WordPieceTokenizer, max_seq_length: int) -> None:
        self.store = split.store
        self.spans = split.spans
        self.tokenizer = tokenizer
        self.max_seq_length = max_seq_length
        self.max_content_length = max_seq_length - tokenizer.template.pair_token_count

    def _join_segments(
        self, first_starts: Array, first_sizes: Array, second_starts: Array, second_sizes: Array, labels: Array
    ) -> UnmaskedExamples:
        """Fill the tokenizer's pair template with two segments, from their offsets and sizes in the store."""
        prefix, separator, suffix = self.tokenizer.template
        first_segment_lengths = first_sizes + (len(prefix) + len(separator))
        lengths = first_segment_lengths + second_sizes + len(suffix)
        positions = np.arange(self.max_seq_length)
        base_offsets = np.where(
            positions < first_segment_lengths[:, None],
            (first_starts - len(prefix))[:, None],
            (second_starts - first_segment_lengths)[:, None],
        )
        input_ids = self.store.tokens.take(base_offsets + positions, mode="clip").astype(np.int64)
        input_ids[:, : len(prefix)] = prefix
        _write_special_tokens(input_ids, separator, first_segment_lengths)
        _write_special_tokens(input_ids, suffix, lengths)
        return UnmaskedExamples(input_ids, lengths, first_segment_lengths, labels.astype(np.int64))


class SentencePairDataset(_PairDataset):
    """Splits each window at a random sentence. Half of the examples take their second segment from another window.

    In both cases the second segment extends to the end of its document or of the example, so its length does not leak
    the label.
    """

    def __init__(self, split: DatasetSplit, tokenizer: WordPieceTokenizer, max_seq_length: int) -> None:
        super().__init__(split, tokenizer, max_seq_length)
        self.windows = load_windows(split, self.max_content_length)
        # A one-token document has no continuation, so its pair is always random. The other windows compensate.
        document_count = self.spans.shape[1]
        starts, ends, _ = self.spans[:, :: 1 + document_count // MAX_SAMPLED_DOCUMENTS]
        forced_fraction = np.mean(ends - starts < 2) * document_count / len(self.windows)
        self._random_pair_probability = 0.0
        if forced_fraction < 0.5 and len(self.windows) > 1:
            self._random_pair_probability = (0.5 - forced_fraction) / (1 - forced_fraction)
        self.random_pair_fraction = float(forced_fraction + (1 - forced_fraction) * self._random_pair_probability)

    def __len__(self) -> int:
        return len(self.windows)

    def build_examples(self, indices: Array, keys: Array) -> UnmaskedExamples:
        """Return a pair for each window at `indices`, with its label and its boundary sampled from `keys`."""
        windows = self.windows[indices]
        starts, document_ends = windows[:, START], windows[:, DOCUMENT_END]
        is_random = sample_uniform(fold_in(keys, "label")) < self._random_pair_probability
        is_random |= document_ends - starts < 2
        partners = self.windows[self._sample_partner_indices(indices, windows, fold_in(keys, "partner"))]
        boundary_keys = fold_in(keys, np.arange(2)[:, None]).ravel()
        all_boundaries = self._sample_boundaries(np.concatenate([windows, partners]), boundary_keys)
        boundaries, partner_boundaries = all_boundaries.reshape(2, -1)
        first_sizes = np.maximum(boundaries - starts, 1)
        second_starts = np.where(is_random, partner_boundaries, boundaries)
        second_ends = np.where(is_random, partners[:, DOCUMENT_END], document_ends)
        second_sizes = np.minimum(second_ends - second_starts, self.max_content_length - first_sizes)
        return self._join_segments(starts, first_sizes, second_starts, second_sizes, is_random)

    def _sample_partner_indices(self, indices: Array, windows: Array, keys: Array) -> Array:
        """Sample a window of another document for each of `windows`, which are at `indices`.

        Where one document is nearly all of the text, exclude only the nearest quarter of the windows.
        """
        window_count = len(self.windows)
        radius = window_count // 8
        is_dominant = windows[:, DOCUMENT_WINDOW_COUNT] > DOMINANT_DOCUMENT_FRACTION * window_count
        excluded_starts = np.where(is_dominant, indices - radius, windows[:, DOCUMENT_FIRST_WINDOW])
        excluded_counts = np.where(is_dominant, 2 * radius + 1, windows[:, DOCUMENT_WINDOW_COUNT])
        distances = sample_integers(keys, window_count - excluded_counts)
        return (excluded_starts + excluded_counts + distances) % window_count

    def _sample_boundaries(self, windows: Array, keys: Array) -> Array:
        """Sample the offset of the second segment in each of `windows`: a sentence start, or else a word start."""
        starts, document_ends = windows[:, START], windows[:, DOCUMENT_END]
        boundary_counts = windows[:, BOUNDARY_COUNT]
        boundaries = self.store.sentences[windows[:, FIRST_BOUNDARY] + sample_integers(keys, boundary_counts)]
        rows = np.flatnonzero(boundary_counts == 0)
        if len(rows):
            sizes = np.minimum(document_ends[rows] - starts[rows], self.max_content_length)[:, None]
            positions = np.arange(self.max_content_length)
            token_ids = self.store.tokens.take(starts[rows, None] + positions, mode="clip")
            is_interior = (positions > 0) & (positions < sizes)
            is_central = (positions >= sizes // 8) & (positions < sizes - sizes // 8)
            is_word_start = ~self.tokenizer.is_continuation[token_ids]
            # Prefer word starts, then central positions, and break ties at random.
            scores = sample_uniform(fold_in(keys[rows, None], positions)) + is_central + 2 * is_word_start
            boundaries[rows] = starts[rows] + (scores * is_interior).argmax(1)
        return boundaries


class PretokenizedPairDataset(_PairDataset):
    """Pairs that another tool created. A pair that is too long is truncated at the end of its longer segment."""

    def __init__(self, split: DatasetSplit, tokenizer: WordPieceTokenizer, max_seq_length: int) -> None:
        super().__init__(split, tokenizer, max_seq_length)
        self.random_pair_fraction = float(self.store.labels[:MAX_SAMPLED_LABELS].mean())

    def __len__(self) -> int:
        return int(self.spans.shape[1])

    def build_examples(self, indices: Array, keys: Array) -> UnmaskedExamples:
        """Return the stored pairs at `indices`. `keys` is unused."""
        starts, ends = self.spans[0, indices], self.spans[1, indices]
        document_indices = np.searchsorted(self.store.documents, starts)
        boundaries = self.store.sentences[2 * document_indices + 1]
        max_first_sizes = np.maximum(self.max_content_length - (ends - boundaries), self.max_content_length // 2)
        first_sizes = np.minimum(boundaries - starts, max_first_sizes)
        second_sizes = np.minimum(ends - boundaries, self.max_content_length - first_sizes)
        return self._join_segments(starts, first_sizes, boundaries, second_sizes, self.store.labels[document_indices])


class ConcatenatedTextDataset:
    """Concatenates all documents, with one separator token between them, and slices full-length examples."""

    random_pair_fraction = 0.0

    def __init__(self, split: DatasetSplit, tokenizer: WordPieceTokenizer, max_seq_length: int) -> None:
        self.tokens = split.store.tokens
        self.spans = split.spans
        self.template = tokenizer.template
        self.max_seq_length = max_seq_length
        self.token_count = int(self.spans[2, -1]) - 1  # with the separators, except the one after the last document
        self.content_length = min(max_seq_length - self.template.single_token_count, self.token_count)

    def __len__(self) -> int:
        return -(-self.token_count // self.content_length)

    def build_examples(self, indices: Array, keys: Array) -> UnmaskedExamples:
        """Return the slices at `indices`. The last one overlaps its predecessor to be full. `keys` is unused."""
        _, store_ends, concatenated_ends = self.spans
        prefix, separator_id = self.template.prefix, self.template.document_separator_id
        starts = np.minimum(indices * self.content_length, self.token_count - self.content_length)
        starts_on_separator = concatenated_ends[np.searchsorted(concatenated_ends, starts, "right")] - 1 == starts
        starts += starts_on_separator
        offsets = np.minimum(starts[:, None] + np.arange(self.content_length), self.token_count)
        document_indices = np.searchsorted(concatenated_ends, offsets, "right")
        distances_to_separator = concatenated_ends[document_indices] - 1 - offsets
        token_ids = self.tokens.take(store_ends[document_indices] - distances_to_separator, mode="clip")

        input_ids = np.full((len(indices), self.max_seq_length), separator_id, np.int64)
        input_ids[:, : len(prefix)] = prefix
        content = np.where(distances_to_separator > 0, token_ids, separator_id)
        input_ids[:, len(prefix) : len(prefix) + self.content_length] = content
        ends_on_separator = distances_to_separator[:, -1] == 0  # the suffix replaces it
        lengths = self.content_length + self.template.single_token_count - ends_on_separator
        _write_special_tokens(input_ids, self.template.suffix, lengths)
        return UnmaskedExamples(input_ids, lengths, lengths, np.full(len(indices), IGNORE_INDEX))


def _write_special_tokens(input_ids: Array, token_ids: tuple[int, ...], end_positions: Array) -> None:
    """Write `token_ids` into each row of `input_ids`, so that they end just before its element of `end_positions`."""
    rows = np.arange(len(input_ids))
    for relative_position, token_id in enumerate(token_ids, -len(token_ids)):
        input_ids[rows, end_positions + relative_position] = token_id


def load_windows(split: DatasetSplit, window_length: int) -> Array:
    """Return the [windows, WINDOW_COLUMN_COUNT] table of `split`, with up to `window_length` tokens in each window.

    The table is built once, and cached next to the split's directory.
    """
    split_directory = split.spans_path.parent
    name = f"{split_directory.name}-{split.spans_path.stem}-windows-v{WINDOWS_VERSION}-{window_length}"
    directory = split_directory.with_name(name)
    ensure_cached_directory(directory, lambda path: _write_windows(split, window_length, path / "windows"))
    return map_array(directory / "windows", "<i8").reshape(-1, WINDOW_COLUMN_COUNT)


def _write_windows(split: DatasetSplit, window_length: int, path: Path) -> None:
    window_count = 0
    with path.open("wb") as file:
        for block in iterate_blocks(split.spans[2], BLOCK_WINDOW_COUNT * window_length):
            starts, ends, _ = split.spans[:, block]
            window_starts, span_ends = _tile_documents(split.store.sentences, starts, ends, window_length)
            table = _build_window_table(split.store, window_starts, span_ends, window_length)
            table[:, DOCUMENT_FIRST_WINDOW] += window_count
            file.write(table.astype("<i8").tobytes())
            window_count += len(table)


def _align_to_sentence(sentence_starts: Array, offsets: Array, max_distance: int) -> Array:
    """Move each of `offsets` back to the start of its sentence, if that is within `max_distance` tokens."""
    aligned_offsets = sentence_starts[np.searchsorted(sentence_starts, offsets, "right") - 1]
    return np.where(offsets - aligned_offsets <= max_distance, aligned_offsets, offsets)


def _tile_documents(sentence_starts: Array, starts: Array, ends: Array, window_length: int) -> tuple[Array, Array]:
    """Tile the documents from `starts` to `ends`. Return the sorted window starts, and each one's document end."""
    max_overlap = window_length * 3 // 4
    section_length = SECTION_WINDOW_COUNT * window_length
    section_counts = np.maximum((ends - starts) // section_length, 1)
    first_sections = section_counts.cumsum() - section_counts
    section_indices = np.arange(section_counts.sum()) - np.repeat(first_sections, section_counts)  # within a document
    # From here on, each array has one element for each unfinished section, and `starts` is its current window.
    starts = np.repeat(starts, section_counts) + section_indices * section_length
    starts = np.where(section_indices > 0, _align_to_sentence(sentence_starts, starts, max_overlap), starts)
    ends = np.repeat(ends, section_counts)
    section_ends = np.minimum(np.append(starts[1:], ends[-1]), ends)
    window_batches = []
    while len(starts):
        window_batches.append(np.stack([starts, ends]))
        is_unfinished = starts + window_length < section_ends
        starts, ends, section_ends = starts[is_unfinished], ends[is_unfinished], section_ends[is_unfinished]
        next_starts = _align_to_sentence(sentence_starts, starts + window_length, max_overlap)
        next_starts = np.minimum(next_starts, ends - 2)  # a pair needs two tokens
        # A window that would contain only the document's last sentence starts one sentence earlier, to form a pair.
        earlier_starts = _align_to_sentence(sentence_starts, next_starts - 1, max_overlap)
        is_last_sentence = sentence_starts[np.searchsorted(sentence_starts, next_starts, "right")] >= ends
        can_start_earlier = (ends - earlier_starts <= window_length) & (earlier_starts < next_starts - 1)
        starts = np.where(is_last_sentence & can_start_earlier, earlier_starts, next_starts)
    windows = np.concatenate(window_batches, 1)
    window_starts, document_ends = windows[:, windows[0].argsort()]
    return window_starts, document_ends


def _build_window_table(store: TokenStore, starts: Array, document_ends: Array, window_length: int) -> Array:
    """Return the table for the windows at `starts` in `store`. Its window indices count from the first of those."""
    sentence_starts = store.sentences
    # A second segment that the window truncates to a few tokens would carry no information about the label.
    window_ends = starts + window_length
    boundary_limits = np.where(document_ends <= window_ends, document_ends, window_ends - window_length // 8)
    first_boundaries = np.searchsorted(sentence_starts, starts, "right")
    document_indices = np.searchsorted(store.documents, starts, "right")  # equal for the fragments of one document
    _, first_windows, window_counts = np.unique(document_indices, return_index=True, return_counts=True)
    table = np.empty((len(starts), WINDOW_COLUMN_COUNT), np.int64)
    table[:, START] = starts
    table[:, DOCUMENT_END] = document_ends
    table[:, FIRST_BOUNDARY] = first_boundaries
    table[:, BOUNDARY_COUNT] = np.searchsorted(sentence_starts, boundary_limits) - first_boundaries
    table[:, DOCUMENT_FIRST_WINDOW] = first_windows.repeat(window_counts)
    table[:, DOCUMENT_WINDOW_COUNT] = window_counts.repeat(window_counts)
    return table
