"""The config of a pretrained model, and which of its modules are untrained or dropped."""

import json
import shutil
from pathlib import Path

import pytest
from support import read_log, run_cli, run_expecting_input_error
from training_runs import RUN_PATH, build_adaptation_settings
from transformers import BertForSequenceClassification

NO_NSP = {"data.next_sentence": False, "training.total_training_steps": 2}


def copy_model(run_path, changes):
    """Copy the model of `run_path` to `pretrained`, with `changes` to its config. `None` removes a key."""
    shutil.copytree(run_path / "model", "pretrained")
    path = Path("pretrained/config.json")
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))
    return "pretrained"


def read_model_card(run_path):
    """Return the model card of the run at `run_path`."""
    return Path(run_path, "model/README.md").read_text()


@pytest.mark.parametrize(("key", "value"), [("hidden_act", "relu"), ("layer_norm_eps", 1e-5)])
def test_key_that_changes_the_pretrained_function_is_rejected(write_job_file, reference_run, key, value):
    settings = build_adaptation_settings(reference_run / "model") | {"bert_model_config": {key: value}}
    assert f"bert_model_config.{key}: {value}, but" in run_expecting_input_error("pretrain", write_job_file(settings))


def test_dropout_may_differ_from_the_pretrained_model(write_job_file, reference_run):
    model_section = {"hidden_act": "gelu", "hidden_dropout_prob": 0.25}
    settings = build_adaptation_settings(reference_run / "model") | {"bert_model_config": model_section}
    run_cli("pretrain", write_job_file(settings, NO_NSP))
    assert json.loads((RUN_PATH / "model/config.json").read_text())["hidden_dropout_prob"] == 0.25
    assert "Untrained" not in read_model_card(RUN_PATH)  # the reference run trained all heads


@pytest.mark.parametrize("file_name", ["config.json", "bert_config.json"])
def test_config_without_model_type_is_a_bert(write_job_file, reference_run, file_name):
    name = copy_model(reference_run, {"model_type": None, "architectures": None, "directionality": "bidi"})
    Path(name, "config.json").rename(Path(name, file_name))
    Path(name, "tokenizer.json").unlink()
    Path(name, "tokenizer_config.json").write_text('{"do_lower_case": true}')
    job_file = write_job_file()
    expected_metrics = run_cli("evaluate", job_file, "--model", reference_run / "model", "--json").parse_json()
    actual_metrics = run_cli("evaluate", job_file, "--model", name, f"--set=bert_token_file={name}", "--json")
    assert actual_metrics.parse_json() == expected_metrics


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": None, "architectures": ["RobertaModel"]}, "does not describe a BERT"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        ({"intermediate_size": 10**12}, "pretrained has intermediate_size=1000000000000"),
    ],
)
def test_unusable_pretrained_config_is_rejected(write_job_file, reference_run, changes, expected_message):
    name = copy_model(reference_run, changes)
    assert expected_message in run_expecting_input_error("evaluate", write_job_file(), "--model", name)


def test_untrained_modules_are_reported_until_a_run_trains_them(write_job_file):
    run_cli("pretrain", write_job_file(NO_NSP), "--output-dir=first")
    settings = build_adaptation_settings("first/model")
    run_cli("pretrain", write_job_file(settings, NO_NSP), "--output-dir=second")
    for run_path in ("first", "second"):
        assert "Left untrained, because data.next_sentence is false: pooler, NSP head" in read_log(run_path)
        assert "Untrained, with random parameters: pooler, NSP head." in read_model_card(run_path)
    run_cli("pretrain", write_job_file(settings), "--output-dir=third")
    assert "Untrained" not in read_model_card("third") and "Left untrained" not in read_log("third")


def test_dropped_classifier_is_reported_and_absent_from_the_export(write_job_file, reference_run):
    shutil.copytree(reference_run / "model", "classifier")
    BertForSequenceClassification.from_pretrained(
        reference_run / "model", id2label={0: "up", 1: "flat", 2: "down"}, problem_type="single_label_classification"
    ).save_pretrained("classifier")
    run_cli("pretrain", write_job_file(build_adaptation_settings("classifier"), NO_NSP))
    model_card = read_model_card(RUN_PATH)
    assert "Dropped from the pretrained model: classifier" in read_log(RUN_PATH)
    assert "Dropped from the pretrained model: classifier." in model_card
    assert "Untrained, with random parameters: NSP head." in model_card
    run_cli("export", RUN_PATH, "--output=exported/model")
    assert read_model_card("exported") == model_card
    for run_path in (RUN_PATH, Path("exported")):
        assert (run_path / "model/config.json").read_text() == (reference_run / "model/config.json").read_text()
