"""The feed-forward and layer norm sublayers, built from torch's operators. They are the Triton kernels' reference."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bertjob.model.ops import DropoutState, biased_linear, broadcast_rows, layer_norm, linear

type Activation = Callable[[Tensor], Tensor]


class ResidualStream(NamedTuple):
    """Hidden states [rows, hidden]. On a GPU, the kernel that writes them also writes a copy in the compute dtype."""

    fp32: Tensor
    rounded: Tensor | None = None

    def cast_states(self, dtype: torch.dtype) -> Tensor:
        """Return the hidden states in the compute `dtype`, without a cast if the rounded copy exists."""
        return self.fp32.to(dtype) if self.rounded is None else self.rounded


def create_stream(hidden_states: Tensor, dtype: torch.dtype) -> ResidualStream:
    """Return the stream of the fp32 `hidden_states`, with a copy in `dtype` on a GPU."""
    needs_copy = not hidden_states.is_cpu and dtype != torch.float32
    return ResidualStream(hidden_states, hidden_states.to(dtype) if needs_copy else None)


def feed_forward(
    hidden_states: Tensor, up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, activation: Activation
) -> Tensor:
    """Return the feed-forward block's output in the dtype of `hidden_states`, without the down projection's bias."""
    intermediate_states = activation(biased_linear(hidden_states, up_weight, up_bias)).to(hidden_states.dtype)
    return linear(intermediate_states, down_weight.to(hidden_states.dtype))


def residual_layer_norm(
    residual: Tensor, branch: Tensor, vectors: list[Tensor], epsilon: float, dropout_state: DropoutState
) -> ResidualStream:
    """Return `layer_norm(residual + dropout(branch + bias))`. `vectors` are that bias and the norm's parameters."""
    branch_bias, weight, bias = vectors
    summed = residual + dropout_state.apply_dropout(branch.float() + broadcast_rows(branch_bias, branch))
    return create_stream(layer_norm(summed, weight, bias, epsilon), branch.dtype)
