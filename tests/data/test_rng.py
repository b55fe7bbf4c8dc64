"""The counter-based RNG."""

import numpy as np
import pytest

from bertjob.data.rng import create_key, permute_indices


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1000])
def test_permute_indices_returns_a_new_permutation_each_epoch(size):
    epochs = permute_indices(np.arange(3 * size), size, create_key(1)).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 64 or (epochs[0] == epochs[1]).mean() < 0.2
