"""A tokenizer's casing, and the agreement of its files going in and coming out."""

import json
import unicodedata
from pathlib import Path

import pytest
from multilingual_text import SENTENCES, write_corpus
from support import list_checkpoints, resolve_job_file, run_cli, run_expecting_input_error
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from bertjob.data.tokenizer import SPECIAL_TOKENS, load_job_tokenizer, load_saved_tokenizer, load_tokenizer

UNCASED_TOKENS = ["the", "cafe", "is", "open", "."]
CASED_TOKENS = [*UNCASED_TOKENS, "The"]
ACCENTED_TOKENS = [*UNCASED_TOKENS, "café"]


def write_tokenizer_directory(tokens, **config):
    """Write a `vocab.txt` of `tokens` and a `tokenizer_config.json` of `config` to the directory `tok`."""
    Path("tok").mkdir()
    Path("tok/vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *tokens]) + "\n")
    Path("tok/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"} | config))


def update_json(file_name, **changes):
    path = Path("tok", file_name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.fixture
def write_tokenizer_job(write_job_file):
    """A function that writes a job for the tokenizer `tok` and a corpus of `sentences`."""

    def write(sentences=("The cafe is open.",), **changes):
        data = {"data.datasets.text": write_corpus(sentences), "validation.path": "validation.txt"}
        Path("validation.txt").write_text(" ".join(reversed(sentences[0].split())))
        return write_job_file({"bert_token_file": "./tok"}, data, changes)

    return write


@pytest.fixture
def saved_tokenizer():
    """Save a cased tokenizer, with all three of its files, to the directory `tok`."""
    Path("cased.txt").write_text("\n".join([*SPECIAL_TOKENS, *CASED_TOKENS]))
    load_tokenizer("cased.txt").save_pretrained(Path("tok"))


@pytest.mark.parametrize(
    ("tokens", "config", "text", "key", "value", "expected_tokens"),
    [
        (CASED_TOKENS, {"do_lower_case": True}, "The cafe", "do_lower_case", False, ["The", "cafe"]),
        (CASED_TOKENS, {"do_lower_case": True}, "The cafe", "do_lower_case", True, ["the", "cafe"]),
        (UNCASED_TOKENS, {"do_lower_case": False}, "The cafe", "do_lower_case", True, ["the", "cafe"]),
        (ACCENTED_TOKENS, {"do_lower_case": True}, "The café", "strip_accents", False, ["the", "café"]),
        (UNCASED_TOKENS, {"strip_accents": False}, "The café", "strip_accents", True, ["the", "cafe"]),
    ],
)
def test_contradiction_is_rejected_until_the_job_settles_it(
    write_tokenizer_job, tokens, config, text, key, value, expected_tokens
):
    write_tokenizer_directory(tokens, **config)
    sentences = [f"{text} is open."]
    assert f"Set {key} in the job" in run_expecting_input_error("pretrain", write_tokenizer_job(sentences))
    run_cli("prepare", write_tokenizer_job(sentences), "--set", "data.max_unknown_rate=1")

    job_path = write_tokenizer_job(sentences, **{key: value})
    run_cli("pretrain", job_path)
    assert AutoTokenizer.from_pretrained("runs/test/model").tokenize(text) == expected_tokens
    assert Tokenizer.from_file("runs/test/model/tokenizer.json").encode(text).tokens[1:-1] == expected_tokens
    fingerprint = load_job_tokenizer(resolve_job_file(job_path)).fingerprint
    assert load_tokenizer("runs/test/model").fingerprint == fingerprint
    assert load_saved_tokenizer(list_checkpoints("runs/test")[-1]).fingerprint == fingerprint


@pytest.mark.parametrize(("tokens", "do_lower_case"), [(CASED_TOKENS, True), (UNCASED_TOKENS, False)])
def test_contradiction_that_loses_no_text_is_accepted(write_tokenizer_job, tokens, do_lower_case):
    write_tokenizer_directory(tokens, do_lower_case=do_lower_case)
    run_cli("prepare", write_tokenizer_job(["the cafe is open."]))


@pytest.mark.parametrize("tokens", [UNCASED_TOKENS, CASED_TOKENS, ACCENTED_TOKENS, ["바다", "cafe"]])
def test_directory_without_settings_equals_its_vocab_file(tokens):
    write_tokenizer_directory(tokens)
    tokenizer = load_tokenizer("tok")
    assert tokenizer.fingerprint == load_tokenizer("tok/vocab.txt").fingerprint
    assert tokenizer.transformers_tokenizer.tokenize(" ".join(tokens)) == tokens
    Path("tok/vocab.txt").write_bytes(Path("tok/vocab.txt").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_tokenizer("tok").fingerprint == tokenizer.fingerprint


@pytest.mark.usefixtures("saved_tokenizer")
@pytest.mark.parametrize("deleted_file", ["vocab.txt", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("has_model_config", [False, True])
def test_files_that_name_no_class_are_loaded_as_bert(deleted_file, has_model_config):
    Path("tok/tokenizer_config.json").write_text('{"do_lower_case": false}')
    if has_model_config:
        update_json("config.json", hidden_size=32)
    Path("tok", deleted_file).unlink()
    assert load_tokenizer("tok").fingerprint == load_tokenizer("cased.txt").fingerprint


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": True}])
def test_vocabulary_of_jamo_decomposes_syllables(write_tokenizer_job, settings):
    jamo = sorted(set(unicodedata.normalize("NFD", "".join(SENTENCES["korean"]))) - {" "})
    write_tokenizer_directory(["TV", *jamo, *(f"##{character}" for character in jamo)])
    job_path = write_tokenizer_job(SENTENCES["korean"], bert_token_file="tok/vocab.txt", **settings)
    assert run_cli("prepare", job_path, "--json").parse_json()["datasets"]["text"]["unknown_rate"] == 0


@pytest.mark.parametrize("key", ["unk_token", "mask_token"])
def test_special_token_outside_the_vocabulary_is_rejected(write_tokenizer_job, key):
    write_tokenizer_directory(UNCASED_TOKENS, **{key: "<other>"})
    assert f"{key} is '<other>'" in run_expecting_input_error("pretrain", write_tokenizer_job())


@pytest.mark.usefixtures("saved_tokenizer")
@pytest.mark.parametrize(
    ("file_name", "change", "expected_message"),
    [
        ("vocab.txt", [*CASED_TOKENS, "new"], "vocab.txt has 12 tokens, but tokenizer.json has 11"),
        ("vocab.txt", CASED_TOKENS[::-1], "id 5 is 'The' in vocab.txt, but 'the' in tokenizer.json"),
        ("tokenizer_config.json", {"do_lower_case": True}, "do_lower_case is true in tokenizer_config.json"),
        ("tokenizer_config.json", {"tokenize_chinese_chars": False}, "tokenize_chinese_chars is false"),
        ("tokenizer_config.json", {"unk_token": "[PAD]"}, "but '[UNK]' in tokenizer.json"),
        ("special_tokens_map.json", {"mask_token": "[PAD]"}, "but '[PAD]' in special_tokens_map.json"),
        ("added_tokens.json", {"cafe": 11}, "'cafe' has id 11 in added_tokens.json"),
    ],
)
def test_files_that_disagree_are_rejected(write_tokenizer_job, file_name, change, expected_message):
    if file_name == "vocab.txt":
        Path("tok/vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *change]))
    else:
        update_json(file_name, **change)
    assert expected_message in run_expecting_input_error("prepare", write_tokenizer_job())


@pytest.mark.usefixtures("saved_tokenizer")
def test_job_key_settles_files_that_disagree(write_tokenizer_job):
    update_json("tokenizer_config.json", do_lower_case=True)
    report = run_cli("prepare", write_tokenizer_job(do_lower_case=False), "--json").parse_json()
    assert report["datasets"]["text"]["samples"][0].startswith("The cafe")


@pytest.mark.usefixtures("saved_tokenizer")
def test_custom_pipeline_survives_and_padding_and_truncation_do_not(write_tokenizer_job):
    backend = Tokenizer.from_file("tok/tokenizer.json")
    backend.normalizer = normalizers.NFKC()
    backend.enable_padding(length=64, direction="left")
    backend.enable_truncation(3)
    backend.save("tok/tokenizer.json")
    assert "not BERT's" in run_expecting_input_error("prepare", write_tokenizer_job(do_lower_case=True))
    run_cli("pretrain", write_tokenizer_job())
    expected_ids = [2, 10, 6, 7, 8, 3]
    assert Tokenizer.from_file("runs/test/model/tokenizer.json").encode("The ｃａｆｅ is open").ids == expected_ids
    encoding = AutoTokenizer.from_pretrained("runs/test/model")(["The ｃａｆｅ is open", "is"], padding=True)
    assert encoding["input_ids"] == [expected_ids, [2, 7, 3, 0, 0, 0]] and "token_type_ids" in encoding


def test_saved_vocab_file_has_each_token_on_the_line_of_its_id():
    write_tokenizer_directory(["the", "cafe", "the", "is"])
    tokenizer = load_tokenizer("tok")
    tokenizer.save_pretrained(Path("saved"))
    assert load_tokenizer("saved/vocab.txt").token_to_id.items() >= tokenizer.token_to_id.items()
    assert load_tokenizer("saved").fingerprint == tokenizer.fingerprint
