"""Dropout from hashed keys: the statistics of its masks, and its gradient."""

from itertools import combinations

import numpy as np
import pytest
import torch
from reference_model import build_packed_model, build_random_examples, build_small_model, compute_packed_gradients

from bertjob.batch import build_synthetic_examples
from bertjob.model import attention, ops

CPU = torch.device("cpu")


@pytest.mark.parametrize(("probabilities", "dropout_count"), [((0.1, 0.0), 7), ((0.0, 0.3), 3)])
def test_each_dropout_has_configured_probability_and_independent_mask(probabilities, dropout_count, monkeypatch):
    masks, apply_dropout = [], ops.dropout

    def record_mask(values, probability, *keys):
        if probability:
            scales = apply_dropout(torch.ones_like(values), probability, *keys)
            assert scales.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
            masks.append((scales == 0).flatten().float())
        return apply_dropout(values, probability, *keys)

    for module in (attention, ops):
        monkeypatch.setattr(module, "dropout", record_mask)
    # With [CLS], 32 outputs each: padding would repeat one row's mask, and count it many times.
    examples = build_synthetic_examples(16, 128, 31, next_sentence=True)
    packed_model = build_packed_model(build_small_model(*probabilities))
    losses = {compute_packed_gradients(packed_model, examples)[0] for _ in range(2)}
    losses.add(compute_packed_gradients(packed_model.eval(), examples)[0])
    assert len(losses) == 3 and len(masks) == 2 * dropout_count
    assert [mask.mean().item() for mask in masks] == pytest.approx([max(probabilities)] * len(masks), abs=0.006)
    for first_mask, second_mask in combinations(masks, 2):
        assert abs(np.corrcoef(first_mask[:20_000], second_mask[:20_000])[0, 1]) < 0.035


def test_dropout_mask_rows_and_columns_are_uncorrelated():
    torch.manual_seed(0)
    mask = ops.dropout(torch.ones(512, 512), 0.1, ops.sample_keys(512, 1, device=CPU), ops.sample_keys(512, device=CPU))
    for vectors in (mask, mask.T):
        correlations = torch.corrcoef(vectors).fill_diagonal_(0)
        assert correlations.std().item() == pytest.approx(512**-0.5, rel=0.05)


def test_gradient_with_dropout_matches_finite_difference():
    packed_model, examples = build_packed_model(build_small_model(0.2, 0.2)), build_random_examples([37, 5, 64, 18])
    name = "bert.encoder.layer.0.attention.self.query.weight"
    parameter = packed_model.transformers_model.get_parameter(name)

    def compute_perturbed_gradients(perturbation):
        parameter.data += perturbation
        torch.manual_seed(3)
        result = compute_packed_gradients(packed_model, examples)
        parameter.data -= perturbation
        return result

    _, gradients = compute_perturbed_gradients(0)
    gradient, step_size = gradients[name], 0.03
    perturbation = step_size * gradient / gradient.norm()
    upper_loss, _ = compute_perturbed_gradients(perturbation)
    lower_loss, _ = compute_perturbed_gradients(-perturbation)
    assert (upper_loss - lower_loss) / (2 * step_size) == pytest.approx(gradient.norm().item(), rel=0.01)
