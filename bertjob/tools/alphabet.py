"""Chooses the characters that a vocabulary needs to cover its corpus."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

MAX_UNCOVERED_FRACTION = 0.0005  # of the characters: half of the 0.1% that is promised, as normalization changes some


class Alphabet(NamedTuple):
    """The `symbols` of a corpus, most frequent first. The first `required_count` of them cover it."""

    symbols: list[str]
    required_count: int


def count_characters(word_counts: Counter[str]) -> int:
    """Return the number of characters in all occurrences of the words in `word_counts`."""
    return sum(len(word) * count for word, count in word_counts.items())


def rank_alphabet(word_counts: Counter[str], get_symbols: Callable[[str], Iterable[str]]) -> Alphabet:
    """Return the symbols that `get_symbols` finds in the words of `word_counts`.

    WordPiece encodes a whole word as unknown if it lacks one symbol, so coverage is counted by words.
    """
    symbol_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for symbol in get_symbols(word):
            symbol_counts[symbol] += count * len(word)
    symbols = sorted(symbol_counts, key=lambda symbol: (-symbol_counts[symbol], symbol))
    ranks = {symbol: rank for rank, symbol in enumerate(symbols, 1)}
    characters_by_rarest_rank: Counter[int] = Counter()
    for word, count in word_counts.items():
        characters_by_rarest_rank[max(map(ranks.__getitem__, get_symbols(word)), default=0)] += count * len(word)
    required_count, allowance = len(symbols), MAX_UNCOVERED_FRACTION * count_characters(word_counts)
    while required_count and (allowance := allowance - characters_by_rarest_rank[required_count]) >= 0:
        required_count -= 1
    return Alphabet(symbols, required_count)
