"""The exported transformers directory and its model card."""

from pathlib import Path

from support import list_checkpoints, read_metrics, read_model_bytes, run_cli, run_expecting_input_error
from transformers import AutoModel, BertForPreTraining, pipeline


def test_exported_model_loads_as_a_stock_bert(reference_run, token_to_id):
    model_directory = reference_run / "model"
    model, loading_info = BertForPreTraining.from_pretrained(model_directory, output_loading_info=True)
    assert not any(loading_info.values())
    assert (model.config.vocab_size, model.config.pad_token_id) == (len(token_to_id), token_to_id["[PAD]"])
    assert type(AutoModel.from_pretrained(model_directory)).__name__ == "BertModel"
    assert pipeline("fill-mask", str(model_directory))("The [MASK] is")[0]["token_str"] in token_to_id


def test_model_card_reports_the_token_count(reference_run):
    token_count = read_metrics(reference_run, "train")[-1]["tokens"]
    assert f"{token_count:,} tokens" in (reference_run / "model/README.md").read_text()


def test_exported_files_contain_no_local_paths(reference_run):
    temporary_root = reference_run.parents[1]  # the corpus and the tokenizer are under it too
    for path in (reference_run / "model").iterdir():
        assert str(temporary_root).encode() not in path.read_bytes()


def test_export_command_exports_any_checkpoint_to_a_new_directory(reference_run):
    run_cli("export", list_checkpoints(reference_run)[-1], "--output", "last/model")
    run_cli("export", list_checkpoints(reference_run)[0], "--output", "first/model")
    assert read_model_bytes("last") == read_model_bytes(reference_run) != read_model_bytes("first")
    assert "already exists" in run_expecting_input_error("export", reference_run, "--output", "last")


def test_model_card_escapes_control_characters(write_job_file, corpus_file):
    name = "a\x1b[31m\x00\x07\x9b\u202e\r\n# b"
    run_cli("pretrain", write_job_file({"name": name, "data.datasets": {name: corpus_file}}), "--output-dir=run")
    model_card = Path("run/model/README.md").read_bytes().decode()
    assert model_card.replace("\n", "").isprintable()
    assert model_card.count(r"a\\x1b\[31m\\x00\\x07\\x9b\\u202e \# b") == 2
