"""Counts the characters that a tokenizer loses or changes. Whitespace is never counted.

The keys are stored with the prepared data:

- `characters`, of which `bicameral_characters` have case, and `unknown_characters` are covered by unknown tokens;
- the keys of `NORMALIZATION_KINDS`: the characters that the normalizer changes;
- `lost_by_lowercasing` and `lost_by_stripping`: changed, although the vocabulary has them;
- `lost_without_lowercasing` and `lost_without_stripping`: unknown, because the vocabulary expects that change.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from bertjob.batch import Array
from bertjob.data.casing import VocabularyProfile, probe_casing, strip_marks

# The health report's name for each key.
NORMALIZATION_KINDS = {
    "lowercased_characters": "lowercased",
    "stripped_characters": "stripped of marks",
    "removed_characters": "removed",
    "replaced_characters": "replaced",
}
ASCII_SIZE = 128


class TextStatistics:
    """Accumulates the counts for text that the tokenizer `backend` encodes."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._casing = probe_casing(backend.normalizer)
        self._keys_by_character: dict[str, list[str]] = {}
        self._counts: Counter[str] = Counter()
        self.unk_token_id: int = backend.model.token_to_id(backend.model.unk_token)

    @cached_property
    def _vocabulary(self) -> VocabularyProfile:
        return VocabularyProfile(self._backend.get_vocab(with_added_tokens=False))

    def pop_counts(self) -> dict[str, int]:
        """Return the nonzero counts since the previous call."""
        counts, self._counts = self._counts, Counter()
        return dict(+counts)

    def count_characters(self, text: Array) -> None:
        """Count the characters of the UTF-8 bytes `text`, and what normalization does to them."""
        non_ascii_text = text[text >= ASCII_SIZE].tobytes().decode()
        code_points = np.frombuffer(non_ascii_text.encode("utf-32-le"), "<u4")
        histogram = np.bincount(code_points, minlength=ASCII_SIZE)
        histogram[:ASCII_SIZE] = np.bincount(text, minlength=ASCII_SIZE)[:ASCII_SIZE]
        present = np.flatnonzero(histogram)
        for character, count in zip(map(chr, present.tolist()), histogram[present].tolist(), strict=True):
            if character not in self._keys_by_character:
                self._keys_by_character[character] = self._classify_character(character)
            for key in self._keys_by_character[character]:
                self._counts[key] += count

    def _classify_character(self, character: str) -> list[str]:
        """Return the keys under which `character` is counted."""
        if character.isspace():
            return []
        keys = ["characters", "bicameral_characters"] if character.lower() != character.upper() else ["characters"]
        normalizer = self._backend.normalizer
        normalized = normalizer.normalize_str(character).strip() if normalizer else character
        expected = character
        if self._casing.do_lower_case and character.lower() != character:
            expected = character.lower()
            keys.append("lowercased_characters")
            if self._vocabulary.is_clearly_cased and character in self._vocabulary.characters:
                keys.append("lost_by_lowercasing")
        if normalized == expected:
            return keys
        if self._casing.strip_accents and normalized == strip_marks(expected):
            if self._vocabulary.has_accents and expected in self._vocabulary.characters:
                keys.append("lost_by_stripping")
            is_only_decomposed = normalized == unicodedata.normalize("NFD", expected)
            return [*keys, "replaced_characters" if is_only_decomposed else "stripped_characters"]
        return [*keys, "replaced_characters" if normalized else "removed_characters"]

    def count_unknown_characters(self, texts: list[str], occurrence_counts: Iterable[int]) -> None:
        """Count the characters under the unknown tokens of `texts`, which occur `occurrence_counts` times each."""
        word_counts: Counter[str] = Counter()
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for text, encoding, count in zip(texts, encodings, occurrence_counts, strict=True):
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if token_id == self.unk_token_id:
                    word_counts["".join(text[start:end].split())] += count
        self._counts["unknown_characters"] += sum(len(word) * count for word, count in word_counts.items())
        if not self._casing.do_lower_case and not self._vocabulary.is_clearly_cased:
            self._count_recoverable("lost_without_lowercasing", word_counts, map(str.lower, word_counts))
        if not self._casing.strip_accents and not self._vocabulary.has_accents:
            self._count_recoverable("lost_without_stripping", word_counts, map(strip_marks, word_counts))

    def _count_recoverable(self, key: str, word_counts: Counter[str], variants: Iterable[str]) -> None:
        """Count under `key` the characters of the unknown words in `word_counts` whose `variants` are known."""
        encodings = self._backend.encode_batch_fast(list(variants), add_special_tokens=False)
        for (word, count), encoding in zip(word_counts.items(), encodings, strict=True):
            if encoding.ids and self.unk_token_id not in encoding.ids:
                self._counts[key] += len(word) * count
