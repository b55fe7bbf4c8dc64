"""The variable-length attention backends without a GPU: their arguments, their self-check, and tracing."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from reference_model import (
    assert_same_gradients,
    build_packed_model,
    build_random_examples,
    build_small_model,
    compute_packed_gradients,
    compute_reference_gradients,
    trace_on_meta_device,
)
from torch._subclasses.fake_tensor import FakeTensorMode

from bertjob.batch import VarlenLayout, build_synthetic_examples, compute_gpu_shape, pack_examples
from bertjob.model import attention, backends, ops
from bertjob.model.backends import KernelConfig
from bertjob.model.kernel_checks import choose_plain_kernels


def compute_varlen_attention(projections, metadata, dropout_state):
    """Return what a variable-length kernel computes for `projections`, using only the `cu_seqlens` in `metadata`."""
    query, key, value = attention.split_projections(projections)
    cu_seqlens_q, cu_seqlens_k = metadata.queries.cu_seqlens, metadata.keys.cu_seqlens
    assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_k.diff().max() <= metadata.max_seqlen
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, dropout_p=dropout_state.probability)
    outputs = []
    for query_span, key_span in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        inputs = query[slice(*query_span)], key[slice(*key_span)], value[slice(*key_span)]
        outputs.append(sdpa(*(tensor.transpose(0, 1) for tensor in inputs)).transpose(0, 1))
    return torch.cat(outputs)


def register_attention_backends(monkeypatch, *functions):
    """Register each of `functions` as an attention backend under its name, and return the names."""
    for function in functions:
        monkeypatch.setitem(backends.TORCH_BACKENDS["attention"], function.__name__, function)
    return [function.__name__ for function in functions]


def test_attention_from_cu_seqlens_matches_transformers(monkeypatch):
    model, examples = build_small_model(), build_random_examples([37, 5, 64, 18])
    kernels = KernelConfig(*register_attention_backends(monkeypatch, compute_varlen_attention))
    actual = compute_packed_gradients(build_packed_model(model, kernels=kernels), examples)
    assert_same_gradients(actual, compute_reference_gradients(model, examples), 2e-5)


@pytest.mark.parametrize("example_count", [1, 127, 128, 129, 256, 257, 512, 513, 1024, 4097])
@pytest.mark.parametrize("length", [127, 128])
def test_cu_seqlens_cover_all_rows_within_max_seqlen(example_count, length):
    examples = build_synthetic_examples(example_count, length, 127, next_sentence=True)
    batch = pack_examples(examples, compute_gpu_shape(examples))
    assert len(batch.tokens.cu_seqlens) == len(batch.outputs.cu_seqlens)
    for layout in (batch.tokens, batch.outputs):
        assert (layout.cu_seqlens[0], layout.cu_seqlens[-1]) == (0, len(layout.token_mask))
        assert 1 <= np.diff(layout.cu_seqlens).min() <= np.diff(layout.cu_seqlens).max() <= 128


def test_self_check_rejects_incorrect_backends(monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("no such kernel")

    def raise_empty_error(*arguments):
        raise RuntimeError

    def scale_projections(projections, *arguments):
        return compute_varlen_attention([projections[0] * 1.2, *projections[1:]], *arguments)

    def ignore_dropout(projections, metadata, dropout_state):
        return compute_varlen_attention(projections, metadata, dropout_state._replace(probability=0.0))

    def resample_masks_in_backward(*arguments):
        output, resampled_output = compute_varlen_attention(*arguments), compute_varlen_attention(*arguments)
        return output.detach() + resampled_output - resampled_output.detach()

    incorrect_backends = raise_error, raise_empty_error, scale_projections, ignore_dropout, resample_masks_in_backward
    names = register_attention_backends(monkeypatch, *incorrect_backends, compute_varlen_attention)
    monkeypatch.setitem(backends.DEFAULT_ATTENTION_BACKENDS, "cpu", names)
    assert choose_plain_kernels(torch.device("cpu"), torch.bfloat16, 64).attention == "compute_varlen_attention"


@pytest.mark.parametrize("name", backends.DEFAULT_ATTENTION_BACKENDS["cuda"])
def test_gpu_backend_accepts_fake_cuda_tensors(name):
    with FakeTensorMode():
        layout = VarlenLayout(torch.empty(6, dtype=torch.int32, device="cuda"), *[None] * 4)
        projections = [
            torch.empty(*shape, 2, 64, dtype=torch.bfloat16, device="cuda") for shape in [(128, 1), (256, 2)]
        ]
        metadata, dropout_state = attention.AttentionMetadata(layout, layout, 128), ops.DropoutState(0.1, None, None)
        output = backends.get_backend("attention", name)(projections, metadata, dropout_state)
    assert output.is_cuda and output.shape == (128, 2, 64)


@pytest.mark.parametrize("name", backends.DEFAULT_ATTENTION_BACKENDS["cuda"])
def test_gpu_step_traces_without_graph_breaks_or_host_reads(name, monkeypatch):
    graphs = trace_on_meta_device(KernelConfig(name), monkeypatch)
    assert len(graphs) == 8  # four blocks, forward and backward
    assert sum(f"_{name}_attention_backward.default" in graph.code for graph in graphs) == 2
