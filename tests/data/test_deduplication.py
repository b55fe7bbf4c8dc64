"""`data.deduplicate` keeps the first of each group of repeated documents."""

import pytest
from random_corpus import (
    WORD_IDS,
    RandomText,
    join_sentences,
    prepare_job_corpus,
    read_spans,
    write_documents,
    write_random_job,
)
from support import run_expecting_input_error

from bertjob.data import deduplication


def write_deduplicating_job(write_job_file, first_documents, second_documents, mode):
    datasets = {
        "first": write_documents("first.txt", first_documents),
        "second": write_documents("second.txt", second_documents),
    }
    write_documents("valid.txt", RandomText("validation").make_documents(3))
    return write_random_job(write_job_file, datasets, {"data.deduplicate": mode, "validation.path": "valid.txt"})


@pytest.mark.parametrize("has_small_blocks", [False, True])
def test_modes_drop_repeats_within_and_across_datasets(write_job_file, monkeypatch, has_small_blocks):
    if has_small_blocks:
        for name, value in {"PARTITION_KEY_COUNT": 40, "MAX_BLOCK_DOCUMENTS": 32, "SCAN_TOKEN_COUNT": 150}.items():
            monkeypatch.setattr(deduplication, name, value)
    rng = RandomText(0)
    originals = rng.make_documents(100, 8, 12) + [[rng.make_sentence(1, 6)] for _ in range(20)]
    twins = [[*document[:3], [rng.choice(WORD_IDS)], *document[3:]] for document in originals[:30]]
    half_copies = [document[:4] + rng.make_documents(1, 5, 5)[0] for document in originals[30:60]]
    first, second = originals + originals[-10:] + twins[:10], originals[:5] + twins[10:] + half_copies
    expected_by_mode = {
        "none": (first + second, [10, 0], [{}, {}]),
        "exact": (originals + twins + half_copies, [0, 0], [{"duplicate documents": 10}, {"duplicate documents": 5}]),
        "near": (
            originals + half_copies,
            [0, 0],
            [
                {"duplicate documents": 10, "near-duplicate documents": 10},
                {"duplicate documents": 5, "near-duplicate documents": 20},
            ],
        ),
    }
    corpora = []
    for mode, (expected_documents, duplicate_counts, dropped) in expected_by_mode.items():
        corpus = prepare_job_corpus(write_deduplicating_job(write_job_file, first, second, mode))
        assert read_spans(corpus.training) == list(map(join_sentences, expected_documents))
        assert [statistics["duplicates"] for statistics in corpus.statistics["training"]] == duplicate_counts
        assert [statistics["dropped"] for statistics in corpus.statistics["training"]] == dropped
        corpora.append(corpus)
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert len({corpus.content_fingerprint for corpus in corpora}) == 3


def test_dataset_that_repeats_an_earlier_one_is_rejected(write_job_file):
    documents = RandomText(0).make_documents(20)
    job_path = write_deduplicating_job(write_job_file, documents, documents[:10], "exact")
    message = run_expecting_input_error("prepare", job_path)
    assert "Every training document of second repeats" in message and "data.deduplicate" in message
