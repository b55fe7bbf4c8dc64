"""Continued pretraining: loading a pretrained model, extending its vocabulary, and rejecting a mismatch."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from reference_model import build_padded_inputs
from support import read_metrics, run_cli, run_expecting_input_error
from training_runs import RUN_PATH, build_adaptation_settings
from transformers import AutoModel, BertForMaskedLM, BertForPreTraining


def test_adaptation_validates_before_and_after_and_matches_evaluate(write_job_file, reference_run):
    job_file = write_job_file(build_adaptation_settings(reference_run / "model"), {"training.precision": "fp32"})
    assert "Validation loss before" in run_cli("pretrain", job_file).stderr
    initial_record, *_, final_record = read_metrics(RUN_PATH, "validation")
    assert initial_record["step"] == 0
    assert final_record["loss"] < initial_record["loss"]
    metrics = run_cli("evaluate", job_file, "--model", RUN_PATH / "model", "--json").parse_json()
    assert metrics == run_cli("evaluate", job_file, "--json").parse_json()

    examples = run_cli("inspect", job_file, "--split=validation", "--examples=99", "--json").parse_json_lines()
    inputs = build_padded_inputs(examples)
    reference = BertForPreTraining.from_pretrained(RUN_PATH / "model")(**inputs)
    correct_count = (reference.prediction_logits.argmax(-1) == inputs["labels"]).sum()
    accuracy = correct_count / (inputs["labels"] >= 0).sum()
    assert metrics["loss"] == pytest.approx(reference.loss.item())
    assert final_record["loss"] == pytest.approx(reference.loss.item())
    assert metrics["mlm_accuracy"] == pytest.approx(accuracy.item())


def test_added_tokens_start_from_their_subwords_and_missing_heads_are_initialized(
    write_job_file, reference_run, token_to_id
):
    pretrained_model = BertForMaskedLM.from_pretrained(reference_run / "model")
    pretrained_model.save_pretrained("mlm_only")
    Path("new.txt").write_text("zebra zebra")
    run_cli("vocab", "new.txt", "--extend", reference_run / "model", "--output", "extended")
    job_file = write_job_file(
        build_adaptation_settings("mlm_only"), {"bert_token_file": "extended", "training.learning_rate": 1e-12}
    )
    # Without the model's tokenizer, the added tokens cannot be identified.
    assert "does not belong" in run_expecting_input_error("pretrain", job_file)
    shutil.copy(reference_run / "model/vocab.txt", "mlm_only")
    assert "no pooler and no NSP head" in run_cli("pretrain", job_file).stderr

    embeddings = AutoModel.from_pretrained(RUN_PATH / "model").get_input_embeddings().weight
    pretrained_embeddings = pretrained_model.get_input_embeddings().weight
    subword_ids = [token_to_id[subword] for subword in ("z", "##e", "##b", "##r", "##a")]
    added_embedding = pretrained_embeddings[subword_ids].mean(0, keepdim=True)
    torch.testing.assert_close(embeddings, torch.cat([pretrained_embeddings, added_embedding]))
    assert "nsp_loss" not in run_cli("evaluate", job_file, "--model", "mlm_only", "--json").parse_json()


def test_tokenizer_of_another_model_is_rejected(write_job_file, reference_run, token_to_id):
    Path("reversed.txt").write_text("\n".join(reversed(token_to_id)))
    job_file = write_job_file(build_adaptation_settings(reference_run / "model"), {"bert_token_file": "reversed.txt"})
    assert "does not belong" in run_expecting_input_error("pretrain", job_file)


def test_shape_that_contradicts_the_pretrained_model_is_rejected(write_job_file, reference_run):
    job_file = write_job_file(
        build_adaptation_settings(reference_run / "model"), {"bert_model_config": {"hidden_size": 64}}
    )
    assert "hidden_size: 64, but" in run_expecting_input_error("pretrain", job_file)


def test_unsupported_model_type_is_rejected(write_job_file):
    Path("other").mkdir()
    Path("other/config.json").write_text(json.dumps({"model_type": "roberta"}))
    stderr = run_expecting_input_error("pretrain", write_job_file(build_adaptation_settings("other")))
    assert "model_type='roberta'; bertjob supports only 'bert'" in stderr
