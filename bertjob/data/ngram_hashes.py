"""A polynomial rolling hash, modulo 2**64, of any range of a token sequence."""

from functools import cache

import numpy as np

from bertjob.batch import Array

BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse
SCAN_TOKEN_COUNT = 1 << 16  # a pass hashes this many positions at a time, which keeps its arrays in the CPU cache


@cache
def _compute_powers(base: int, count: int) -> Array:
    return np.full(count, base, np.uint64).cumprod()


class RollingHasher:
    """Hashes ranges of `tokens`. Equal ids have equal hashes at any offset, and the high bits are the best mixed."""

    def __init__(self, tokens: Array) -> None:
        power_count = 1 << len(tokens).bit_length()
        self._inverse_powers = _compute_powers(pow(BASE, -1, 1 << 64), power_count)
        self._prefix_sums = np.zeros(len(tokens) + 1, np.uint64)
        terms = self._prefix_sums[1:]
        np.add(tokens, 1, out=terms, dtype=np.uint64)  # so that the id 0 changes the hash
        terms *= _compute_powers(BASE, power_count + 1)[1 : len(tokens) + 1]
        terms.cumsum(out=terms)

    def hash_ranges(self, starts: Array, ends: Array) -> Array:
        """Return the hash of the tokens from each of `starts` to its element of `ends`."""
        return (self._prefix_sums[ends] - self._prefix_sums[starts]) * self._inverse_powers[starts]

    def hash_ngrams(self, length: int) -> Array:
        """Return the hash of the `length` tokens at each offset that has so many."""
        hashes = self._prefix_sums[length:] - self._prefix_sums[:-length]
        hashes *= self._inverse_powers[: len(hashes)]
        return hashes
