"""The feed-forward block, with GELU and its gradient computed while a matmul's tile is still in registers.

The programs are persistent, and each builds its tensor descriptors once, on the device.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op

from bertjob.model.kernels.launch import count_persistent_programs, divide_rounding_up, launch_kernel
from bertjob.model.kernels.tiles import TILES
from bertjob.model.sublayers import Activation

INVERSE_SQRT_2PI = tl.constexpr((2 * math.pi) ** -0.5)


@triton.jit
def _compute_gelu_and_derivative(x):
    """Return the exact GELU of `x`, and its derivative."""
    # The normal tail is formula 26.2.17 of Abramowitz and Stegun: its error is under 1e-7, and it reuses the PDF.
    pdf, t = INVERSE_SQRT_2PI * tl.exp(-0.5 * x * x), 1 / (1 + 0.2316419 * tl.abs(x))
    tail = pdf * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    cdf = tl.where(x < 0, tail, 1 - tail)
    return x * cdf, cdf + x * pdf


@triton.jit
def _make_descriptor(matrix, row_count, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    return tl.make_tensor_descriptor(matrix, [row_count, COLUMNS], [COLUMNS, 1], [BLOCK_ROWS, BLOCK_COLUMNS])


@triton.jit
def _gelu_linear_forward(
    hidden_states, up_weight, bias, activations, derivatives, M,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Write `activations` and `derivatives`. M is the token count, N the intermediate size and K the hidden size."""
    M = tl.cast(M, tl.int32)
    input_tiles = _make_descriptor(hidden_states, M, K, BLOCK_M, BLOCK_K)
    weight_tiles = _make_descriptor(up_weight, N, K, BLOCK_N, BLOCK_K)
    activation_tiles = _make_descriptor(activations, M, N, BLOCK_M, BLOCK_N)
    derivative_tiles = _make_descriptor(derivatives, M, N, BLOCK_M, BLOCK_N)
    tiles_per_row = tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tiles_per_row, tl.num_programs(0), num_stages=1):
        row, column = tile // tiles_per_row * BLOCK_M, tile % tiles_per_row * BLOCK_N
        accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            accumulator = tl.dot(input_tiles.load([row, start]), weight_tiles.load([column, start]).T, accumulator)
        columns = column + tl.arange(0, BLOCK_N)
        activation, derivative = _compute_gelu_and_derivative(accumulator + tl.load(bias + columns, columns < N, 0.0))
        activation_tiles.store([row, column], activation.to(activation_tiles.dtype))
        derivative_tiles.store([row, column], derivative.to(derivative_tiles.dtype))


@triton.jit
def _gelu_linear_backward(
    d_output, down_weight, derivatives, d_preactivations, column_sums, M,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Write `d_preactivations`, and one partial sum of the bias gradient per row of tiles to `column_sums`."""
    M = tl.cast(M, tl.int32)
    d_output_tiles = _make_descriptor(d_output, M, K, BLOCK_M, BLOCK_K)
    weight_tiles = _make_descriptor(down_weight, K, N, BLOCK_K, BLOCK_N)
    derivative_tiles = _make_descriptor(derivatives, M, N, BLOCK_M, BLOCK_N)
    result_tiles = _make_descriptor(d_preactivations, M, N, BLOCK_M, BLOCK_N)
    tiles_per_row = tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tiles_per_row, tl.num_programs(0), num_stages=1):
        row, column = tile // tiles_per_row * BLOCK_M, tile % tiles_per_row * BLOCK_N
        accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            accumulator = tl.dot(d_output_tiles.load([row, start]), weight_tiles.load([start, column]), accumulator)
        accumulator *= derivative_tiles.load([row, column])
        result_tiles.store([row, column], accumulator.to(result_tiles.dtype))
        columns = column + tl.arange(0, BLOCK_N)
        tl.store(column_sums + tile // tiles_per_row * N + columns, tl.sum(accumulator, 0), columns < N)


def _launch_persistent(kernel: Any, tiles: dict[str, int], intermediate_size: int, *tensors: Tensor) -> None:
    """Launch `kernel` on `tensors`, of which the first is [tokens, hidden]."""
    token_count, hidden_size = tensors[0].shape
    # Descriptors need scratch memory. Triton's allocator is per thread, and backward passes run in a separate thread.
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    program_count = count_persistent_programs(tensors[0])
    launch_kernel(kernel, program_count, *tensors, token_count, intermediate_size, hidden_size, **tiles)


@triton_op("bertjob::feed_forward", mutates_args=())
def _feed_forward(
    hidden_states: Tensor, up_weight: Tensor, bias: Tensor, down_weight: Tensor, tile_set: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the block's output, then GELU's values and derivatives for the backward pass."""
    activations = hidden_states.new_empty(hidden_states.shape[0], up_weight.shape[0])
    derivatives, tiles = torch.empty_like(activations), TILES["feed_forward"][tile_set]["forward"]
    _launch_persistent(_gelu_linear_forward, tiles, len(bias), hidden_states, up_weight, bias, activations, derivatives)
    return activations @ down_weight.T, activations, derivatives


@triton_op("bertjob::feed_forward_backward", mutates_args=())
def _feed_forward_backward(
    d_output: Tensor, down_weight: Tensor, derivatives: Tensor, tile_set: str
) -> tuple[Tensor, Tensor]:
    """Return the gradients of GELU's input and of the bias."""
    token_count, intermediate_size = derivatives.shape
    tiles = TILES["feed_forward"][tile_set]["backward"]
    d_preactivations = torch.empty_like(derivatives)
    # With one extra row, the size is never 1, for which the compiler would specialize.
    sum_count = divide_rounding_up(token_count, tiles["BLOCK_M"]) + 1
    column_sums = d_output.new_zeros(sum_count, intermediate_size, dtype=torch.float32)
    tensors = d_output.contiguous(), down_weight, derivatives, d_preactivations, column_sums
    _launch_persistent(_gelu_linear_backward, tiles, intermediate_size, *tensors)
    return d_preactivations, column_sums.sum(0)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden_states, up_weight, _, down_weight, ctx.tile_set = inputs
    ctx.save_for_backward(hidden_states, up_weight, down_weight, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, d_output: Tensor, *_: None) -> tuple[Tensor, Tensor, Tensor, Tensor, None]:
    hidden_states, up_weight, down_weight, activations, derivatives = ctx.saved_tensors
    d_preactivations, d_bias = _feed_forward_backward(d_output, down_weight, derivatives, ctx.tile_set)
    return d_preactivations @ up_weight, d_preactivations.T @ hidden_states, d_bias, d_output.T @ activations, None


_feed_forward.register_autograd(_compute_gradients, setup_context=_save_context)


def fused_feed_forward(
    hidden_states: Tensor, up_weight: Tensor, bias: Tensor, down_weight: Tensor, activation: Activation, tile_set: str
) -> Tensor:
    """Return the result of `feed_forward` from the Triton kernels with `tile_set`. `activation` must be exact GELU."""
    dtype = hidden_states.dtype
    return _feed_forward(hidden_states.contiguous(), up_weight.to(dtype), bias, down_weight.to(dtype), tile_set)[0]
