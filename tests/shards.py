"""Writers for other tools' pretokenized formats. They share no code with bertjob's readers."""

import io
import pickle
import struct
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from make_corpus import make_documents
from support import skip_unless
from tensorboard.summary.writer.record_writer import RecordWriter

try:
    import h5py
except ImportError:
    h5py = None

MAX_SEQ_LENGTH = 48
MAX_PREDICTIONS = 5


def make_pairs(token_to_id, pair_count=60):
    """Return `pair_count` distinct tuples of (first tokens, second tokens, next-sentence label)."""
    pairs = []
    for index, sentences in enumerate(make_documents(pair_count, seed=5, lengths=(2, 2))):
        first, second = ([word for word in sentence.lower().split() if word in token_to_id] for sentence in sentences)
        # The index in each segment keeps pairs from sharing a passage with the held-out ones.
        first, second = ([*words[:3], *f"{index:02}", *words[3:]] for words in (first, second))
        pairs.append((first, second, index % 2))
    return pairs


def write_azureml(path, pairs, token_to_id=None):
    """Write `pairs` as a pickled AzureML-BERT shard. It stores tokens, so `token_to_id` is unused."""
    sources = types.ModuleType("sources")
    for name in ("TokenInstance", "WikiNBookCorpusPretrainingDataCreator"):
        setattr(sources, name, type(name, (), {"__module__": "sources"}))
    shard = sources.WikiNBookCorpusPretrainingDataCreator()
    shard.instances = [sources.TokenInstance() for _ in pairs]
    shard.documents = None
    for instance, (first, second, label) in zip(shard.instances, pairs, strict=True):
        vars(instance).update(tokens_a=first, tokens_b=second, is_next=label)
    with mock.patch.dict(sys.modules, sources=sources):
        Path(path).write_bytes(pickle.dumps(shard))


def _pad_with_zeros(values, length):
    return values + [0] * (length - len(values))


def _build_features(pair, token_to_id):
    """Return Google's padded features for `pair`, with the first token of each segment masked."""
    first, second, label = pair
    token_ids = [token_to_id[token] for token in ["[CLS]", *first, "[SEP]", *second, "[SEP]"]]
    masked_positions = [1, len(first) + 2]
    masked_input_ids = token_ids.copy()
    for position in masked_positions:
        masked_input_ids[position] = token_to_id["[MASK]"]
    return {
        "input_ids": _pad_with_zeros(masked_input_ids, MAX_SEQ_LENGTH),
        "input_mask": _pad_with_zeros([1] * len(token_ids), MAX_SEQ_LENGTH),
        "segment_ids": _pad_with_zeros([0] * (len(first) + 2) + [1] * (len(second) + 1), MAX_SEQ_LENGTH),
        "masked_lm_positions": _pad_with_zeros(masked_positions, MAX_PREDICTIONS),
        "masked_lm_ids": _pad_with_zeros([token_ids[position] for position in masked_positions], MAX_PREDICTIONS),
        "next_sentence_labels": [label],
    }


def _encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)


def _encode_field(field_number, payload):
    """Return `payload` as a length-delimited protobuf field."""
    return bytes([field_number << 3 | 2]) + _encode_varint(len(payload)) + payload


def write_tfrecord(path, pairs, token_to_id):
    """Write `pairs` as Google's `create_pretraining_data.py` does."""
    with open(path, "wb") as file:
        for pair in pairs:
            features = {
                key: _encode_field(3, _encode_field(1, b"".join(map(_encode_varint, values))))
                for key, values in _build_features(pair, token_to_id).items()
            }
            features["masked_lm_weights"] = _encode_field(2, _encode_field(1, struct.pack("<5f", 1, 1, 0, 0, 0)))
            entries = (
                _encode_field(1, _encode_field(1, key.encode()) + _encode_field(2, value))
                for key, value in features.items()
            )
            RecordWriter(file).write(_encode_field(1, b"".join(entries)))


def _create_hdf5_file(path):
    skip_unless(h5py, "needs h5py")
    return h5py.File(path, "w")


def write_hdf5(path, pairs, token_to_id):
    """Write `pairs` as one of NVIDIA's padded HDF5 shards. Skip the test if h5py is missing."""
    rows = [_build_features(pair, token_to_id) for pair in pairs]
    with _create_hdf5_file(path) as file:
        for key in rows[0]:
            file.create_dataset(key, data=np.array([row[key] for row in rows], "i4").squeeze(), compression="gzip")


def write_mlperf(path, pairs, token_to_id):
    """Write `pairs` as one of MLPerf's variable-length HDF5 shards. Skip the test if h5py is missing."""
    rows = [_build_features(pair, token_to_id) for pair in pairs]
    with _create_hdf5_file(path) as file:
        file["next_sentence_labels"] = [row["next_sentence_labels"][0] for row in rows]
        for key in ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids"):
            column = file.create_dataset(key, (len(rows),), h5py.vlen_dtype("i2"))
            for row_index, row in enumerate(rows):
                unpadded_length = 2 if key.startswith("masked") else sum(row["input_mask"])
                column[row_index] = row[key][:unpadded_length]


def write_lddl(path, pairs, token_to_id):
    """Write `pairs` as LDDL's statically masked Parquet. It stores tokens, so `token_to_id` is unused."""
    rows = []
    for first, second, label in pairs:
        serialized_positions = io.BytesIO()
        np.save(serialized_positions, np.array([1, len(first) + 2], np.uint16))
        rows.append(
            {
                "A": " ".join(["[MASK]", *first[1:]]),
                "B": " ".join(["[MASK]", *second[1:]]),
                "is_random_next": bool(label),
                "masked_lm_positions": serialized_positions.getvalue(),
                "masked_lm_labels": f"{first[0]} {second[0]}",
            }
        )
    pq.write_table(pa.Table.from_pylist(rows), path)
