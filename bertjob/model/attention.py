"""Attention backends over packed examples, built from torch's operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertjob.batch import VarlenLayout
from bertjob.model.ops import DropoutState, dropout


class AttentionMetadata(NamedTuple):
    """The sequence layouts of the `queries` and `keys`. A query attends only to the keys of its sequence."""

    queries: VarlenLayout[Tensor]
    keys: VarlenLayout[Tensor]
    max_seqlen: int


# The projections are one tensor [tokens, 3, heads, head_dim], or else the queries [outputs, 1, heads, head_dim] and
# the keys and values [tokens, 2, heads, head_dim]. The result is [queries, heads, head_dim].
type AttentionBackend = Callable[[list[Tensor], AttentionMetadata, DropoutState], Tensor]


def split_projections(projections: list[Tensor]) -> list[Tensor]:
    """Return views of the queries, keys and values in `projections`, each [tokens, heads, head_dim]."""
    return [view for tensor in projections for view in tensor.unbind(1)]


class _InvertibleGather(torch.autograd.Function):
    """A gather whose gradient is the inverse gather, since autograd's scatter is slower and not deterministic.

    `is_gathered` is false for the rows of `values` that get no gradient.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, inverse_indices: Tensor, is_gathered: Tensor) -> Tensor:
        ctx.save_for_backward(inverse_indices, is_gathered)
        return values.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        inverse_indices, is_gathered = ctx.saved_tensors
        return torch.where(is_gathered[:, None, None], gradient.index_select(0, inverse_indices), 0), None, None, None


def _pad_tokens(packed: Tensor, layout: VarlenLayout[Tensor]) -> Tensor:
    """Return `packed` [tokens, heads, head_dim] as [examples, heads, max_seqlen, head_dim]."""
    padded = _InvertibleGather.apply(packed, layout.token_indices.flatten(), layout.padded_positions, layout.token_mask)
    return padded.unflatten(0, layout.token_indices.shape).transpose(1, 2).contiguous()


def _unpad_tokens(padded: Tensor, layout: VarlenLayout[Tensor]) -> Tensor:
    """Return `padded` [examples, heads, max_seqlen, head_dim] as [tokens, heads, head_dim]."""
    token_indices, is_token = layout.token_indices.flatten(), layout.attention_bias.flatten() == 0
    rows = padded.transpose(1, 2).flatten(0, 1)
    return _InvertibleGather.apply(rows, layout.padded_positions, token_indices, is_token)


class _AttentionScores(torch.autograd.Function):
    """Computes `query @ key.mT`. Autograd would return the gradient of `key` transposed, which is slow to gather."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(query, key)
        return query @ key.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        query, key = ctx.saved_tensors
        return gradient @ key, gradient.mT @ query


class _SoftmaxDropout(torch.autograd.Function):
    """Softmax, then dropout. It saves both results in the compute dtype, so the gradient needs no exponential."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, bias: Tensor, dropout_probability: float, row_keys: Tensor, column_keys: Tensor
    ) -> Tensor:
        probabilities = (scores.float() + bias).softmax(-1)
        output = dropout(probabilities, dropout_probability, row_keys, column_keys)
        # Compiled by torch 2.11, an output that went through a no-op cast gets a gradient of zero.
        output = output.to(scores.dtype, copy=torch.compiler.is_compiling())
        ctx.save_for_backward(probabilities.to(scores.dtype), output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        probabilities, output = ctx.saved_tensors
        weighted_gradient = gradient.float() * output
        d_scores = weighted_gradient - probabilities * weighted_gradient.sum(-1, keepdim=True)
        return d_scores.to(gradient.dtype), None, None, None, None


def padded_attention(projections: list[Tensor], metadata: AttentionMetadata, dropout_state: DropoutState) -> Tensor:
    """Return the attention output for `projections`, from two batched matmuls and a softmax in the padded layout.

    This backend runs on every device, is the reference for the others, and is the fastest on a CPU.
    """
    query, key, value = split_projections(projections)
    scaled_query = _pad_tokens(query * query.shape[-1] ** -0.5, metadata.queries)
    scores = _AttentionScores.apply(scaled_query, _pad_tokens(key, metadata.keys))
    bias = metadata.keys.attention_bias[:, None, None, :]
    row_keys = dropout_state.row_keys[metadata.queries.token_indices][:, None, :, None]
    column_keys = dropout_state.column_keys[:, None, :]
    probabilities = _SoftmaxDropout.apply(scores, bias, dropout_state.probability, row_keys, column_keys)
    return _unpad_tokens(probabilities @ _pad_tokens(value, metadata.keys), metadata.queries)


def _get_varlen_arguments(metadata: AttentionMetadata) -> tuple[Tensor, Tensor, int, int]:
    return metadata.queries.cu_seqlens, metadata.keys.cu_seqlens, metadata.max_seqlen, metadata.max_seqlen


# The public variable-length operator has no dropout, so the next two call the private ones that SDPA uses for jagged
# tensors. Their masks come from torch's generator, not from the keys in `dropout_state`.
def flash_attention(projections: list[Tensor], metadata: AttentionMetadata, dropout_state: DropoutState) -> Tensor:
    """Return the attention output for `projections`, from torch's FlashAttention kernel."""
    arguments = *split_projections(projections), *_get_varlen_arguments(metadata)
    return torch.ops.aten._flash_attention_forward(*arguments, dropout_state.probability, False, False)[0]


def memory_efficient_attention(
    projections: list[Tensor], metadata: AttentionMetadata, dropout_state: DropoutState
) -> Tensor:
    """Return the attention output for `projections`, from torch's memory-efficient kernel."""
    arguments = *(view.unsqueeze(0) for view in split_projections(projections)), None, *_get_varlen_arguments(metadata)
    return torch.ops.aten._efficient_attention_forward(*arguments, dropout_state.probability, 0, True)[0].squeeze(0)


def varlen_attention(projections: list[Tensor], metadata: AttentionMetadata, dropout_state: DropoutState) -> Tensor:
    """Return the attention output for `projections`, from `varlen_attn`, which calls cuDNN on Hopper and Blackwell."""
    from torch.nn.attention.varlen import varlen_attn

    if dropout_state.probability:
        raise ValueError(f"varlen_attn supports no dropout, but the probability is {dropout_state.probability}")
    query, key, value = split_projections(projections)
    return varlen_attn(query, key, value, *_get_varlen_arguments(metadata))  # type: ignore[return-value]
