"""Operators over [rows, features] for any model family: linear, layer norm, dropout, token lookup and cross-entropy.

Each is arranged so that its backward pass is cheap.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertjob.batch import IGNORE_INDEX, ROW_BLOCK

# MKL leaves AVX-512 unused on AMD, where oneDNN is twice as fast in fp32. On Intel, MKL is the faster.
ONEDNN_FOR_FP32 = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and not torch.cpu.get_capabilities()["cpu_name"].startswith("Intel")
)
INT32 = torch.iinfo(torch.int32)


class _BroadcastRows(torch.autograd.Function):
    """Repeats a vector for every row. Its gradient is summed in blocks, since full columns thrash a CPU's cache."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, row_count: int) -> Tensor:
        return vector.expand(row_count, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.unflatten(0, (-1, ROW_BLOCK)).sum(1).sum(0), None


def broadcast_rows(vector: Tensor, values: Tensor) -> Tensor:
    """Return `vector` in a form that broadcasts over the rows of `values`, with a faster gradient on a CPU."""
    return _BroadcastRows.apply(vector, values.shape[0]) if values.is_cpu else vector


@torch.library.custom_op("bertjob::onednn_linear", mutates_args=())
def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, None, "none", [], "")


def _compute_onednn_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    inputs, weight = ctx.saved_tensors
    return _onednn_linear(gradient, weight.T), _onednn_linear(gradient.T.contiguous(), inputs.T)


_onednn_linear.register_fake(lambda inputs, weight: inputs.new_empty(inputs.shape[0], weight.shape[0]))
_onednn_linear.register_autograd(
    _compute_onednn_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, from the fastest library for their device and dtype."""
    if ONEDNN_FOR_FP32 and inputs.is_cpu and inputs.dtype == torch.float32:
        return _onednn_linear(inputs, weight)
    return functional.linear(inputs, weight)


def biased_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `inputs @ weight.T + bias` in fp32. The matmul runs in the dtype of `inputs`, and `bias` is fp32."""
    return linear(inputs, weight.to(inputs.dtype)).float() + broadcast_rows(bias, inputs)


def rounded_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `inputs @ weight.T + bias`, rounded to the dtype of `inputs`."""
    if inputs.is_cpu:
        return biased_linear(inputs, weight, bias).to(inputs.dtype)
    return functional.linear(inputs, weight.to(inputs.dtype), bias.to(inputs.dtype))  # cuBLAS fuses the bias


def layer_norm(inputs: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Return the normalized rows of `inputs`, scaled by `weight` and shifted by `bias`."""
    normalized = functional.layer_norm(inputs, weight.shape, eps=epsilon)
    return normalized * broadcast_rows(weight, inputs) + broadcast_rows(bias, inputs)


class DropoutState(NamedTuple):
    """The probability and keys of one dropout."""

    probability: float
    row_keys: Tensor  # [rows]
    column_keys: Tensor  # [hidden]; for attention, [heads, max_seqlen]

    def apply_dropout(self, values: Tensor) -> Tensor:
        """Return `values` [rows, hidden] after this dropout."""
        return dropout(values, self.probability, self.row_keys[:, None], self.column_keys)


def sample_keys(*shape: int, device: torch.device) -> Tensor:
    """Return dropout keys of `shape`: odd int32 values from the default generator of `device`."""
    return torch.randint(INT32.min, INT32.max, shape, dtype=torch.int32, device=device).bitwise_or_(1)


def compute_threshold(probability: float) -> int:
    """Return the smallest hash whose element a dropout with `probability` keeps."""
    return INT32.min + int(probability * 2**32)


def dropout(values: Tensor, probability: float, row_keys: Tensor, column_keys: Tensor) -> Tensor:
    """Return `values` after dropout, with a mask hashed from `row_keys` and `column_keys`, which broadcast to it.

    The hash is the int32 multiplication of an element's two odd keys, with wraparound (multiply-shift hashing). It
    costs one instruction inside a fused kernel, and leaves no mask to store.
    """
    if probability == 0:
        return values
    keep_mask = row_keys * column_keys >= compute_threshold(probability)
    return torch.where(keep_mask, values * (1 / (1 - probability)), 0)


class _TiedLookup(torch.autograd.Function):
    """An embedding lookup that adds its gradient to the tied decoder's in place.

    Autograd would allocate and copy a second table.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, input_ids: Tensor, padding_index: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(input_ids)
        ctx.padding_index = padding_index
        return table.index_select(0, input_ids), table.detach()

    @staticmethod
    def backward(ctx: Any, d_embeddings: Tensor, d_table: Tensor) -> tuple[Tensor, None, None]:
        (input_ids,) = ctx.saved_tensors
        d_padding_row = d_table[ctx.padding_index].clone()
        d_table.index_add_(0, input_ids, d_embeddings)
        d_table[ctx.padding_index] = d_padding_row  # as in `nn.Embedding`, lookups of this row have no gradient
        return d_table, None, None


def look_up_tokens(embedding: nn.Embedding, input_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows `input_ids` of `embedding`, and the alias of its weight that the tied decoder must use."""
    return _TiedLookup.apply(embedding.weight, input_ids, embedding.padding_idx)


class _CrossEntropy(torch.autograd.Function):
    """Cross-entropy that never saves the logits in fp32: over a vocabulary, they are a small model's largest tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        biased_logits = logits + bias
        has_label, label_indices = labels != IGNORE_INDEX, labels.clamp(min=0)
        max_logits = biased_logits.amax(1)
        label_logits = logits.gather(1, label_indices[:, None])[:, 0] + bias[label_indices]
        logsumexp = (biased_logits - max_logits[:, None]).exp_().sum(1).log() + max_logits
        ctx.save_for_backward(logits, bias, labels, logsumexp)
        correct_count = ((label_logits == max_logits) & has_label).sum().float()
        ctx.mark_non_differentiable(correct_count)
        return torch.where(has_label, logsumexp - label_logits, 0).sum(), correct_count

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None]:
        logits, bias, labels, logsumexp = ctx.saved_tensors
        probabilities = (logits + bias).sub_(logsumexp[:, None]).exp_()
        is_label = torch.arange(len(bias), device=bias.device, dtype=torch.int32) == labels.int()[:, None]
        row_scales = torch.where(labels != IGNORE_INDEX, d_loss, 0)[:, None]
        d_logits = probabilities.sub_(is_label.float()).mul_(row_scales).to(logits.dtype)
        if not d_logits.is_cpu:
            return d_logits, d_logits.sum(0, dtype=torch.float32), None
        # On a CPU, a matmul with ones sums the columns without another copy of them.
        return d_logits, (d_logits.new_ones(1, d_logits.shape[0]) @ d_logits)[0].float(), None


def cross_entropy_sum(logits: Tensor, bias: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed loss of `logits + bias` against `labels`, and the count of correct predictions.

    `logits` may have any dtype, and `bias` is fp32.
    """
    return _CrossEntropy.apply(logits, bias, labels)
