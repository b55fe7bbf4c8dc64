"""The post-norm transformer encoder layer over packed tokens, for every family that has BERT's layer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bertjob.model.attention import AttentionBackend, AttentionMetadata
from bertjob.model.ops import DropoutState, linear, rounded_linear
from bertjob.model.sublayers import Activation, ResidualStream


class LayerParameters(NamedTuple):
    """The 16 parameters of a transformers layer, concatenated into 5."""

    qkv_weight: nn.Parameter
    attention_output_weight: nn.Parameter
    up_weight: nn.Parameter
    down_weight: nn.Parameter
    vectors: nn.Parameter

    def split_vectors(self) -> tuple[Tensor, list[Tensor], Tensor, list[Tensor]]:
        """Return the QKV bias, the attention output vectors, the up bias, and the feed-forward output vectors.

        A sublayer's output vectors are its last bias, and its layer norm's weight and bias.
        """
        intermediate_size, hidden_size = self.up_weight.shape
        slices = self.vectors.split([3 * hidden_size, *[hidden_size] * 6, intermediate_size])
        return slices[0], list(slices[1:4]), slices[7], list(slices[4:7])


class LayerSettings(NamedTuple):
    """The backends and hyperparameters that all layers of a forward pass have in common."""

    attention: AttentionBackend
    feed_forward: Callable[..., Tensor]
    layer_norm: Callable[..., ResidualStream]
    activation: Activation
    dtype: torch.dtype
    head_count: int
    epsilon: float
    attention_dropout: float
    hidden_dropout: float


class DropoutKeys(NamedTuple):
    """The keys of a layer's three dropouts: after attention, after the feed-forward block, and within attention."""

    rows: Tensor  # [3, queries]
    features: Tensor  # [2, hidden]
    positions: Tensor  # [heads, max_seqlen]

    def get_hidden_dropout(self, index: int, settings: LayerSettings) -> DropoutState:
        """Return the dropout after attention for `index` 0, and after the feed-forward block for 1."""
        return DropoutState(settings.hidden_dropout, self.rows[index], self.features[index])


def run_encoder_layer(
    parameters: LayerParameters,
    stream: ResidualStream,
    query_states: Tensor | None,
    metadata: AttentionMetadata,
    keys: DropoutKeys,
    settings: LayerSettings,
) -> ResidualStream:
    """Return the layer's output for `stream`, or only for `query_states` if that subset of its tokens is passed."""
    dtype, epsilon = settings.dtype, settings.epsilon
    qkv_bias, attention_vectors, up_bias, output_vectors = parameters.split_vectors()
    if query_states is None:
        residual = stream.fp32
        projections = [rounded_linear(stream.cast_states(dtype), parameters.qkv_weight, qkv_bias)]
    else:
        residual, sizes = query_states, [query_states.shape[1], 2 * query_states.shape[1]]
        inputs = query_states.to(dtype), stream.cast_states(dtype)
        projections = list(map(rounded_linear, inputs, parameters.qkv_weight.split(sizes), qkv_bias.split(sizes)))
    head_shape = -1, settings.head_count, residual.shape[1] // settings.head_count
    dropout_state = DropoutState(settings.attention_dropout, keys.rows[2], keys.positions)
    context = settings.attention([tensor.unflatten(1, head_shape) for tensor in projections], metadata, dropout_state)
    branch = linear(context.flatten(1), parameters.attention_output_weight.to(dtype))
    stream = settings.layer_norm(residual, branch, attention_vectors, epsilon, keys.get_hidden_dropout(0, settings))
    branch = settings.feed_forward(
        stream.cast_states(dtype), parameters.up_weight, up_bias, parameters.down_weight, settings.activation
    )
    return settings.layer_norm(stream.fp32, branch, output_vectors, epsilon, keys.get_hidden_dropout(1, settings))
