"""Keys of a pasted `bert_config.json` or `config.json` that have no effect."""

import json
from pathlib import Path

import jsonschema
from support import FP32_NO_DROPOUT, read_model_bytes, resolve_job_file, run_cli

IGNORED_SETTINGS = {
    f"bert_model_config.{key}": value
    for key, value in {
        "directionality": "bidi",
        "pooler_fc_size": 768,
        "pooler_num_attention_heads": 12,
        "pooler_type": "first_token_transform",
        "architectures": ["BertForMaskedLM"],
        "transformers_version": "4.6.0.dev0",
        "gradient_checkpointing": False,
        "torch_dtype": "float32",
        "id2label": {"0": "positive"},
    }.items()
}


def test_ignored_keys_change_neither_the_identity_nor_the_export(write_job_file, reference_run):
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT), "--stop-at-step=2", status=75)
    path = write_job_file(FP32_NO_DROPOUT, IGNORED_SETTINGS)
    run_cli("pretrain", path)
    assert read_model_bytes("runs/test") == read_model_bytes(reference_run)
    assert Path("runs/test/model/config.json").read_text() == (reference_run / "model/config.json").read_text()
    jsonschema.validate(json.loads(path.read_text()), run_cli("schema").parse_json())


def test_ignored_keys_do_not_change_the_fast_recipe(write_job_file):
    expected_job = resolve_job_file(write_job_file({"recipe": "fast", "training": {"total_training_steps": 1}}))
    path = write_job_file({"recipe": "fast", "training": {"total_training_steps": 1}}, IGNORED_SETTINGS)
    assert resolve_job_file(path) == expected_job


def test_exported_config_is_a_valid_model_section(write_job_file, reference_run):
    model_section = json.loads((reference_run / "model/config.json").read_text())
    run_cli("pretrain", write_job_file({"bert_model_config": model_section}), "--stop-at-step=1", status=75)
