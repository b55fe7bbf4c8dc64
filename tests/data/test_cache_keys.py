"""A warm cache gives what an empty one does, after any change that affects the tokens."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import xxhash
from sample_corpus import BERT_TEXT, SINGLE_LINE_ROWS, prepare_store, read_documents, write_file
from support import run_cli, run_expecting_input_error
from tokenizers import AddedToken

from bertjob.config.schema import DatasetConfig
from bertjob.data import cache_keys, paragraph_batches
from bertjob.data.pipeline import prepare_token_store
from bertjob.data.tokenizer import WordPieceTokenizer, load_saved_tokenizer, load_tokenizer


def count_cached_files(pattern):
    return len(list(Path("cache").rglob(pattern)))


def prepare_documents(tokenizer, cache_name="cache"):
    """Return the documents of `bert.txt` with `tokenizer`, prepared in the directory `cache_name`."""
    source = DatasetConfig(path=str(Path("bert.txt").absolute()))
    return read_documents(prepare_token_store(source, tokenizer, Path(cache_name), 1))


def test_renamed_file_is_read_in_its_new_format(write_job_file):
    rows = [f"{index},{row.replace(',', '').replace('"', '')}" for index, row in enumerate(SINGLE_LINE_ROWS)]
    write_file("rows.txt", "\n".join(["row id,text", *rows]))
    job_path = write_job_file({"data.datasets.text": {"path": "rows.txt", "layout": "line"}})
    assert run_cli("prepare", job_path, "--json").parse_json()["datasets"]["text"]["read_as"] == {"text by line": 1}

    Path("rows.txt").rename("rows.csv")
    command = "prepare", write_job_file({"data.datasets.text": {"path": "rows.csv", "layout": "line"}}), "--json"
    report = run_cli(*command).parse_json()
    assert report["datasets"]["text"]["read_as"] == {"csv by line": 1}
    assert report == run_cli(*command, "--cache-dir=empty").parse_json()


def test_layout_is_detected_again_when_a_file_becomes_the_only_one(write_job_file, monkeypatch):
    monkeypatch.setattr("bertjob.data.tokenization_tasks.MAX_GROUPED_FILE_COST", 0)
    write_file("texts/lines.txt", "\n".join(SINGLE_LINE_ROWS[:3]))
    write_file("texts/other.txt", BERT_TEXT)
    job_path = write_job_file({"data.datasets.text": "texts"})
    run_cli("prepare", job_path)
    Path("texts/other.txt").unlink()
    assert '"layout"' in run_expecting_input_error("prepare", job_path)


@pytest.mark.parametrize(
    ("module", "name", "value", "expected_chunk_count"),
    [
        (cache_keys, "READER_VERSION", 0, 1),  # the paragraphs are the same, so their chunk is reused
        (cache_keys, "ENCODER_VERSION", 0, 2),
        (cache_keys, "version", lambda _: "0.1", 2),  # of sentencex
        (paragraph_batches, "MAX_PARAGRAPH_LENGTH", 20, 2),
    ],
)
def test_new_code_version_rebuilds_the_store(vocab_file, monkeypatch, module, name, value, expected_chunk_count):
    original_store = prepare_store(vocab_file, write_file("bert.txt", BERT_TEXT))
    monkeypatch.setattr(module, name, value)
    assert prepare_store(vocab_file, "bert.txt").fingerprint == original_store.fingerprint
    assert (count_cached_files("store-v2-*"), count_cached_files("*.npz")) == (2, expected_chunk_count)


@pytest.mark.parametrize(("name", "value"), [("max_input_chars_per_word", 4), ("continuing_subword_prefix", "@@")])
def test_wordpiece_setting_outside_the_fingerprint_is_in_the_key(vocab_file, name, value):
    write_file("bert.txt", BERT_TEXT)
    tokenizer = load_tokenizer(str(vocab_file))
    original_documents = prepare_documents(tokenizer)
    setattr(tokenizer.transformers_tokenizer.backend_tokenizer.model, name, value)
    changed_tokenizer = WordPieceTokenizer(tokenizer.transformers_tokenizer)
    assert changed_tokenizer.fingerprint == tokenizer.fingerprint
    assert prepare_documents(changed_tokenizer) == prepare_documents(changed_tokenizer, "empty") != original_documents


def test_flags_of_an_added_token_are_in_the_key(vocab_file):
    write_file("bert.txt", BERT_TEXT)
    documents = []
    for single_word in (False, True):
        transformers_tokenizer = load_tokenizer(str(vocab_file)).transformers_tokenizer
        transformers_tokenizer.add_tokens([AddedToken("ell", single_word=single_word)])
        documents.append(prepare_documents(WordPieceTokenizer(transformers_tokenizer)))
    assert documents[0] != documents[1]


def test_padding_truncation_and_saving_do_not_change_the_key(vocab_file):
    write_file("bert.txt", BERT_TEXT)
    tokenizer = load_tokenizer(str(vocab_file))
    prepare_documents(tokenizer)
    tokenizer.save_pretrained(Path("saved"))
    prepare_documents(load_saved_tokenizer(Path("saved")))
    tokenizer.transformers_tokenizer.backend_tokenizer.enable_padding(length=64)
    tokenizer.transformers_tokenizer.backend_tokenizer.enable_truncation(8)
    prepare_documents(WordPieceTokenizer(tokenizer.transformers_tokenizer))
    assert count_cached_files("store-*") == 1


def test_fingerprint_identifies_the_input_and_content_fingerprint_the_arrays(vocab_file):
    def hash_json(content):
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]

    store = prepare_store(vocab_file, write_file("bert.txt", BERT_TEXT), layout="blank_lines")
    digest, tokenizer = xxhash.xxh3_128_hexdigest(BERT_TEXT.encode()), load_tokenizer(str(vocab_file))
    assert store.fingerprint == hash_json([hash_json([digest, {"layout": "blank_lines"}, tokenizer.fingerprint])])

    equal_store = prepare_store(vocab_file, write_file("utf16.txt", BERT_TEXT.encode("utf-16")))
    assert equal_store.fingerprint != store.fingerprint
    assert equal_store.content_fingerprint == store.content_fingerprint
    assert prepare_store(vocab_file, "bert.txt", layout="line").content_fingerprint != store.content_fingerprint


def test_version_1_directories_are_neither_read_nor_deleted(vocab_file):
    fingerprint = prepare_store(vocab_file, write_file("bert.txt", BERT_TEXT)).fingerprint
    shutil.rmtree("cache")
    old_paths = [write_file(f"cache/{name}", "old") for name in (f"store-v1-{fingerprint}/tokens", "parts-v1/0.npz")]
    prepare_store(vocab_file, "bert.txt")
    assert [Path(path).read_text() for path in old_paths] == ["old", "old"]
