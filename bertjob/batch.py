"""`Examples` as the sampler returns them, and their conversion to the model's `PackedBatch`. Does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

IGNORE_INDEX = -100
ROW_BLOCK = 16  # every padded row count is a multiple of this
MIN_ROW_COUNT = 2 * ROW_BLOCK  # the compiler specializes a size of 1, so a single block would recompile
MAX_BUCKET_SIZE = 1024
CPU_SEQLEN_ALIGNMENT = 8
GPU_ALIGNMENT = 128
GPU_PADDING_SEQUENCES = 16
type Array = NDArray[Any]


@dataclass(frozen=True)
class Examples:
    """Masked examples, one per row. Token ids beyond an example's length are undefined."""

    input_ids: Array  # [examples, width]
    labels: Array  # [examples, width], IGNORE_INDEX at positions that are not predicted
    lengths: Array  # [examples]
    first_segment_lengths: Array  # [examples], counts the tokens of type 0: [CLS], the first segment and its [SEP]
    next_sentence_labels: Array  # [examples]: 1 for a random pair, 0 for a consecutive pair, IGNORE_INDEX without NSP

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, indices: slice | Array) -> Self:
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))

    def to_record(self, index: int) -> dict[str, Any]:
        """Return the example at `index` without padding, keyed by the argument names of `BertForPreTraining`."""
        length = self.lengths[index]
        record: dict[str, Any] = {
            "input_ids": self.input_ids[index, :length].tolist(),
            "token_type_ids": (np.arange(length) >= self.first_segment_lengths[index]).astype(int).tolist(),
            "labels": self.labels[index, :length].tolist(),
        }
        if self.next_sentence_labels[index] != IGNORE_INDEX:
            record["next_sentence_label"] = int(self.next_sentence_labels[index])
        return record


class VarlenLayout[T](NamedTuple):
    """Maps packed tokens to and from the padded layout, which has one row per example."""

    cu_seqlens: T  # int32, [sequences + 1]
    token_indices: T  # [examples, max_seqlen]
    attention_bias: T  # fp32, [examples, max_seqlen]: 0, or -inf for padding. A CPU reads a bool mask far slower
    padded_positions: T  # [tokens], indices into the flattened padded layout
    token_mask: T  # [tokens], false for padding


class PackedBatch[T](NamedTuple):
    """Concatenated examples, then padding that no loss reads. The *outputs* are the [CLS] and masked tokens.

    It holds numpy arrays when packed, and tensors once on the device.
    """

    input_ids: T  # [tokens]
    token_type_ids: T  # [tokens]
    position_ids: T  # [tokens]
    tokens: VarlenLayout[T]
    token_of_output: T  # [outputs]
    outputs: VarlenLayout[T]
    output_of_target: T  # [targets]
    labels: T  # [targets]
    output_of_example: T  # [examples]
    next_sentence_labels: T  # [examples]


class BatchShape(NamedTuple):
    """The sizes of a `PackedBatch`, padding included.

    Variable-length attention kernels write only the rows that `cu_seqlens` covers, so on a GPU the padding is divided
    among the sequences beyond the real examples. Each must have between 1 and `max_seqlen` tokens and outputs.
    """

    token_count: int
    output_count: int
    target_count: int
    example_count: int
    sequence_count: int
    max_seqlen: int
    max_output_seqlen: int


type PaddingPolicy = Callable[[Examples], BatchShape]


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


def count_targets(examples: Examples) -> Array:
    """Return the number of masked tokens in each of `examples`."""
    return (examples.labels != IGNORE_INDEX).sum(1)


