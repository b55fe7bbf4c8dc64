"""Reads pretokenized BERT examples as unmasked pairs: AzureML-BERT shards, Google's TFRecord, NVIDIA's HDF5, LDDL."""

import io
import pickle
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow.parquet as pq

from bertjob.batch import Array
from bertjob.data.readers.input_files import InputFile

AZUREML_CLASSES = {
    "TokenInstance",
    "PretrainingDataCreator",
    "GenericPretrainingDataCreator",
    "WikiPretrainingDataCreator",
    "WikiNBookCorpusPretrainingDataCreator",
}
REQUIRED_FIELDS = ["input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids", "next_sentence_labels"]
VOCABULARY_REMEDY = "Set bert_token_file to the vocabulary that these examples were created with"
MAX_TFRECORD_BYTES = 1 << 24  # of one record
HDF5_BATCH_SIZE = 4096
LDDL_BATCH_SIZE = 1024


class SentencePair(NamedTuple):
    """The token ids of two segments, without special tokens."""

    first_ids: Sequence[int] | Array
    second_ids: Sequence[int] | Array
    next_sentence_label: int  # 1 if the second segment is random


class TokenizerInfo(NamedTuple):
    """The attributes of `WordPieceTokenizer` that these readers need, under the same names. It is stored as JSON."""

    token_to_id: dict[str, int]
    vocab_size: int
    cls_token_id: int
    sep_token_id: int
    mask_token_id: int
    pad_token_id: int


class InvalidExampleError(Exception):
    """An example is invalid. `read_pairs` adds the file and the example's position to the message."""


def read_pairs(file: InputFile, tokenizer_info: TokenizerInfo) -> Iterator[SentencePair]:
    """Yield the pairs in `file`, validated against `tokenizer_info`. Drop pairs that have an empty segment."""
    pairs = PAIR_READERS[file.format](file, tokenizer_info)
    special_ids = {
        tokenizer_info.cls_token_id,
        tokenizer_info.sep_token_id,
        tokenizer_info.mask_token_id,
        tokenizer_info.pad_token_id,
    }
    for example_number in count(1):
        try:
            if (pair := next(pairs, None)) is None:
                return
            if pair.next_sentence_label not in (0, 1):
                raise InvalidExampleError(f"its next-sentence label is {pair.next_sentence_label!r:.20}, not 0 or 1")
            if unexpected_ids := special_ids.intersection([*pair.first_ids, *pair.second_ids]):
                raise InvalidExampleError(
                    f"a segment contains the special token id {unexpected_ids.pop()}. {VOCABULARY_REMEDY}"
                )
        except InvalidExampleError as error:
            raise file.build_error(str(error), f"example {example_number}") from None
        if len(pair.first_ids) and len(pair.second_ids):
            yield pair
        else:
            file.dropped["pairs with an empty side"] += 1


def _convert_tokens_to_ids(tokens: Sequence[str], tokenizer_info: TokenizerInfo) -> list[int]:
    try:
        return [tokenizer_info.token_to_id[token] for token in tokens]
    except KeyError as error:
        raise InvalidExampleError(f"the token {error} is not in the vocabulary. {VOCABULARY_REMEDY}") from None


def _require_fields(required: list[str], present: list[str], file: InputFile) -> None:
    if missing := [name for name in required if name not in present]:
        raise file.build_error(f"not BERT pretraining examples: missing the fields {', '.join(missing)}")


