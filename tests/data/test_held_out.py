"""Which text is held out, and its stability as the corpus changes."""

from pathlib import Path

import pytest
from random_corpus import (
    RandomText,
    collect_ngrams,
    join_sentences,
    prepare_job_corpus,
    prepare_report,
    read_spans,
    write_documents,
    write_random_job,
)

from bertjob.data import held_out, splits

DIRECTORY_DATASET = {"text": {"path": "texts", "layout": "blank_lines"}}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("document_count", "removal_count"), [(12, 0), (150, 2)])
def test_changing_the_files_moves_no_document_to_validation(write_job_file, seed, document_count, removal_count):
    rng = RandomText(seed)
    job_path = write_random_job(write_job_file, DIRECTORY_DATASET)
    trained_documents = set()

    def check_split():
        corpus = prepare_job_corpus(job_path)
        validation = read_spans(corpus.validation)
        assert len(validation) >= 2 and trained_documents.isdisjoint(validation)
        trained_documents.update(read_spans(corpus.training))

    paths = [f"texts/{index}.txt" for index in rng.sample(range(100), 5)]
    for path in paths:
        write_documents(path, rng.make_documents(document_count * rng.randint(1, 2), 1, 8))
        check_split()
    for path in paths[:removal_count]:
        Path(path).unlink()
        check_split()


def test_totals_include_held_out_documents_that_are_not_scored(write_job_file, monkeypatch):
    monkeypatch.setattr(held_out, "MAX_VALIDATION_BUDGET", 300)
    monkeypatch.setattr(held_out, "MAX_BLOCK_DOCUMENTS", 64)
    documents = RandomText(0).make_documents(1000)
    job_path = write_random_job(write_job_file, {"text": write_documents("text.txt", documents)})
    report, corpus = prepare_report(job_path), prepare_job_corpus(job_path)
    assert (report["documents"], report["sentences"]) == (1000, sum(map(len, documents)))
    assert report["tokens"] == sum(len(join_sentences(document)) for document in documents)
    assert 970 < report["datasets"]["text"]["documents"] < 990
    assert 300 <= sum(map(len, read_spans(corpus.validation))) < 450


def test_long_documents_hold_out_their_ends(write_job_file, monkeypatch):
    monkeypatch.setattr(held_out, "MAX_RESERVED_DOCUMENT_TOKENS", 1000)
    books = RandomText(0).make_documents(12, 150, 200)
    corpus = prepare_job_corpus(write_random_job(write_job_file, {"text": write_documents("books.txt", books)}))
    training, validation = read_spans(corpus.training), read_spans(corpus.validation)
    tails = []
    for book, span in zip(map(join_sentences, books), training, strict=True):
        assert book[: len(span)] == span and 0.96 < len(span) / len(book) < 0.985
        tails.append(book[len(span) :])
    assert len(validation) >= 2 and set(validation) <= set(tails)


def test_added_twins_of_trained_documents_are_not_scored(write_job_file):
    rng = RandomText(0)
    documents = rng.make_documents(400)
    write_documents("texts/old.txt", documents)
    job_path = write_random_job(write_job_file, DIRECTORY_DATASET)
    trained_passages = collect_ngrams(read_spans(prepare_job_corpus(job_path).training), 13)
    twins = [[*document, rng.make_sentence()] for document in documents]
    write_documents("texts/new.txt", twins + rng.make_documents(400))
    assert trained_passages.isdisjoint(collect_ngrams(read_spans(prepare_job_corpus(job_path).validation), 13))


@pytest.mark.parametrize("layout", ["blank_lines", "file"])
def test_large_validation_file_is_sampled_and_the_sample_is_protected(write_job_file, monkeypatch, layout):
    monkeypatch.setattr(splits, "MAX_VALIDATION_TOKENS", 1000)
    documents = RandomText(0).make_documents(200)
    write_documents("valid.txt", documents[:100])
    overrides = {"validation.path": "valid.txt", "validation.layout": layout, "validation.examples": 10}
    datasets = {"text": write_documents("text.txt", documents, "line")}
    corpus = prepare_job_corpus(write_random_job(write_job_file, datasets, overrides))
    validation = read_spans(corpus.validation)
    assert sum(map(len, validation)) == 1000
    assert collect_ngrams(validation, 13).isdisjoint(collect_ngrams(read_spans(corpus.training), 13))
