"""Finds the words among an example's tokens, with ICU's dictionaries for the scripts that have no spaces."""

import re

import numpy as np

from bertjob.batch import Array
from bertjob.data.tokenizer import WordPieceTokenizer

IDEOGRAPH_RANGES = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Thai and Lao, Myanmar, Khmer, the iteration mark, kana, and half-width katakana.
OTHER_UNSPACED_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30ff\uff66-\uff9f"
UNSPACED_PATTERN = re.compile(f"[{IDEOGRAPH_RANGES}{OTHER_UNSPACED_RANGES}]")


class WordSegmenter:
    """Finds the tokens of `tokenizer` that start a word. A token that spans two words joins them."""

    def __init__(self, tokenizer: WordPieceTokenizer) -> None:
        backend = tokenizer.transformers_tokenizer.backend_tokenizer
        self._is_continuation = tokenizer.is_continuation
        self._texts = np.full(tokenizer.vocab_size, " ", object)
        self._is_unspaced = np.zeros(tokenizer.vocab_size, bool)
        self._is_isolated = np.zeros(tokenizer.vocab_size, bool)  # the normalizer puts spaces around it
        prefix = backend.model.continuing_subword_prefix
        for token, token_id in tokenizer.token_to_id.items():
            self._texts[token_id] = text = token.removeprefix(prefix)
            if UNSPACED_PATTERN.search(text):
                self._is_unspaced[token_id] = True
                self._is_isolated[token_id] = backend.normalizer and " " in backend.normalizer.normalize_str(text)

    def find_word_starts(self, input_ids: Array) -> Array:
        """Return a boolean array of the tokens in `input_ids`, [examples, width], that start a word."""
        is_word_start = ~self._is_continuation[input_ids]
        is_unspaced = self._is_unspaced[input_ids]
        for index in np.flatnonzero(is_unspaced.any(1)):
            # Elsewhere the tokenizer's own words stand.
            is_segmented = is_unspaced[index] | np.append(False, is_unspaced[index, :-1])
            is_word_start[index, is_segmented] = self._segment_example(input_ids[index])[is_segmented]
        return is_word_start

    def _segment_example(self, token_ids: Array) -> Array:
        """Return a boolean array of the `token_ids` that start at one of ICU's word boundaries."""
        from icu4py.breakers import WordBreaker

        is_isolated = self._is_isolated[token_ids]
        follows_space = ~(self._is_continuation[token_ids] | is_isolated | np.append(False, is_isolated[:-1]))
        texts = self._texts[token_ids]
        texts[follows_space] = " " + texts[follows_space]
        offsets = np.cumsum([0, *map(len, texts[:-1])])
        boundaries = [start for start, _ in WordBreaker("".join(texts), "und").segments()]
        return follows_space | np.isin(offsets, boundaries)