def _unmask_example(example: Mapping[str, Any], tokenizer_info: TokenizerInfo) -> SentencePair:
    """Return the original pair of `example`, which has Google's `REQUIRED_FIELDS`, with or without padding."""
    input_ids, segment_ids, masked_positions, masked_ids, labels = (
        np.array(example[name], np.int64, ndmin=1) for name in REQUIRED_FIELDS
    )
    if "input_mask" in example:
        input_ids = input_ids[: np.count_nonzero(example["input_mask"])]
    _check_field_lengths(input_ids, masked_positions, masked_ids, labels)
    is_masked = masked_positions > 0  # position 0 is [CLS], so as a masked position it can only be padding
    input_ids[masked_positions[is_masked]] = masked_ids[is_masked]
    vocab_size = tokenizer_info.vocab_size
    if invalid_ids := input_ids[(input_ids < 0) | (input_ids >= vocab_size)].tolist():
        raise InvalidExampleError(
            f"the id {invalid_ids[0]} is outside a vocabulary of {vocab_size} tokens. {VOCABULARY_REMEDY}"
        )
    second_start = len(input_ids) - int(np.count_nonzero(segment_ids[: len(input_ids)]))
    actual_ids = input_ids.take([0, second_start - 1, -1]).tolist()
    expected_ids = [tokenizer_info.cls_token_id, tokenizer_info.sep_token_id, tokenizer_info.sep_token_id]
    if actual_ids != expected_ids:
        raise InvalidExampleError(
            f"its [CLS], [SEP], [SEP] ids are {actual_ids}, not {expected_ids}. {VOCABULARY_REMEDY}"
        )
    return SentencePair(input_ids[1 : second_start - 1].tolist(), input_ids[second_start:-1].tolist(), int(labels[0]))


def _check_field_lengths(input_ids: Array, masked_positions: Array, masked_ids: Array, labels: Array) -> None:
    if len(labels) != 1:
        raise InvalidExampleError(f"next_sentence_labels has {len(labels)} elements, not 1")
    if len(input_ids) < 2:
        raise InvalidExampleError(f"input_ids needs at least 2 tokens, but has {len(input_ids)}")
    if len(masked_positions) != len(masked_ids):
        raise InvalidExampleError(
            f"masked_lm_positions has {len(masked_positions)} elements, but masked_lm_ids has {len(masked_ids)}"
        )
    if masked_positions.max(initial=0) >= len(input_ids):
        raise InvalidExampleError(
            f"masked_lm_positions contains {masked_positions.max()}, but input_ids has {len(input_ids)} tokens"
        )


class _AzureMLRecord:
    """Replaces each of `AZUREML_CLASSES` when unpickling. It has attributes and no behavior."""


class _RestrictedUnpickler(pickle.Unpickler):
    """Rejects every global except `AZUREML_CLASSES`, so that a shard cannot execute code."""

    def find_class(self, module: str, name: str) -> type:
        if module == "sources" and name in AZUREML_CLASSES:
            return _AzureMLRecord
        raise pickle.UnpicklingError(f"it references {module}.{name}, which is not one of AzureML-BERT's data classes")


def _read_azureml(file: InputFile, tokenizer_info: TokenizerInfo) -> Iterator[SentencePair]:
    try:
        with file.open_bytes() as stream:
            instances = _RestrictedUnpickler(stream).load().instances
        for instance in instances:
            yield SentencePair(
                _convert_tokens_to_ids(instance.tokens_a, tokenizer_info),
                _convert_tokens_to_ids(instance.tokens_b, tokenizer_info),
                instance.is_next,  # despite its name, 1 means random
            )
    except (pickle.UnpicklingError, AttributeError, TypeError, MemoryError) as error:
        raise file.build_error(f"not a valid AzureML-BERT shard: {error}") from None


