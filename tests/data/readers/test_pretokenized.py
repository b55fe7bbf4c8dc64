"""The readers of other tools' pretokenized examples."""

import os
import pickle
import sys
from pathlib import Path

import pytest
import shards
from example_records import inspect_examples, restore_input_ids
from support import read_metrics, run_cli, run_expecting_input_error

WRITERS = [shards.write_azureml, shards.write_tfrecord, shards.write_hdf5, shards.write_mlperf, shards.write_lddl]
SHARD_DATASET = {"data.datasets.text": "shard"}


@pytest.mark.parametrize("write_shard", WRITERS)
def test_pairs_keep_their_tokens_and_labels_and_train(write_job_file, token_to_id, write_shard):
    pairs = shards.make_pairs(token_to_id)
    write_shard("shard", pairs, token_to_id)
    job_path = write_job_file(SHARD_DATASET)
    expected_labels = {
        tuple(token_to_id[token] for token in ["[CLS]", *first, "[SEP]", *second, "[SEP]"]): label
        for first, second, label in pairs
    }
    training_examples = inspect_examples(job_path, 200)
    examples = training_examples + inspect_examples(job_path, 99, "--split=validation")
    actual_labels = {tuple(restore_input_ids(example)): example["next_sentence_label"] for example in examples}
    assert actual_labels == expected_labels
    assert len({tuple(example["labels"]) for example in training_examples}) > 150
    stores_only_ids = write_shard not in (shards.write_azureml, shards.write_lddl)
    assert ("cannot be verified" in run_cli("pretrain", job_path).stderr) == stores_only_ids
    assert read_metrics("runs/test")[-1]["step"] == 8


def test_pairs_longer_than_max_seq_length_are_truncated_and_reported(write_job_file, token_to_id):
    shards.write_azureml("shard", shards.make_pairs(token_to_id))
    job_path = write_job_file(SHARD_DATASET, {"data.max_seq_length": 12})
    assert "truncates to 12" in run_cli("prepare", job_path).stdout
    examples = inspect_examples(job_path, 50)
    assert {len(example["labels"]) for example in examples} == {12}
    assert {restore_input_ids(example).count(token_to_id["[SEP]"]) for example in examples} == {2}


class MkdirPayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_pickle_that_references_another_global_is_not_executed(write_job_file):
    Path("shard").write_bytes(pickle.dumps(MkdirPayload()))
    assert "mkdir, which is not one of" in run_expecting_input_error("prepare", write_job_file(SHARD_DATASET))
    assert not Path("executed").exists()


def test_token_missing_from_the_vocabulary_is_rejected(write_job_file, token_to_id):
    shards.write_azureml("shard", [*shards.make_pairs(token_to_id), (["zebra"], ["the"], 0)])
    assert "example 61: the token 'zebra'" in run_expecting_input_error("prepare", write_job_file(SHARD_DATASET))


def test_token_id_outside_the_vocabulary_is_rejected(write_job_file, token_to_id):
    shards.write_hdf5("shard", shards.make_pairs(token_to_id), token_to_id | {"the": 30_000})
    assert "the id 30000 is outside" in run_expecting_input_error("prepare", write_job_file(SHARD_DATASET))


def test_special_token_ids_of_another_vocabulary_are_rejected(write_job_file, token_to_id):
    shards.write_tfrecord("shard", shards.make_pairs(token_to_id), token_to_id | {"[CLS]": 101, "[SEP]": 102})
    assert "ids are [101, 102, 102]" in run_expecting_input_error("prepare", write_job_file(SHARD_DATASET))


def test_truncated_tfrecord_is_rejected(write_job_file, token_to_id):
    shards.write_tfrecord("shard", shards.make_pairs(token_to_id), token_to_id)
    Path("shard").write_bytes(Path("shard").read_bytes()[:-9])
    assert "example 60: checksum mismatch" in run_expecting_input_error("prepare", write_job_file(SHARD_DATASET))


def test_hdf5_without_h5py_reports_what_to_install(write_job_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)  # makes the import fail
    Path("shard").write_bytes(b"\x89HDF\r\n\x1a\n")
    message = run_expecting_input_error("prepare", write_job_file(SHARD_DATASET))
    assert "shard: reading HDF5 requires h5py" in message
    assert "pip install h5py" in message and "Python 3.14" in message