def _round_to_bucket(row_count: int, alignment: int) -> int:
    """Round `row_count` up by about 1% on average, to a multiple of `alignment`.

    Fewer distinct shapes need fewer kernels, and less memory to cache them.
    """
    bucket_size = min((1 << row_count.bit_length()) // 64, MAX_BUCKET_SIZE)
    return round_up(max(row_count, MIN_ROW_COUNT), max(alignment, bucket_size))


def _compute_bucket_sizes(examples: Examples, alignment: int, min_padding: int) -> tuple[int, int, int]:
    """Return the padded token, output and target counts of `examples`. The first two include `min_padding`."""
    target_count = int(count_targets(examples).sum())
    return (
        _round_to_bucket(int(examples.lengths.sum()) + min_padding, alignment),
        _round_to_bucket(target_count + len(examples) + min_padding, alignment),
        _round_to_bucket(target_count, alignment),
    )


def compute_cpu_shape(examples: Examples) -> BatchShape:
    """Return the padded shape of `examples` on a CPU, where `max_seqlen` follows the longest example."""
    sizes = _compute_bucket_sizes(examples, ROW_BLOCK, min_padding=0)
    max_seqlen = round_up(int(examples.lengths.max()), CPU_SEQLEN_ALIGNMENT)
    max_output_seqlen = round_up(int(count_targets(examples).max()) + 1, CPU_SEQLEN_ALIGNMENT)  # 1 for [CLS]
    return BatchShape(*sizes, len(examples), len(examples), max_seqlen, max_output_seqlen)


def compute_gpu_shape(examples: Examples) -> BatchShape:
    """Return the padded shape of `examples` on a GPU.

    `max_seqlen` is constant within a phase, since attention kernels are compiled for it.
    """
    sizes = _compute_bucket_sizes(examples, GPU_ALIGNMENT, GPU_PADDING_SEQUENCES)
    max_seqlen = round_up(examples.input_ids.shape[1], GPU_ALIGNMENT)
    return BatchShape(*sizes, len(examples), len(examples) + GPU_PADDING_SEQUENCES, max_seqlen, max_seqlen)


PADDING_POLICIES: dict[str, PaddingPolicy] = {"cpu": compute_cpu_shape, "cuda": compute_gpu_shape}


def _pad_array(values: Array, size: int, padding_value: int = 0) -> Array:
    padded = np.full(size, padding_value, np.int64)
    padded[: len(values)] = values
    return padded


def _build_layout(lengths: Array, token_count: int, max_seqlen: int, shape: BatchShape) -> VarlenLayout[Array]:
    """Return the layout of sequences with these `lengths`, concatenated and padded to `token_count` tokens."""
    real_token_count = int(lengths.sum())
    padding_token_count = token_count - real_token_count
    padding_sequence_count = shape.sequence_count - len(lengths)
    starts = lengths.cumsum() - lengths
    padding_starts = np.arange(padding_sequence_count + 1) * padding_token_count // max(padding_sequence_count, 1)
    positions = np.arange(max_seqlen)
    attention_mask = positions < _pad_array(lengths, shape.example_count)[:, None]
    token_indices = _pad_array(starts, shape.example_count)[:, None] + positions
    return VarlenLayout(
        cu_seqlens=np.concatenate([starts, real_token_count + padding_starts]).astype(np.int32),
        token_indices=np.where(attention_mask, token_indices, token_count - 1),
        attention_bias=np.where(attention_mask, np.float32(0), np.float32(-np.inf)),
        padded_positions=_pad_array(np.flatnonzero(attention_mask), token_count),
        token_mask=np.arange(token_count) < real_token_count,
    )


def pack_examples(examples: Examples, shape: BatchShape) -> PackedBatch[Array]:
    """Concatenate the real tokens of `examples`, and pad them to `shape`."""
    positions = np.broadcast_to(np.arange(examples.input_ids.shape[1]), examples.input_ids.shape)
    is_token = positions < examples.lengths[:, None]
    is_target = examples.labels != IGNORE_INDEX
    is_output = is_target | (positions == 0)
    token_count, output_count, target_count = shape[:3]
    outputs = _build_layout(is_output.sum(1), output_count, shape.max_output_seqlen, shape)
    return PackedBatch(
        input_ids=_pad_array(examples.input_ids[is_token], token_count),
        token_type_ids=_pad_array((positions >= examples.first_segment_lengths[:, None])[is_token], token_count),
        position_ids=_pad_array(positions[is_token], token_count),
        tokens=_build_layout(examples.lengths, token_count, shape.max_seqlen, shape),
        token_of_output=_pad_array(np.flatnonzero(is_output[is_token]), output_count, token_count - 1),
        outputs=outputs,
        output_of_target=_pad_array(np.flatnonzero(is_target[is_output]), target_count, output_count - 1),
        labels=_pad_array(examples.labels[is_target], target_count, IGNORE_INDEX),
        output_of_example=_pad_array(outputs.cu_seqlens[: len(examples)], shape.example_count),
        next_sentence_labels=_pad_array(examples.next_sentence_labels, shape.example_count, IGNORE_INDEX),
    )


def build_synthetic_examples(example_count: int, length: int, target_count: int, next_sentence: bool) -> Examples:
    """Return `example_count` identical examples of `length` tokens and `target_count` targets.

    They serve for memory and speed measurements, and have NSP labels if `next_sentence` is true.
    """
    input_ids = np.ones((example_count, length), np.int64)
    labels = np.full_like(input_ids, IGNORE_INDEX)
    labels[:, 1 : target_count + 1] = 1
    lengths = np.full(example_count, length)
    next_sentence_labels = np.full(example_count, 0 if next_sentence else IGNORE_INDEX)
    return Examples(input_ids, labels, lengths, lengths, next_sentence_labels)


def sample_random_examples(lengths: Array, max_length: int, mask_probability: float, vocab_size: int) -> Examples:
    """Return examples with the specified `lengths` and seeded random tokens and targets, for comparing kernels."""
    generator = np.random.default_rng(0)
    positions = np.arange(max_length)
    input_ids, labels = generator.integers(vocab_size, size=(2, len(lengths), max_length))
    is_target_position = np.diff((positions * mask_probability).astype(int), prepend=0) > 0  # evenly spaced
    labels = np.where(is_target_position & (positions < lengths[:, None]), labels, IGNORE_INDEX)
    next_sentence_labels = generator.integers(2, size=len(lengths))
    return Examples(input_ids, labels, lengths, (lengths + 1) // 2, next_sentence_labels)
