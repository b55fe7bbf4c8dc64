"""LAMB's formulas, and the clipping, unscaling, skipping and weight decay that every optimizer must implement."""

from typing import get_args

import numpy as np
import pytest
import torch
from reference_model import build_packed_model, build_small_model

from bertjob.config.schema import TrainingConfig
from bertjob.training.optimizer import build_optimizer

OPTIMIZER_NAMES = get_args(TrainingConfig.model_fields["optimizer"].annotation)
LEARNING_RATE = 0.01
# Adam is invariant to a constant gradient scale, so the norms differ between steps. One is below `max_grad_norm`.
GRADIENT_NORMS = [1000.0, 30.0, 0.5, 5000.0]
LOSS_SCALER_KEYS = {"loss_scale", "calm_steps"}

for_each_optimizer = pytest.mark.parametrize("optimizer_name", OPTIMIZER_NAMES)


def build_model_and_optimizer(optimizer_name, dtype=torch.float32, world_size=1, **settings):
    """Return a packed model, with the same parameters in every call, and its optimizer with the training `settings`."""
    model = build_packed_model(build_small_model(layers=1), dtype)
    training = TrainingConfig(total_training_steps=1, learning_rate=1, optimizer=optimizer_name, **settings)
    return model, build_optimizer(model, training, world_size)


def set_random_gradients(model, norm, seed):
    """Set the gradients of `model` to a global `norm`, in a direction that depends only on `seed`."""
    generator = torch.Generator().manual_seed(seed)
    gradients = [torch.randn(parameter.shape, generator=generator) for parameter in model.parameters()]
    factor = norm / torch.nn.utils.get_total_norm(gradients)
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient * factor


def copy_parameters(model):
    """Return copies of the parameters of the packed `model`, by transformers' name."""
    return {name: parameter.detach().clone() for name, parameter in model.transformers_model.named_parameters()}


def copy_state(optimizer):
    """Return copies of the state tensors of `optimizer`, by checkpoint key."""
    return {key: tensor.clone() for key, tensor in optimizer.state_dict().items()}


def find_changed_keys(before, after):
    """Return the keys whose tensors in `before` and `after` are not exactly equal."""
    return {key for key, tensor in before.items() if not torch.equal(tensor, after[key])}


def assert_states_close(optimizer, reference_optimizer):
    """Compare all state but the loss scaler's. The tolerance is relative, since second moments are near 1e-8."""
    actual, expected = optimizer.state_dict(), reference_optimizer.state_dict()
    assert actual.keys() == expected.keys()
    for key in expected.keys() - LOSS_SCALER_KEYS:
        assert (actual[key] - expected[key]).norm() <= 1e-4 * expected[key].norm(), key


def test_optimizer_names_are_read_from_the_schema():
    assert set(OPTIMIZER_NAMES) >= {"adamw", "lamb"}  # pytest would only skip the tests of an empty list


@for_each_optimizer
def test_clipping_matches_clip_grad_norm(optimizer_name):
    max_grad_norm = 2.0
    model, optimizer = build_model_and_optimizer(optimizer_name, max_grad_norm=max_grad_norm)
    reference_model, reference_optimizer = build_model_and_optimizer(optimizer_name, max_grad_norm=None)
    for seed, norm in enumerate(GRADIENT_NORMS):
        set_random_gradients(model, norm, seed)
        assert optimizer.step(LEARNING_RATE).item() == pytest.approx(norm, rel=1e-5)
        set_random_gradients(reference_model, norm, seed)
        torch.nn.utils.clip_grad_norm_(reference_model.parameters(), max_grad_norm)
        reference_optimizer.step(LEARNING_RATE)
    torch.testing.assert_close(copy_parameters(model), copy_parameters(reference_model), rtol=0, atol=1e-6)
    assert_states_close(optimizer, reference_optimizer)


