"""Bias, dropout, the residual sum and the layer norm, in one pass over memory in each direction."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op

from bertjob.model.kernels.launch import count_persistent_programs, divide_rounding_up, launch_kernel
from bertjob.model.kernels.tiles import TILES
from bertjob.model.ops import DropoutState, compute_threshold
from bertjob.model.sublayers import ResidualStream


@triton.jit
def _apply_dropout(values, row_key, column_key, DROPOUT: tl.constexpr, THRESHOLD: tl.constexpr):
    if DROPOUT > 0:
        values = tl.where(row_key * column_key >= THRESHOLD, values * (1 / (1 - DROPOUT)), 0.0)
    return values


@triton.jit
def _layer_norm_forward(
    residual, branch, branch_bias, weight, bias, row_keys, column_keys, output, rounded_output, normalized, rstd,
    row_count, EPSILON: tl.constexpr, DROPOUT: tl.constexpr, THRESHOLD: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Write `output` and `rounded_output`, and `normalized` and `rstd` for the backward pass."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    row_mask, column_mask = rows < row_count, columns < WIDTH
    offsets, mask = rows * WIDTH + columns, row_mask & column_mask
    biased = tl.load(branch + offsets, mask, 0.0) + tl.load(branch_bias + columns, column_mask, 0.0)
    row_key, column_key = tl.load(row_keys + rows, row_mask), tl.load(column_keys + columns, column_mask)
    summed = tl.load(residual + offsets, mask, 0.0) + _apply_dropout(biased, row_key, column_key, DROPOUT, THRESHOLD)
    centered = tl.where(column_mask, summed - tl.sum(summed, 1, keep_dims=True) * (1 / WIDTH), 0.0)
    scale = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) * (1 / WIDTH) + EPSILON)
    result = centered * scale * tl.load(weight + columns, column_mask) + tl.load(bias + columns, column_mask)
    tl.store(output + offsets, result, mask)
    tl.store(rounded_output + offsets, result, mask)
    tl.store(normalized + offsets, centered * scale, mask)
    tl.store(rstd + rows, scale, row_mask)


@triton.jit
def _layer_norm_backward(
    d_output, d_rounded_output, weight, row_keys, column_keys, normalized, rstd, d_residual, d_branch, column_sums,
    row_count, DROPOUT: tl.constexpr, THRESHOLD: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """Write `d_residual` and `d_branch`, and per program a partial sum of the vectors' gradients to `column_sums`."""
    program, columns = tl.program_id(0), tl.arange(0, BLOCK_WIDTH)[None, :]
    column_mask = columns < WIDTH
    gamma, column_key = tl.load(weight + columns, column_mask, 0.0), tl.load(column_keys + columns, column_mask)
    d_branch_bias = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    d_weight, d_bias = d_branch_bias, d_branch_bias
    for start in range(program * BLOCK_ROWS, tl.cast(row_count, tl.int32), tl.num_programs(0) * BLOCK_ROWS):
        rows = (start + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        row_mask = rows < row_count
        offsets, mask = rows * WIDTH + columns, row_mask & column_mask
        d_result = tl.load(d_output + offsets, mask, 0.0) + tl.load(d_rounded_output + offsets, mask, 0.0)
        x_hat, scale = tl.load(normalized + offsets, mask, 0.0).to(tl.float32), tl.load(rstd + rows, row_mask, 0.0)
        row_key = tl.load(row_keys + rows, row_mask)
        d_x_hat = d_result * gamma
        projection = tl.sum(d_x_hat, 1, keep_dims=True) + x_hat * tl.sum(d_x_hat * x_hat, 1, keep_dims=True)
        d_summed = (d_x_hat - projection * (1 / WIDTH)) * scale
        d_biased = _apply_dropout(d_summed, row_key, column_key, DROPOUT, THRESHOLD)
        tl.store(d_residual + offsets, d_summed, mask)
        tl.store(d_branch + offsets, d_biased, mask)
        d_branch_bias += d_biased
        d_weight += d_result * x_hat
        d_bias += d_result
    column_sums += program * 3 * WIDTH + columns
    tl.store(column_sums, tl.sum(d_branch_bias, 0, keep_dims=True), column_mask)
    tl.store(column_sums + WIDTH, tl.sum(d_weight, 0, keep_dims=True), column_mask)
    tl.store(column_sums + 2 * WIDTH, tl.sum(d_bias, 0, keep_dims=True), column_mask)


def _get_constants(dropout_probability: float, width: int) -> tuple[float, int, int, int]:
    """Return the kernel arguments DROPOUT, THRESHOLD, WIDTH and BLOCK_WIDTH."""
    return dropout_probability, compute_threshold(dropout_probability), int(width), triton.next_power_of_2(int(width))


@triton_op("bertjob::layer_norm", mutates_args=())
def _layer_norm(
    residual: Tensor,
    branch: Tensor,
    vectors: list[Tensor],
    keys: list[Tensor],
    epsilon: float,
    dropout_probability: float,
    tile_set: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the result in fp32 and in the dtype of `branch`, then `normalized` and `rstd` for the backward pass."""
    row_count, width = residual.shape
    tiles = TILES["layer_norm"][tile_set]["forward"]
    results = (
        torch.empty_like(residual),
        torch.empty_like(branch),
        torch.empty_like(branch),
        residual.new_empty(row_count),
    )
    constants = _get_constants(dropout_probability, width)
    arguments = residual, branch, *vectors, *keys, *results, row_count, epsilon, *constants
    launch_kernel(_layer_norm_forward, divide_rounding_up(row_count, tiles["BLOCK_ROWS"]), *arguments, **tiles)
    return results


@triton_op("bertjob::layer_norm_backward", mutates_args=())
def _compute_input_gradients(
    d_output: Tensor, d_rounded_output: Tensor, saved: list[Tensor], dropout_probability: float, tile_set: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `residual`, `branch` and the three vectors. `_save_context` lists `saved`."""
    row_count, width = d_output.shape
    tiles = TILES["layer_norm"][tile_set]["backward"]
    inputs = d_output.contiguous(), d_rounded_output.contiguous()
    d_residual, d_branch = map(torch.empty_like, inputs)
    program_count = count_persistent_programs(d_output)
    column_sums = d_output.new_empty(program_count, 3, width)
    constants = _get_constants(dropout_probability, width)
    arguments = *inputs, *saved, d_residual, d_branch, column_sums, row_count, *constants
    launch_kernel(_layer_norm_backward, program_count, *arguments, **tiles)
    return d_residual, d_branch, column_sums.sum(0)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, (_, weight, _), keys, _, *ctx.settings = inputs
    ctx.save_for_backward(weight, *keys, *output[2:])
    ctx.mark_non_differentiable(*output[2:])


def _compute_gradients(ctx: Any, d_output: Tensor, d_rounded_output: Tensor, *_: Tensor) -> tuple[Any, ...]:
    *d_inputs, d_vectors = _compute_input_gradients(d_output, d_rounded_output, list(ctx.saved_tensors), *ctx.settings)
    return *d_inputs, list(d_vectors), [None, None], None, None, None


_layer_norm.register_autograd(_compute_gradients, setup_context=_save_context)


def fused_layer_norm(
    residual: Tensor, branch: Tensor, vectors: list[Tensor], epsilon: float, dropout_state: DropoutState, tile_set: str
) -> ResidualStream:
    """Return the result of `residual_layer_norm`, from the Triton kernels with `tile_set`."""
    inputs = residual.contiguous(), branch.contiguous(), vectors, [dropout_state.row_keys, dropout_state.column_keys]
    output, rounded_output, _, _ = _layer_norm(*inputs, epsilon, dropout_state.probability, tile_set)
    return ResidualStream(output, rounded_output)