def compute_masked_crc(content: bytes) -> bytes:
    """Return the masked CRC-32C that a TFRecord file stores after `content`."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _build_example_message_class() -> Any:
    """Return a protobuf message class for the subset of `tf.train.Example` that holds int64 lists."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    descriptor = descriptor_pb2.FieldDescriptorProto
    optional, repeated = descriptor.LABEL_OPTIONAL, descriptor.LABEL_REPEATED
    messages: dict[str, list[dict[str, Any]]] = {
        "Example": [dict(name="features", number=1, label=optional, type_name="Features")],
        "Features": [dict(name="entries", number=1, label=repeated, type_name="Entry")],
        "Entry": [
            dict(name="key", number=1, label=optional, type=descriptor.TYPE_STRING),
            dict(name="feature", number=2, label=optional, type_name="Feature"),
        ],
        "Feature": [dict(name="integers", number=3, label=optional, type_name="Integers")],
        "Integers": [dict(name="values", number=1, label=repeated, type=descriptor.TYPE_INT64)],
    }
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        schema.message_type.add(name=name, field=fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _read_tfrecord(file: InputFile, tokenizer_info: TokenizerInfo) -> Iterator[SentencePair]:
    with file.open_bytes() as stream:
        while length_bytes := stream.read(8):
            is_length_valid = stream.read(4) == compute_masked_crc(length_bytes)
            length = min(int.from_bytes(length_bytes, "little"), MAX_TFRECORD_BYTES)
            record = stream.read(length) if is_length_valid else b""
            if not is_length_valid or stream.read(4) != compute_masked_crc(record):
                raise InvalidExampleError("checksum mismatch: the file is corrupt or truncated")
            entries = _build_example_message_class().FromString(record).features.entries
            example = {entry.key: list(entry.feature.integers.values) for entry in entries}
            _require_fields(REQUIRED_FIELDS, list(example), file)
            yield _unmask_example(example, tokenizer_info)


def _read_hdf5(file: InputFile, tokenizer_info: TokenizerInfo) -> Iterator[SentencePair]:
    try:
        import h5py  # optional, since it has no build for Python 3.15
    except ImportError as error:
        raise file.build_error(
            f"reading HDF5 requires h5py, which cannot be imported ({error}). Run `pip install h5py`, which needs a "
            "wheel for this Python version or the HDF5 headers, or use Python 3.14"
        ) from None

    with file.open_bytes() as stream, h5py.File(stream) as shard:
        if "packed_input_len" in shard:
            raise file.build_error("MLPerf's packed shards contain several examples per row; use the unpacked shards")
        _require_fields(REQUIRED_FIELDS, list(shard), file)
        names = [name for name in (*REQUIRED_FIELDS, "input_mask") if name in shard]
        for start in range(0, len(shard["input_ids"]), HDF5_BATCH_SIZE):
            columns = [shard[name][start : start + HDF5_BATCH_SIZE] for name in names]
            for row in zip(*columns, strict=True):
                yield _unmask_example(dict(zip(names, row, strict=True)), tokenizer_info)


def _read_lddl(file: InputFile, tokenizer_info: TokenizerInfo) -> Iterator[SentencePair]:
    with file.open_bytes() as stream:
        table = pq.ParquetFile(stream)
        _require_fields(["A", "B", "is_random_next"], table.schema_arrow.names, file)
        for batch in table.iter_batches(LDDL_BATCH_SIZE):
            for row in batch.to_pylist():
                first_tokens, second_tokens = row["A"].split(), row["B"].split()
                tokens = ["[CLS]", *first_tokens, "[SEP]", *second_tokens]  # masked positions count these two
                if row.get("masked_lm_positions"):
                    positions = np.load(io.BytesIO(row["masked_lm_positions"]), allow_pickle=False)
                    for position, token in zip(positions, row["masked_lm_labels"].split(), strict=True):
                        tokens[position] = token
                separator_index = 1 + len(first_tokens)
                yield SentencePair(
                    _convert_tokens_to_ids(tokens[1:separator_index], tokenizer_info),
                    _convert_tokens_to_ids(tokens[separator_index + 1 :], tokenizer_info),
                    int(row["is_random_next"]),
                )


PAIR_READERS: dict[str, Callable[[InputFile, TokenizerInfo], Iterator[SentencePair]]] = {
    "azureml": _read_azureml,
    "tfrecord": _read_tfrecord,
    "hdf5": _read_hdf5,
    "lddl": _read_lddl,
}
