"""Judges whether a tokenizer suits a text, from the counts that `text_statistics` describes."""

from collections import Counter

from bertjob.data.casing import Casing

MAX_CONFLICT_FRACTION = 0.001  # of the characters
MAX_UNSTRIPPED_FRACTION = 0.01  # higher, because a vocabulary of plain English lacks the accents of foreign names
# Google's Chinese BERT keeps capitals that its vocabulary lacks, which costs 4% of Chinese Wikipedia.
MAX_CASELESS_CONFLICT_FRACTION = 0.1


def _is_mostly_caseless(counts: Counter[str]) -> bool:
    return 2 * counts["bicameral_characters"] < counts["characters"]


def compute_tolerated_fraction(statistics: dict[str, int]) -> float:
    """Return the fraction of the characters that are unknown, but do not count toward `data.max_unknown_rate`.

    They are the capitalized foreign words in a text whose own script has no case.
    """
    counts = Counter(statistics)
    if not _is_mostly_caseless(counts):
        return 0
    return min(counts["lost_without_lowercasing"] / counts["characters"], MAX_CASELESS_CONFLICT_FRACTION)


def describe_casing_conflict(statistics: dict[str, int], requested: Casing) -> str | None:
    """Describe a setting that contradicts the vocabulary and so loses text, unless the job has `requested` it."""
    counts = Counter(statistics)
    fractions = Counter({key: count / max(counts["characters"], 1) for key, count in counts.items()})
    if requested.do_lower_case is None:
        if (fraction := fractions["lost_by_lowercasing"]) > MAX_CONFLICT_FRACTION:
            return (
                f"it lowercases {fraction:.1%} of the characters, although its vocabulary is cased. "
                "Set do_lower_case in the job: false to keep the capitals, or true to lowercase them"
            )
        limit = MAX_CASELESS_CONFLICT_FRACTION if _is_mostly_caseless(counts) else MAX_CONFLICT_FRACTION
        if (fraction := fractions["lost_without_lowercasing"]) > limit:
            return (
                f"it keeps capitals, which its vocabulary lacks, so {fraction:.1%} of the characters are unknown. "
                "Set do_lower_case in the job: true to lowercase the text, or false to keep the capitals"
            )
    if requested.strip_accents is None:
        if (fraction := fractions["lost_by_stripping"]) > MAX_CONFLICT_FRACTION:
            return (
                f"it strips or decomposes {fraction:.1%} of the characters, although its vocabulary has them. "
                "Set strip_accents in the job: false to keep them, or true to strip them"
            )
        if (fraction := fractions["lost_without_stripping"]) > MAX_UNSTRIPPED_FRACTION:
            return (
                f"it keeps accents and Hangul syllables, which its vocabulary lacks, so {fraction:.1%} of the "
                "characters are unknown. Set strip_accents in the job: true to strip or decompose them, or false to "
                "keep them"
            )
    return None
