"""Error messages for invalid jobs."""

from contextlib import suppress

import pytest
from support import run_expecting_input_error

from bertjob import BertJobConfiguration, InputError
from bertjob.config.schema import iterate_sections


def test_all_validation_errors_are_reported_together(write_job_file):
    path = write_job_file(
        {
            "training.lerning_rate": 1,
            "training.warmup_proportion": 2,
            "training.seed": True,
            "max_seq_length": 64,
            "bert_model_config.num_attention_heads": 5,
            "bert_model_config.position_embedding_type": "relative_key",
            "data.datasets": {"missing": "nonexistent", "misspelled": {"path": "x", "layuot": "line"}},
            "data.max_seq_length": 600,
        }
    )
    message = run_expecting_input_error("pretrain", path)
    for expected in [
        "training.lerning_rate: unknown key; did you mean learning_rate?",
        "did you mean data.max_seq_length?",
        "did you mean layout?",
        "training.warmup_proportion: should be less than or equal to 1, not 2",
        "training.seed: should be a valid integer, not True",
        "32 is not a multiple of num_attention_heads (5)",
        "position_embedding_type: should be 'absolute'",
        "data.datasets.missing: no file or directory matches",
        "600 is more than the model's max_position_embeddings (512)",
    ]:
        assert expected in message


@pytest.mark.parametrize(
    "key",
    [
        "name",
        "data",
        "data.datasets",
        "data.datasets.text",
        "training",
        "training.betas",
        "phases",
        "validation",
        "bert_model_config",
    ],
)
@pytest.mark.parametrize("value", [3.5, [None], {"choice": [1]}, [{"share": "x"}]])
def test_type_error_names_the_key(write_job_file, key, value):
    assert f"- {key}" in run_expecting_input_error("prepare", write_job_file({key: value}))


@pytest.mark.parametrize("column", [["title", "text"], {"name": "text"}, [], -1])
def test_invalid_column_names_the_key(write_job_file, corpus_file, column):
    path = write_job_file({"data.datasets.text": {"path": corpus_file, "column": column}})
    assert "- data.datasets.text.column: should be" in run_expecting_input_error("prepare", path)


@pytest.mark.parametrize("value", [["a", "b"], [[{}]], {"a": [1]}, "a\0b", "\ud800", "", 10**400, -1, None, True])
def test_no_value_of_any_key_raises_an_unexpected_exception(write_job_file, value):
    path = write_job_file({"phases": [{"share": 1}], "recipe": "fast"})
    for prefix, section in iterate_sections():
        for name in section.model_fields:
            configuration = BertJobConfiguration(path)
            configuration.set_value(prefix.replace("NAME", "text").replace("N", "0") + name, value)
            with suppress(InputError):
                configuration.resolve_job()


@pytest.mark.parametrize(
    ("key", "expected_suggestion"),
    [
        ("training.max_steps", "total_training_steps"),
        ("training.lr", "learning_rate"),
        ("training.learningRate", "learning_rate"),
        ("training.per_device_train_batch_size", "global_batch_size (over all devices)"),
        ("training.warmup_steps", "warmup_proportion (a fraction of the steps)"),
        ("training.mlm_probability", "data.masked_lm_prob"),
        ("data.max_seq_lenght", "max_seq_length"),
        ("bert_model_config.gradient_checkpointing", "training.activation_checkpointing"),
        ("training.max_tokens", None),
        ("bert_model_config.max_tokens", None),
        ("training.min_learning_rate", None),
        ("data.min_seq_length", None),
        ("bert_model_config.embedding_size", None),
    ],
)
def test_unknown_key_gets_a_suggestion_only_for_a_misspelling_or_synonym(write_job_file, key, expected_suggestion):
    stderr = run_expecting_input_error("prepare", write_job_file({key: True}))
    if expected_suggestion:
        assert f"{key}: unknown key; did you mean {expected_suggestion}?" in stderr
    else:
        assert f"{key}: unknown or unsupported key" in stderr
