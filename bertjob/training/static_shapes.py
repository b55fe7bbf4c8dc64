"""Plans the few batch shapes for which a phase captures CUDA graphs."""

from dataclasses import dataclass

import numpy as np

from bertjob.batch import GPU_ALIGNMENT, BatchShape, Examples, compute_gpu_shape, count_targets, round_up
from bertjob.data.sampler import Sampler

SAMPLE_TOKEN_COUNT = 1 << 20
MIN_SAMPLE_EXAMPLE_COUNT = 512
SIMULATED_BATCH_COUNT = 1000
TOKEN_COUNT_QUANTILES = (0.25, 0.5, 0.75, 0.93, 1.0)
OUTPUT_ALIGNMENT = 64
EXTRA_PADDING_SEQUENCES = 3  # beyond those that the spread of the token counts requires


@dataclass(frozen=True)
class StaticShapes:
    """A padding policy with a fixed set of shapes."""

    batches: dict[BatchShape, Examples]  # from the smallest shape to the largest, each with a batch that fits it

    def __call__(self, examples: Examples) -> BatchShape:
        """Return the first shape that holds `examples`, or a dynamic shape if they have far too many targets."""
        counts = len(examples), int(examples.lengths.sum()), int(count_targets(examples).sum())
        for shape in self.batches:
            if _is_compatible_shape(shape, *counts):
                return shape
        return compute_gpu_shape(examples)


def _is_compatible_shape(shape: BatchShape, example_count: int, token_count: int, target_count: int) -> bool:
    """Return whether `shape` holds a batch with these counts, and 1 to `max_seqlen` rows in each padding sequence."""
    padding_sequence_count = shape.sequence_count - example_count
    max_padding = padding_sequence_count * shape.max_seqlen
    return (
        example_count <= shape.example_count
        and target_count <= shape.target_count
        and padding_sequence_count <= shape.token_count - token_count <= max_padding
        and padding_sequence_count <= shape.output_count - target_count - example_count <= max_padding
    )


def sample_examples_for_shapes(sampler: Sampler) -> Examples:
    """Return the examples to plan shapes from: always the first of `sampler`, so that a resume gets the same shapes."""
    return sampler.sample_examples(0, max(SAMPLE_TOKEN_COUNT // sampler.max_seq_length, MIN_SAMPLE_EXAMPLE_COUNT))


def plan_static_shapes(examples: Examples, batch_sizes: list[int], max_target_count: int) -> StaticShapes:
    """Return shapes fitted to micro-batches of `batch_sizes`, which are simulated by resampling `examples`.

    The last shape holds any batch whose examples have at most `max_target_count` targets each.
    """
    max_batch_size, max_length = max(batch_sizes), examples.input_ids.shape[1]
    max_seqlen = round_up(max_length, GPU_ALIGNMENT)
    example_counts = np.resize(batch_sizes, SIMULATED_BATCH_COUNT)
    example_indices = np.random.default_rng(0).integers(len(examples), size=(SIMULATED_BATCH_COUNT, max_batch_size))
    is_in_batch = np.arange(max_batch_size) < example_counts[:, None]
    token_counts = (examples.lengths[example_indices] * is_in_batch).sum(1)
    target_counts = (count_targets(examples)[example_indices] * is_in_batch).sum(1)
    batches = {}
    is_unassigned = np.ones(SIMULATED_BATCH_COUNT, bool)

    def build_shape(token_count: int, target_count: int, padding_sequence_count: int) -> BatchShape:
        sequence_count = max_batch_size + padding_sequence_count + EXTRA_PADDING_SEQUENCES
        return BatchShape(
            token_count=round_up(token_count + sequence_count - min(batch_sizes), GPU_ALIGNMENT),
            output_count=round_up(target_count + sequence_count, OUTPUT_ALIGNMENT),
            target_count=round_up(max(target_count, 1), OUTPUT_ALIGNMENT),
            example_count=max_batch_size,
            sequence_count=sequence_count,
            max_seqlen=max_seqlen,
            max_output_seqlen=max_seqlen,
        )

    def add_shape(shape: BatchShape) -> None:
        batch_counts = zip(example_counts, token_counts, target_counts, strict=True)
        is_compatible = np.array([_is_compatible_shape(shape, *counts) for counts in batch_counts])
        if is_compatible.any():
            batch_index = is_compatible.argmax()
            batches[shape] = examples[example_indices[batch_index, : example_counts[batch_index]]]
            is_unassigned[is_compatible] = False

    for max_token_count in np.quantile(token_counts, TOKEN_COUNT_QUANTILES, method="higher").tolist():
        is_in_bucket = is_unassigned & (token_counts <= max_token_count)
        if is_in_bucket.any():
            padding_sequence_count = (max_token_count - int(token_counts[is_in_bucket].min())) // max_seqlen
            target_count = int(target_counts[token_counts <= max_token_count + GPU_ALIGNMENT].max())
            add_shape(build_shape(max_token_count, target_count, padding_sequence_count))
    worst_case_target_count = max(max_batch_size * max_target_count, int(target_counts.max()))
    add_shape(build_shape(max_batch_size * max_length, worst_case_target_count, max_batch_size))
    return StaticShapes(batches)
