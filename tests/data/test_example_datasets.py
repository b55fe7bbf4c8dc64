"""Invariants of unmasked examples, on corpora in which a token's id identifies its position."""

import math

import numpy as np
import pytest
from example_records import CORPUS_SHAPES, collect_word_ids, inspect_examples, split_segments, write_numbered_corpus
from support import run_cli, run_expecting_input_error


@pytest.mark.parametrize("shape_name", CORPUS_SHAPES)
def test_sentence_pairs_are_valid_for_every_corpus_shape(write_job_file, shape_name):
    job_path, document_index_by_id, _ = write_numbered_corpus(write_job_file, CORPUS_SHAPES[shape_name])
    document_count = len(CORPUS_SHAPES[shape_name])
    examples = inspect_examples(job_path, 12_000)
    for example in examples:
        first, second = split_segments(example)
        assert example["token_type_ids"] == [0] * (len(first) + 2) + [1] * (len(second) + 1)
        for segment in (first, second):
            assert segment == list(range(segment[0], segment[-1] + 1))
            assert document_index_by_id[segment[0]] == document_index_by_id[segment[-1]]
        is_same_document = document_index_by_id[first[0]] == document_index_by_id[second[0]]
        assert example["next_sentence_label"] == (not (is_same_document and second[0] == first[-1] + 1))
        assert document_count == 1 or is_same_document != example["next_sentence_label"]
    assert np.mean([example["next_sentence_label"] for example in examples]) == pytest.approx(0.5, abs=0.02)

    training_ids = collect_word_ids(examples)
    validation_ids = collect_word_ids(inspect_examples(job_path, 500, "--split", "validation"))
    assert validation_ids and validation_ids.isdisjoint(training_ids)
    training_token_count = run_cli("prepare", job_path, "--json").parse_json()["datasets"]["text"]["tokens"]
    assert len(training_ids) > 0.995 * training_token_count >= 0.7 * len(document_index_by_id)
    if document_count > 1:
        validation_documents = {document_index_by_id[token_id] for token_id in validation_ids}
        assert validation_documents.isdisjoint(document_index_by_id[token_id] for token_id in training_ids)


@pytest.mark.parametrize("shape_name", ["typical", "one sentence each", "many single words"])
def test_concatenated_examples_are_full_and_one_epoch_covers_the_text(write_job_file, shape_name):
    job_path, document_index_by_id, _ = write_numbered_corpus(
        write_job_file, CORPUS_SHAPES[shape_name], {"data.next_sentence": False}
    )
    statistics = run_cli("prepare", job_path, "--json").parse_json()["datasets"]["text"]
    separator_count = statistics["documents"] - 1
    examples = inspect_examples(job_path, math.ceil((statistics["tokens"] + separator_count) / 62))
    assert len(collect_word_ids(examples)) == statistics["tokens"]
    for example in examples:
        assert len(example["labels"]) >= 63
        assert "next_sentence_label" not in example and not any(example["token_type_ids"])
        for segment in split_segments(example):
            assert document_index_by_id[segment[0]] == document_index_by_id[segment[-1]]


@pytest.mark.parametrize("shape", [[[1]] * 50, [[6, 6]]])
def test_corpus_without_both_next_sentence_labels_is_rejected(write_job_file, shape):
    job_path = write_numbered_corpus(write_job_file, shape).job_path
    assert "data.next_sentence" in run_expecting_input_error("prepare", job_path)
