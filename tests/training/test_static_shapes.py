"""The static batch shapes for which CUDA graphs are captured."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_model import (
    assert_same_gradients,
    build_packed_model,
    build_random_examples,
    build_small_model,
    compute_packed_gradients,
    compute_reference_gradients,
)

from bertjob.batch import pack_examples, sample_random_examples
from bertjob.training.static_shapes import plan_static_shapes


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(1, 70), st.sampled_from([8, 100, 128, 512]), st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_every_batch_gets_static_shape_whose_sequences_cover_all_rows(
    batch_size, max_length, planned_length_fraction, actual_length_fraction, is_uneven
):
    generator = np.random.default_rng(0)
    max_batch_size = batch_size + 1 if is_uneven else batch_size

    def sample_examples(example_count, min_length_fraction):
        lengths = generator.integers(max(int(min_length_fraction * max_length), 1), max_length + 1, example_count)
        return sample_random_examples(lengths, max_length, 0.15, vocab_size=9)

    planning_examples = sample_examples(300, planned_length_fraction)
    policy = plan_static_shapes(planning_examples, [batch_size, max_batch_size], int(0.15 * max_length))
    assert len(policy.batches) <= 6
    smallest_batch = sample_random_examples(np.ones(1, int), max_length, 0.15, vocab_size=9)
    batches = smallest_batch, sample_examples(max_batch_size, 1), sample_examples(batch_size, actual_length_fraction)
    for shape, examples in [*policy.batches.items(), *((policy(examples), examples) for examples in batches)]:
        batch = pack_examples(examples, shape)
        assert shape in policy.batches and len(batch.next_sentence_labels) == max_batch_size
        for layout, row_count in ((batch.tokens, shape.token_count), (batch.outputs, shape.output_count)):
            lengths = np.diff(layout.cu_seqlens)
            assert (len(lengths), lengths.sum()) == (shape.sequence_count, row_count)
            assert 1 <= lengths.min() <= lengths.max() <= shape.max_seqlen


def test_static_shape_padding_preserves_gradients():
    model, examples = build_small_model(), build_random_examples([37, 5, 64])
    for shape in plan_static_shapes(build_random_examples([64, 60, 9, 50]), [5], max_target_count=30).batches:
        actual = compute_packed_gradients(build_packed_model(model), examples, shape)
        assert_same_gradients(actual, compute_reference_gradients(model, examples), 2e-5)
