"""Rejection of a model that cannot fit in memory."""

from pathlib import Path

import pytest
from support import run_cli, run_expecting_input_error
from transformers import BertConfig, BertForPreTraining

from bertjob.model.loading import get_model_family


def test_parameter_count_equals_that_of_transformers():
    config = BertConfig(
        vocab_size=101,
        hidden_size=14,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=19,
        max_position_embeddings=23,
        type_vocab_size=5,
    )
    assert get_model_family(config).count_parameters(config) == BertForPreTraining(config).num_parameters()


@pytest.mark.parametrize("options", [[], ["--dry-run"], ["--set=recipe=fast"]])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", 2**22),
        ("hidden_size", 10**30),
        ("intermediate_size", 10**12),
        ("max_position_embeddings", 10**12),
        ("type_vocab_size", 10**12),
        ("num_hidden_layers", 10**9),
    ],
)
def test_oversized_model_is_rejected_before_data_is_prepared(write_job_file, key, value, options):
    path = write_job_file({f"bert_model_config.{key}": value})
    stderr = run_expecting_input_error("pretrain", path, *options)
    assert f"bert_model_config.{key}" in stderr and "micro_batch_size" not in stderr
    assert not list(Path().glob("runs/prepared/store-*"))


@pytest.mark.parametrize("command", [["pretrain"], ["pretrain", "--dry-run"], ["doctor"]])
def test_optimizer_state_counts_toward_the_memory(write_job_file, monkeypatch, command):
    path = write_job_file({"bert_model_config.num_hidden_layers": 100})  # 3.6 MB of parameters
    monkeypatch.setattr("bertjob.model.memory.get_total_memory", lambda device: 10_000_000)
    assert "Lower bert_model_config.num_hidden_layers (100)" in run_expecting_input_error(*command, path)
    run_cli("pretrain", write_job_file(), "--stop-at-step=1", status=75)
