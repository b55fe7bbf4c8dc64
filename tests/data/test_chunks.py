"""Parallel tokenization, and the reuse of cached chunks."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from make_corpus import as_bert_text, make_documents
from sample_corpus import (
    BERT_TEXT,
    DOCUMENTS,
    JSONL,
    SINGLE_LINE_ROWS,
    encode_reference_documents,
    prepare_store,
    read_documents,
    write_file,
)
from support import BERTJOB_COMMAND, Process, run_cli, run_expecting_input_error

from bertjob.data import paragraph_batches, tokenization_tasks
from bertjob.data.sentence_encoder import SentenceEncoder
from bertjob.data.tokenizer import load_tokenizer
from bertjob.data.worker_pool import open_pool
from bertjob.errors import AmbiguousInputError


def read_chunk_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("runs/prepared").rglob("*.npz")}


def test_store_does_not_depend_on_worker_count_or_chunk_size(vocab_file, monkeypatch):
    monkeypatch.setattr(paragraph_batches, "CHUNK_CHARACTERS", 700)
    monkeypatch.setattr(paragraph_batches, "MAX_PARAGRAPH_LENGTH", 150)
    monkeypatch.setattr(tokenization_tasks, "MAX_SINGLE_WORKER_COST", 0)
    monkeypatch.setattr(tokenization_tasks, "MAX_IN_PROCESS_COST", 0)
    store = prepare_store(vocab_file, write_file("rows.jsonl", JSONL), worker_count=2)
    assert read_documents(store) == encode_reference_documents(vocab_file)
    assert len(list(Path("cache").rglob("*.npz"))) > 5
    monkeypatch.setattr(paragraph_batches, "CHUNK_CHARACTERS", 1 << 20)
    assert store.hashes.tolist() == prepare_store(vocab_file, write_file("bert.txt", BERT_TEXT)).hashes.tolist()


def test_only_new_or_truncated_chunks_are_rebuilt(write_job_file, monkeypatch):
    monkeypatch.setattr(tokenization_tasks, "MAX_GROUPED_FILE_COST", 0)
    job_path = write_job_file({"data.datasets.text": "texts"})
    for seed in range(3):
        write_file(f"texts/{seed}.txt", as_bert_text(make_documents(5, seed=seed)))
    assert run_cli("prepare", job_path, "--json").parse_json()["documents"] == 15

    intact_mtimes = read_chunk_mtimes()
    truncated_path, _ = intact_mtimes.popitem()
    truncated_path.write_bytes(b"")  # as after a power failure
    write_file("texts/new.txt", BERT_TEXT)
    assert run_cli("prepare", job_path, "--json").parse_json()["documents"] == 15 + len(DOCUMENTS)
    assert intact_mtimes.items() < read_chunk_mtimes().items()
    assert len(read_chunk_mtimes()) == 4 and truncated_path.stat().st_size

    Path("texts").rename("moved")
    assert "Preparing" not in run_cli("prepare", write_job_file({"data.datasets.text": "moved"})).stderr


def write_tiny_files(file_count):
    """Write `file_count` distinct one-line files to `texts`, and return their texts in name order."""
    texts = [f"{DOCUMENTS[index % len(DOCUMENTS)][1]} Number {index}." for index in range(file_count)]
    for index, text in enumerate(texts):
        write_file(f"texts/{index:05}.txt", text)
    return texts


def test_tiny_files_share_chunks_and_each_stays_one_document(write_job_file, vocab_file):
    texts = write_tiny_files(2000)
    write_file("texts/00100-empty.txt", "")
    report = run_cli("prepare", write_job_file({"data.datasets.text": "texts"}), "--json").parse_json()
    assert sum(report["datasets"]["text"]["read_as"].values()) == 2001
    assert report["datasets"]["text"]["dropped"]["empty files"] == 1
    assert len(list(Path("runs/prepared").rglob("*"))) < 60
    assert not list(Path("runs/prepared").rglob("*.lock"))

    reference_tokenizer = load_tokenizer(str(vocab_file)).transformers_tokenizer
    expected_documents = reference_tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert read_documents(prepare_store(vocab_file, "texts", worker_count=2)) == expected_documents


@pytest.mark.parametrize("name", ["00000-first.txt", "00150.txt", "00150-inserted.txt"])
def test_adding_or_changing_a_tiny_file_tokenizes_about_one_group(write_job_file, monkeypatch, name):
    monkeypatch.setattr(tokenization_tasks, "MEAN_GROUP_COST", 15_000)
    job_path = write_job_file({"data.datasets.text": "texts"})
    write_tiny_files(300)
    run_cli("prepare", job_path)
    original_mtimes = read_chunk_mtimes()
    write_file(f"texts/{name}", "Another text.")
    run_cli("prepare", job_path)
    assert len(original_mtimes) > 10
    assert 1 <= len(read_chunk_mtimes().items() - original_mtimes.items()) <= 2


def test_adding_a_second_file_does_not_tokenize_the_first_again(write_job_file, monkeypatch):
    monkeypatch.setattr(tokenization_tasks, "MAX_GROUPED_FILE_COST", 0)
    job_path = write_job_file({"data.datasets.text": "texts"})
    write_file("texts/first.txt", BERT_TEXT)
    run_cli("prepare", job_path)
    original_mtimes = read_chunk_mtimes()
    write_file("texts/second.txt", as_bert_text(make_documents(5, seed=1)))
    run_cli("prepare", job_path)
    assert len(read_chunk_mtimes().items() - original_mtimes.items()) == 1


def test_error_in_a_group_names_its_file_and_finished_chunks_are_reused(write_job_file, monkeypatch):
    monkeypatch.setattr(tokenization_tasks, "MEAN_GROUP_COST", 15_000)
    job_path = write_job_file({"data.datasets.text": "texts"})
    write_tiny_files(100)
    write_file("texts/00090.txt", b"Invalid \xff byte.")
    assert "00090.txt, line 1" in run_expecting_input_error("prepare", job_path)
    finished_mtimes = read_chunk_mtimes()
    write_tiny_files(100)
    run_cli("prepare", job_path)
    assert finished_mtimes and finished_mtimes.items() < read_chunk_mtimes().items()


def test_ambiguous_input_error_keeps_its_options_across_the_pool():
    source = "from bertjob.errors import AmbiguousInputError as Error; raise Error('Ambiguous', {'column': 2})"
    with pytest.raises(AmbiguousInputError, match="Ambiguous") as error_info, open_pool(2) as submit_call:
        submit_call(exec, source, {})
    assert (error_info.value.suggested_options, error_info.value.status) == ({"column": 2}, 2)


@pytest.mark.parametrize("chunk_characters", [300, 1 << 20])
def test_text_statistics_are_summed_over_new_and_cached_chunks(vocab_file, monkeypatch, chunk_characters):
    statistics, encode_sentences = Counter(), SentenceEncoder.encode_sentences

    def encode_and_count(encoder, sentences):
        statistics["letters"] += sum(map(str.isalpha, "".join(sentences)))
        return encode_sentences(encoder, sentences)

    monkeypatch.setattr(SentenceEncoder, "encode_sentences", encode_and_count)
    monkeypatch.setattr(SentenceEncoder, "pop_statistics", lambda _: {"letters": statistics.pop("letters")})
    monkeypatch.setattr(paragraph_batches, "CHUNK_CHARACTERS", chunk_characters)
    expected_statistics = {"letters": sum(map(str.isalpha, "".join(SINGLE_LINE_ROWS)))}
    assert prepare_store(vocab_file, write_file("bert.txt", BERT_TEXT)).text_statistics == expected_statistics
    shutil.rmtree(next(Path("cache").glob("store-*")))
    assert prepare_store(vocab_file, "bert.txt").text_statistics == expected_statistics


def test_concurrent_processes_build_and_rebuild_one_cache(write_job_file):
    write_tiny_files(1500)
    job_path = write_job_file({"data.datasets.text": "texts"})
    run_cli("prepare", job_path)
    [tokens_path] = Path("runs/prepared").glob("store-*/tokens")
    expected_tokens = tokens_path.read_bytes()
    tokens_path.write_bytes(bytes(len(expected_tokens)))
    shutil.rmtree("runs/prepared/parts-v2")

    processes = [Process(*BERTJOB_COMMAND, "prepare", job_path) for _ in range(2)]
    assert "".join(process.wait_for_exit() for process in processes).count("Rebuilding") == 1
    assert tokens_path.read_bytes() == expected_tokens
