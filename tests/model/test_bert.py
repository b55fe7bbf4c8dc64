"""The packed BERT forward pass, eager and compiled, against transformers."""

from pathlib import Path

import pytest
import torch
from reference_model import (
    assert_same_gradients,
    build_packed_model,
    build_random_examples,
    build_small_model,
    compute_packed_gradients,
    compute_reference_gradients,
)
from support import BERT_HUB_NAME, FP32_NO_DROPOUT, read_metrics, resolve_job_file, run_cli
from transformers import BertForPreTraining

from bertjob.data.pipeline import prepare_data
from bertjob.data.tokenizer import load_tokenizer


@pytest.mark.parametrize("lengths", [[37, 5, 64, 18], [16], [3, 3], [40, 24]])
@pytest.mark.parametrize("layer_count", [1, 3])
def test_loss_and_gradients_match_transformers(lengths, layer_count):
    model, examples = build_small_model(layers=layer_count), build_random_examples(lengths)
    actual = compute_packed_gradients(build_packed_model(model), examples)
    assert_same_gradients(actual, compute_reference_gradients(model, examples), 2e-5)


def test_fp16_gradients_of_large_batch_match_transformers():
    model, examples = build_small_model(), build_random_examples([128] * 257)
    actual = compute_packed_gradients(build_packed_model(model, torch.float16), examples)
    assert_same_gradients(actual, compute_reference_gradients(model, examples), 0.005)


@pytest.mark.hub
def test_pretrained_bert_gradients_and_first_logged_step_match_transformers(write_job_file):
    pretrained_keys = {
        "use_pretrain": True,
        "bert_model_file": BERT_HUB_NAME,
        "bert_token_file": BERT_HUB_NAME,
        "bert_model_config": {},
    }
    job_file = write_job_file(pretrained_keys, FP32_NO_DROPOUT)
    model = BertForPreTraining.from_pretrained(BERT_HUB_NAME, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    data = prepare_data(resolve_job_file(job_file), load_tokenizer(BERT_HUB_NAME), Path("runs/prepared"), 1)
    examples = data.samplers[0].sample_examples(0, 7)
    expected = compute_reference_gradients(model, examples)
    assert_same_gradients(compute_packed_gradients(build_packed_model(model), examples), expected, 1e-4)

    run_cli("pretrain", job_file, "--set=training.total_training_steps=1")
    record = read_metrics("runs/test", "train")[0]
    loss, gradients = expected
    grad_norm = torch.cat([gradient.flatten().double() for gradient in gradients.values()]).norm().item()
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss, grad_norm), rel=1e-4)


@pytest.mark.parametrize("dropout_probability", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dynamo_tracing_preserves_gradients(dtype, dropout_probability, monkeypatch):
    torch.compiler.reset()
    compile_block = torch.compile
    monkeypatch.setattr(torch, "compile", lambda block, options: compile_block(block, backend="eager"))
    model = build_small_model(dropout_probability, dropout_probability)
    eager_model, traced_model = build_packed_model(model, dtype), build_packed_model(model, dtype)
    traced_model.compile_blocks()
    results = []
    for packed_model in (traced_model, eager_model):
        torch.manual_seed(0)
        results.append(compute_packed_gradients(packed_model, build_random_examples([37, 5, 18])))
    assert_same_gradients(*results, 2e-5)


def test_compiled_blocks_match_eager_without_recompiling():
    torch.compiler.reset()
    model = build_small_model(0.1, 0.1)
    eager_model, compiled_model = build_packed_model(model), build_packed_model(model)
    compiled_model.compile_blocks()
    compute_packed_gradients(compiled_model, build_random_examples([64] * 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed, lengths in enumerate([[37, 5, 64, 18], [9, 30], [100, 20, 20]]):
            results = []
            for packed_model in (compiled_model, eager_model):
                torch.manual_seed(seed)
                results.append(compute_packed_gradients(packed_model, build_random_examples(lengths, seed)))
            assert_same_gradients(*results, 2e-5)


def test_activation_checkpointing_preserves_gradients():
    packed_model = build_packed_model(build_small_model(0.1, 0.1))
    results = []
    for should_recompute in (False, True):
        packed_model.recompute_activations = should_recompute
        torch.manual_seed(1)
        results.append(compute_packed_gradients(packed_model, build_random_examples([37, 5, 64, 18])))
    assert_same_gradients(*results, 1e-7)