@for_each_optimizer
@pytest.mark.parametrize("max_grad_norm", [None, 2.0])
@pytest.mark.parametrize(
    ("loss_scale", "expected_scales"),
    [(None, [2**16, 2**16, 2**15, 2**15]), (128.0, [128] * 4)],
    ids=["dynamic", "static"],
)
def test_fp16_unscaling_matches_unscaled_gradients(optimizer_name, max_grad_norm, loss_scale, expected_scales):
    world_size = 2  # the gradient is the sum of the ranks' scaled means
    model, optimizer = build_model_and_optimizer(
        optimizer_name, torch.float16, world_size, max_grad_norm=max_grad_norm, loss_scale=loss_scale
    )
    reference_model, reference_optimizer = build_model_and_optimizer(optimizer_name, max_grad_norm=max_grad_norm)
    norms = [30.0, torch.inf, 0.5, 5.0]  # the overflow halves a dynamic scale
    for seed, (norm, scale) in enumerate(zip(norms, expected_scales, strict=True)):
        assert optimizer.gradient_scale == scale * world_size
        set_random_gradients(model, norm * scale * world_size, seed)
        assert optimizer.step(LEARNING_RATE).item() == pytest.approx(norm, rel=1e-5)
        set_random_gradients(reference_model, norm, seed)
        reference_optimizer.step(LEARNING_RATE)
    torch.testing.assert_close(copy_parameters(model), copy_parameters(reference_model), rtol=0, atol=1e-6)
    assert_states_close(optimizer, reference_optimizer)


@for_each_optimizer
@pytest.mark.parametrize("nonfinite_value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("dtype", "expected_changes"),
    [(torch.float32, {"skipped"}), (torch.float16, {"skipped", *LOSS_SCALER_KEYS})],
    ids=["fp32", "fp16"],
)
def test_nonfinite_gradient_changes_only_the_skip_counter_and_loss_scaler(
    optimizer_name, nonfinite_value, dtype, expected_changes
):
    model, optimizer = build_model_and_optimizer(optimizer_name, dtype)
    set_random_gradients(model, norm=1.0, seed=0)
    optimizer.step(LEARNING_RATE)  # so that the state is nonzero
    parameters, state = copy_parameters(model), copy_state(optimizer)
    set_random_gradients(model, norm=1.0, seed=1)
    next(model.parameters()).grad[0, 0] = nonfinite_value  # all other gradients are finite, and must be ignored too
    assert not optimizer.step(LEARNING_RATE).isfinite()
    assert not find_changed_keys(parameters, copy_parameters(model))
    assert find_changed_keys(state, copy_state(optimizer)) == expected_changes
    assert optimizer.skipped_steps == 1


@for_each_optimizer
def test_weight_decay_applies_to_all_parameters_except_vectors(optimizer_name):
    model, optimizer = build_model_and_optimizer(optimizer_name, weight_decay=0.1)
    before = copy_parameters(model)
    set_random_gradients(model, norm=0.0, seed=0)
    optimizer.step(LEARNING_RATE)
    after = copy_parameters(model)
    decayed_names = {name for name in before if "bias" not in name and "LayerNorm" not in name}
    assert find_changed_keys(before, after) == decayed_names
    assert all(after[name].norm() < before[name].norm() for name in decayed_names)


def test_lamb_matches_the_formulas_of_its_paper():
    model, optimizer = build_model_and_optimizer("lamb", max_grad_norm=None)
    weight_decay = 0.01
    expected = {name: parameter.double().numpy() for name, parameter in copy_parameters(model).items()}
    moments = dict.fromkeys(expected, (0, 0))
    for step in (1, 2, 3):
        for parameter in model.parameters():  # a skipped step must not affect the later ones
            parameter.grad = torch.full_like(parameter, torch.nan)
        optimizer.step(LEARNING_RATE)
        for fused in model.fused_parameters:
            fused.parameter.grad = torch.randn_like(fused.parameter)
            for name, gradient in fused.split_by_name(fused.parameter.grad).items():
                x, g = expected[name], gradient.double().numpy()  # the paper's notation
                m, v = moments[name]
                m = 0.9 * m + 0.1 * g
                v = 0.999 * v + 0.001 * g * g
                moments[name] = m, v
                update = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-6)
                if x.ndim > 1:
                    update += weight_decay * x
                    update *= np.linalg.norm(x) / np.linalg.norm(update)
                expected[name] = x - LEARNING_RATE * update
        optimizer.step(LEARNING_RATE)
    for name, parameter in copy_parameters(model).items():
        np.testing.assert_allclose(parameter, expected[name], atol=2e-6)
