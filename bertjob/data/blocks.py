"""Helpers for passes over a token store whose memory does not depend on its size."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import loky
import numpy as np

from bertjob.batch import Array

MAX_BLOCK_DOCUMENTS = 1 << 16
MAX_BLOCK_TOKENS = 1 << 20
MAX_THREAD_COUNT = 8


def iterate_blocks(ends: Array, max_token_count: int | None = None) -> Iterator[slice]:
    """Yield consecutive slices of the documents that end at the offsets `ends`, and start at 0.

    Each has up to `max_token_count` tokens, by default `MAX_BLOCK_TOKENS`, or else a single document.
    """
    first_index = start = 0
    while first_index < len(ends):
        candidate_ends = ends[first_index : first_index + MAX_BLOCK_DOCUMENTS]
        count = max(int(np.searchsorted(candidate_ends, start + (max_token_count or MAX_BLOCK_TOKENS), "right")), 1)
        yield slice(first_index, first_index + count)
        first_index, start = first_index + count, int(candidate_ends[count - 1])


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function` of each of `items`, in order. Only a few results are pending at a time."""
    thread_count = min(loky.cpu_count(), MAX_THREAD_COUNT)
    with ThreadPoolExecutor(thread_count) as pool:
        for batch in batched(items, 2 * thread_count):
            yield from pool.map(function, batch)


def create_scratch_array(directory: Path, shape: int | tuple[int, ...], dtype: type) -> Array:
    """Return an array of zeros with `shape` and `dtype`, backed by an unlinked file in `directory`."""
    with tempfile.TemporaryFile(dir=directory) as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def is_in_sorted(values: Array, sorted_values: Array) -> Array:
    """Return whether each of `values` is in `sorted_values`, which is not copied."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values.take(np.searchsorted(sorted_values, values), mode="clip") == values
