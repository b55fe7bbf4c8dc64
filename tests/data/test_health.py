"""The health report, and the removal of validation documents from the training data."""

import json
from pathlib import Path

import pytest
from multilingual_text import SENTENCES, write_corpus
from support import ROOT, run_cli, run_expecting_input_error

from bertjob.data.health import format_health_report
from bertjob.data.tokenizer import SPECIAL_TOKENS, load_tokenizer


def test_health_report_counts_duplicates_and_copies_of_validation_documents(write_job_file):
    documents = [f"The river is {index}.\nThe market is {index}." for index in range(10)]
    Path("train.txt").write_text("\n\n".join(documents + documents[:3]))
    Path("validation.jsonl").write_text('{"text": "THE RIVER is 0. The market  is 0."}\n{"text": ""}\n')
    job_path = write_job_file({"data.datasets.text": "train.txt", "validation.path": "validation.jsonl"})
    report = run_cli("prepare", job_path, "--json").parse_json()
    assert (report["documents"], report["sentences"], report["tokens"]) == (12, 24, 120)
    statistics = report["datasets"]["text"]
    assert (statistics["duplicates"], statistics["dropped"]) == (2, {"copies of validation documents": 2})
    assert statistics["epochs"] == pytest.approx(8 * 7 / 11, abs=0.01)

    job_path = write_job_file({"data.datasets.text": "train.txt", "validation.path": "train.txt"})
    assert "none is left" in run_expecting_input_error("prepare", job_path)


@pytest.mark.parametrize("has_added_token", [False, True])
def test_unknown_and_normalized_text_is_measured_in_characters(write_job_file, vocab_file, has_added_token):
    transformers_tokenizer = load_tokenizer(str(vocab_file)).transformers_tokenizer
    transformers_tokenizer.add_tokens(["c++"] * has_added_token)  # with one, whole sentences are tokenized
    transformers_tokenizer.save_pretrained("tok")
    document = "The café ri\u00adver. " + "to " * 43 + "x" * 299  # with a digit, 14 + 86 + 300 characters
    Path("long.txt").write_text("".join(f"{document}{index}\n\n" for index in range(10)))
    job_path = write_job_file({"data.datasets.text": "long.txt", "bert_token_file": "./tok"})
    assert "75.0% of the characters in text are unknown" in run_expecting_input_error("prepare", job_path)
    arguments = "prepare", job_path, "--set", "data.max_unknown_rate=0.8"
    statistics = run_cli(*arguments, "--json").parse_json()["datasets"]["text"]
    assert (statistics["characters"], statistics["unknown_rate"]) == (4000, 0.75)
    assert statistics["normalized"] == {"lowercased": 1 / 400, "stripped of marks": 1 / 400, "removed": 1 / 400}
    assert "0.25% lowercased, 0.25% stripped of marks, 0.25% removed" in run_cli(*arguments).stdout


def test_capitalized_foreign_words_are_tolerated_in_caseless_text(write_job_file):
    sentences = [*SENTENCES["chinese"], "我们学习 DNA。"]
    Path("tok").mkdir()
    Path("tok/vocab.txt").write_text(
        "\n".join([*SPECIAL_TOKENS, "dna", *sorted(set("".join(sentences)) - set(" DNA"))])
    )
    Path("tok/tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "do_lower_case": false}')
    job_path = write_job_file({"data.datasets.text": write_corpus(sentences), "bert_token_file": "./tok"})
    assert "do_lower_case: true would recover" in run_cli("prepare", job_path).stdout


def test_report_of_the_first_release_is_formatted():
    report = json.loads((ROOT / "tests/fixtures/format-1/run/data.json").read_text())
    assert any("unknown tokens: " in line for line in format_health_report(report))
