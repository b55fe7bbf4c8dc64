"""MLM masking: samples the tokens to predict, and replaces 80% with [MASK], 10% with a random token and keeps 10%."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertjob.batch import IGNORE_INDEX, Array, Examples
from bertjob.config.schema import MaskingStrategy
from bertjob.data.example_datasets import UnmaskedExamples
from bertjob.data.rng import fold_in, sample_integers, sample_uniform
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.data.word_segmenter import WordSegmenter

MASK_TOKEN_PROBABILITY = 0.8
MASK_OR_RANDOM_TOKEN_PROBABILITY = 0.9  # with the mask token or a random token
REPLACEMENT_STREAM_LABEL = "treatment"  # hashed into the RNG keys, so its text determines the masks
SPAN_START_PROBABILITY = 1 / 3.8  # at each word; SpanBERT's spans average 3.8 words
POSITION_BITS = np.uint64(16)
MAX_SORT_KEY = np.uint64(np.iinfo(np.uint64).max)


@dataclass(frozen=True)
class Masker:
    """Masks `mask_probability` of each example's tokens, up to `max_predictions`, in the units of `strategy`."""

    tokenizer: WordPieceTokenizer
    mask_probability: float = 0.15
    strategy: MaskingStrategy = "token"
    max_predictions: int | None = None

    @cached_property
    def _word_segmenter(self) -> WordSegmenter:
        return WordSegmenter(self.tokenizer)

    def count_predictions(self, candidate_counts: Array) -> Array:
        """Return the number of tokens to predict in examples that have `candidate_counts` maskable tokens."""
        prediction_counts = np.rint(candidate_counts * self.mask_probability)
        return np.clip(prediction_counts, 1, self.max_predictions or np.inf).astype(np.int64)

    def mask_examples(self, unmasked: UnmaskedExamples, keys: Array) -> Examples:
        """Sample the masks of `unmasked`, with one of the RNG `keys` per example, and return the masked examples."""
        input_ids = unmasked.input_ids
        width = input_ids.shape[1]
        is_candidate = self._find_candidates(unmasked)
        token_keys = fold_in(fold_in(keys, "masks")[:, None], np.arange(width))
        word_starts, unit_keys = self._group_into_units(input_ids, is_candidate, token_keys)
        target_indices = np.flatnonzero(self._select_targets(is_candidate, word_starts, unit_keys))

        # All the tokens of a unit get the same kind of replacement, but random tokens differ by position.
        target_keys, target_ids = unit_keys.flat[target_indices], input_ids.flat[target_indices]
        replacement_sample = sample_uniform(fold_in(target_keys, REPLACEMENT_STREAM_LABEL))
        non_special_ids = self.tokenizer.non_special_ids
        random_token_keys = fold_in(target_keys, target_indices % width)
        random_token_ids = non_special_ids[sample_integers(random_token_keys, len(non_special_ids))]
        replacement_ids = np.where(replacement_sample < MASK_OR_RANDOM_TOKEN_PROBABILITY, random_token_ids, target_ids)
        replacement_ids[replacement_sample < MASK_TOKEN_PROBABILITY] = self.tokenizer.mask_token_id

        masked_input_ids, labels = input_ids.copy(), np.full_like(input_ids, IGNORE_INDEX)
        masked_input_ids.flat[target_indices] = replacement_ids
        labels.flat[target_indices] = target_ids
        return Examples(
            masked_input_ids, labels, unmasked.lengths, unmasked.first_segment_lengths, unmasked.next_sentence_labels
        )

    def _find_candidates(self, unmasked: UnmaskedExamples) -> Array:
        """Return a boolean array of the tokens of `unmasked` that are not padding, unknown or in the template."""
        prefix, separator, suffix = self.tokenizer.template
        positions = np.arange(unmasked.input_ids.shape[1])
        is_candidate = (positions >= len(prefix)) & (positions < unmasked.lengths[:, None])
        for token_id in {*separator, *suffix, self.tokenizer.unk_token_id}:
            is_candidate &= unmasked.input_ids != token_id
        return is_candidate

    def _group_into_units(self, input_ids: Array, is_candidate: Array, token_keys: Array) -> tuple[Array, Array]:
        """Return, for each token, the position at which its word starts and the key of its unit's first token.

        A unit is what `strategy` masks together: a token, a word or a span of words.
        """
        positions = np.arange(input_ids.shape[1])
        if self.strategy == "token":
            return positions, token_keys
        is_segment_start = ~np.roll(is_candidate, 1, axis=1)
        is_unit_start = is_word_start = is_segment_start | self._word_segmenter.find_word_starts(input_ids)
        if self.strategy == "span":
            is_span_start = is_word_start & (sample_uniform(fold_in(token_keys, "span")) < SPAN_START_PROBABILITY)
            is_unit_start = is_segment_start | is_span_start
        word_starts = np.maximum.accumulate(is_word_start * positions, axis=1)
        unit_starts = np.maximum.accumulate(is_unit_start * positions, axis=1)
        return word_starts, np.take_along_axis(token_keys, unit_starts, axis=1)

    def _select_targets(self, is_candidate: Array, word_starts: Array, unit_keys: Array) -> Array:
        """Return a boolean array of the tokens to predict.

        Units are taken in the order of `unit_keys`, and a span's words from left to right, up to the prediction count.
        """
        example_count, width = is_candidate.shape
        sort_keys = np.where(is_candidate, unit_keys << POSITION_BITS | word_starts.astype(np.uint64), MAX_SORT_KEY)
        sorted_keys = np.sort(sort_keys, axis=1)
        thresholds = sorted_keys[np.arange(example_count), self.count_predictions(is_candidate.sum(1))]
        is_target = sort_keys < thresholds[:, None]
        if self.strategy != "token":
            # The first word is masked even if it exceeds the prediction count.
            is_first_word = is_candidate & (sort_keys == sorted_keys[:, :1])
            is_target |= is_first_word & (is_first_word.cumsum(1) <= (self.max_predictions or width))
        return is_target
