"""Decides whether a tokenizer lowercases text and strips accents: by the job, else its files, else its vocabulary."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

MAX_STRAY_TOKEN_FRACTION = 0.001  # so few tokens of a kind say nothing about how a vocabulary was trained
MIN_CLEARLY_CASED_FRACTION = 0.02  # of the tokens with letters that have case
PLACEHOLDER_PATTERN = re.compile(r"\[.+\]|<.+>")
JAMO_PATTERN = re.compile("[\u1100-\u11ff]")


class Casing(NamedTuple):
    """The two settings, named as in a job and in `tokenizer_config.json`. None means unspecified."""

    do_lower_case: bool | None = None
    strip_accents: bool | None = None

    def fill_from(self, defaults: "Casing") -> "Casing":
        """Return these settings, with those of `defaults` in place of the unspecified ones."""
        return Casing(*(default if value is None else value for value, default in zip(self, defaults, strict=True)))


class VocabularyProfile:
    """What the `tokens` of a vocabulary show about the normalization that it was trained with."""

    def __init__(self, tokens: Iterable[str]) -> None:
        regular_tokens = [token for token in tokens if not PLACEHOLDER_PATTERN.fullmatch(token)]
        threshold = MAX_STRAY_TOKEN_FRACTION * len(regular_tokens)
        uppercase_count = sum(token != token.lower() for token in regular_tokens)
        bicameral_count = sum(token.upper() != token.lower() for token in regular_tokens)
        accented_count = sum(not token.isascii() and strip_marks(token) != token for token in regular_tokens)
        jamo_count = sum(bool(JAMO_PATTERN.search(token)) for token in regular_tokens)
        self.characters = frozenset("".join(regular_tokens))
        self.is_cased = uppercase_count > threshold
        self.is_clearly_cased = self.is_cased and uppercase_count > MIN_CLEARLY_CASED_FRACTION * bicameral_count
        # Only stripping accents decomposes Hangul syllables into jamo.
        self.needs_decomposition = jamo_count > max(threshold, accented_count)
        self.has_accents = accented_count > threshold and not self.needs_decomposition


def strip_marks(text: str) -> str:
    """Return `text` as `strip_accents` leaves it: decomposed, and without nonspacing marks."""
    decomposed = unicodedata.normalize("NFD", text)
    return "".join(character for character in decomposed if unicodedata.category(character) != "Mn")


def probe_casing(normalizer: Any) -> Casing:
    """Return what `normalizer`, which is from the tokenizers library or None, does to a capital and to an accent."""
    if normalizer is None:
        return Casing(False, False)
    return Casing("a" in normalizer.normalize_str("A"), strip_marks("é") == normalizer.normalize_str("é").strip())


def resolve_casing(requested: Casing, configured: Casing, tokens: Iterable[str]) -> Casing:
    """Return both settings: as `requested` by the job, else as `configured` in the files, else as `tokens` imply."""
    do_lower_case, strip_accents = requested.fill_from(configured)
    if strip_accents is None and do_lower_case == configured.do_lower_case:
        strip_accents = do_lower_case  # in the files, an unspecified `strip_accents` follows `do_lower_case`
    if do_lower_case is None or strip_accents is None:
        profile = VocabularyProfile(tokens)
        if do_lower_case is None:
            do_lower_case = not profile.is_cased
        if strip_accents is None:
            strip_accents = profile.needs_decomposition or (do_lower_case and not profile.has_accents)
    return Casing(do_lower_case, strip_accents)
