"""Counter-based RNG: each value is a SplitMix64 hash of (seed, stream label, index).

A key is a uint64 hash. `fold_in` derives keys, and the `sample_` functions convert each key to one random value.
"""

import math
import zlib

import numpy as np

from bertjob.batch import Array

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment
FEISTEL_ROUND_COUNT = 6


def _mix_bits(values: Array) -> Array:
    """Apply SplitMix64's output function to `values` in place, and return them."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def fold_in(keys: Array, label: Array | int | str) -> Array:
    """Return new keys that are independent for each value of `label`. `keys` and `label` broadcast."""
    counter = zlib.crc32(label.encode()) if isinstance(label, str) else label
    return _mix_bits(keys + (np.array(counter, np.uint64, ndmin=1) + np.uint64(1)) * GOLDEN_GAMMA)


def create_key(*labels: int | str) -> Array:
    """Return the key of `labels`, such as a seed and a stream name, as an array of one element."""
    key = np.zeros(1, np.uint64)
    for label in labels:
        key = fold_in(key, label)
    return key


def sample_uniform(keys: Array) -> Array:
    """Return a float in [0, 1) for each of `keys`."""
    return (keys >> np.uint64(11)).view(np.int64) * 2.0**-53


def sample_integers(keys: Array, limits: Array | int) -> Array:
    """Return an integer in [0, limit) for each of `keys`. `keys` and `limits` broadcast."""
    return (sample_uniform(keys) * limits).astype(np.int64)


def permute_indices(positions: Array, size: int, key: Array) -> Array:
    """Return the elements at `positions` of an infinite sequence of permutations of `range(size)`, seeded by `key`."""
    epochs, indices = np.divmod(positions, size)
    radix = math.isqrt(size - 1) + 1
    round_keys = fold_in(fold_in(key, epochs), np.arange(FEISTEL_ROUND_COUNT)[:, None])
    pending = np.arange(len(positions))
    # Cycle walking: a Feistel network permutes range(radix²), and is applied again to results of `size` or more.
    while len(pending):
        left, right = np.divmod(indices[pending].astype(np.uint64), np.uint64(radix))
        for keys in round_keys[:, pending]:
            left, right = right, (left + (_mix_bits(keys + right * GOLDEN_GAMMA) >> np.uint64(1))) % np.uint64(radix)
        indices[pending] = left * np.uint64(radix) + right
        pending = pending[indices[pending] >= size]
    return indices
