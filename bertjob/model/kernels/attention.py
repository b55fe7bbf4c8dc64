"""Flash attention over packed examples, with the dropout masks of `padded_attention`.

It reads the projections in the layout of their matmul's output, and writes their gradient in the same layout.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op

from bertjob.model.attention import AttentionMetadata
from bertjob.model.kernels.launch import divide_rounding_up, launch_kernel
from bertjob.model.kernels.tiles import TILES
from bertjob.model.ops import DropoutState, compute_threshold

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _locate_program(HEADS: tl.constexpr, TILE_COUNT: tl.constexpr):
    """Return this program's tile, head and sequence indices."""
    program = tl.program_id(0)
    return program % TILE_COUNT, program // TILE_COUNT % HEADS, program // (TILE_COUNT * HEADS)


@triton.jit
def _get_extent(start, end):
    """Return the 64-bit offset and the length of the rows from `start` to `end`."""
    # The caller loads both: torch assumes that a helper writes to its pointer if its result is part of an address.
    return start.to(tl.int64), end - start


@triton.jit
def _locate_head(
    projections, key_values, query_start, key_start, head,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Return pointers to a sequence's first query, key and value. Without `key_values`, `projections` has all three."""
    if key_values is None:
        key = projections + key_start * K_STRIDE + (HEADS + head) * HEAD_DIM
    else:
        key = key_values + key_start * K_STRIDE + head * HEAD_DIM
    return projections + query_start * Q_STRIDE + head * HEAD_DIM, key, key + HEADS * HEAD_DIM


@triton.jit
def _load_rows(base, rows, row_count, STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr):
    return tl.load(base + rows[:, None] * STRIDE + tl.arange(0, HEAD_DIM), rows[:, None] < row_count, 0.0)


@triton.jit
def _store_rows(base, rows, row_count, STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, values):
    tl.store(base + rows[:, None] * STRIDE + tl.arange(0, HEAD_DIM), values, rows[:, None] < row_count)


@triton.jit
def _attention_forward(
    projections, key_values, cu_seqlens_q, cu_seqlens_k, row_keys, column_keys, output, logsumexp,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    MAX_SEQLEN: tl.constexpr, TILE_COUNT: tl.constexpr, DROPOUT: tl.constexpr, THRESHOLD: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """Write `output` for one tile of queries, and `logsumexp` in base 2, laid out as [sequence, head, query]."""
    tile, head, sequence = _locate_program(HEADS, TILE_COUNT)
    query_start, query_count = _get_extent(tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1))
    key_start, key_count = _get_extent(tl.load(cu_seqlens_k + sequence), tl.load(cu_seqlens_k + sequence + 1))
    if tile * BLOCK_QUERIES >= query_count:
        return
    query, key, value = _locate_head(
        projections, key_values, query_start, key_start, head, Q_STRIDE, K_STRIDE, HEADS, HEAD_DIM
    )
    rows = tile * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    q = _load_rows(query, rows, query_count, Q_STRIDE, HEAD_DIM)
    row_key = tl.load(row_keys + query_start + rows, rows < query_count, 1)
    row_max, row_sum = tl.full([BLOCK_QUERIES], -float("inf"), tl.float32), tl.zeros([BLOCK_QUERIES], tl.float32)
    accumulator = tl.zeros([BLOCK_QUERIES, HEAD_DIM], tl.float32)
    for start in range(0, key_count, BLOCK_KEYS):
        columns = start + tl.arange(0, BLOCK_KEYS)
        k = _load_rows(key, columns, key_count, K_STRIDE, HEAD_DIM)
        scores = tl.dot(q, k.T) * (HEAD_DIM**-0.5 * LOG2_E) + tl.where(columns < key_count, 0.0, -float("inf"))
        previous_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
        exponentials, rescale = tl.exp2(scores - row_max[:, None]), tl.exp2(previous_max - row_max)
        row_sum = row_sum * rescale + tl.sum(exponentials, 1)
        if DROPOUT > 0:
            column_key = tl.load(column_keys + head * MAX_SEQLEN + columns, columns < MAX_SEQLEN, 1)
            exponentials = tl.where(row_key[:, None] * column_key >= THRESHOLD, exponentials, 0.0)
        v = _load_rows(value, columns, key_count, K_STRIDE, HEAD_DIM)
        accumulator = tl.dot(exponentials.to(v.dtype), v, accumulator * rescale[:, None])
    accumulator *= (1 / (row_sum * (1 - DROPOUT)))[:, None]
    output += (query_start * HEADS + head) * HEAD_DIM
    _store_rows(output, rows, query_count, HEADS * HEAD_DIM, HEAD_DIM, accumulator)
    logsumexp += query_start * HEADS + head * query_count
    tl.store(logsumexp + rows, row_max + tl.log2(row_sum), rows < query_count)


@triton.jit
def _attention_query_backward(
    projections, key_values, cu_seqlens_q, cu_seqlens_k, row_keys, column_keys, output, logsumexp,
    d_output, deltas, d_projections,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    MAX_SEQLEN: tl.constexpr, TILE_COUNT: tl.constexpr, DROPOUT: tl.constexpr, THRESHOLD: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """Write the gradient of one tile of queries, and `deltas`: each row's sum of probabilities * d_probabilities."""
    tile, head, sequence = _locate_program(HEADS, TILE_COUNT)
    query_start, query_count = _get_extent(tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1))
    key_start, key_count = _get_extent(tl.load(cu_seqlens_k + sequence), tl.load(cu_seqlens_k + sequence + 1))
    if tile * BLOCK_QUERIES >= query_count:
        return
    query, key, value = _locate_head(
        projections, key_values, query_start, key_start, head, Q_STRIDE, K_STRIDE, HEADS, HEAD_DIM
    )
    rows = tile * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    output_offset, row_offset = (query_start * HEADS + head) * HEAD_DIM, query_start * HEADS + head * query_count
    q = _load_rows(query, rows, query_count, Q_STRIDE, HEAD_DIM)
    o = _load_rows(output + output_offset, rows, query_count, HEADS * HEAD_DIM, HEAD_DIM)
    d_o = _load_rows(d_output + output_offset, rows, query_count, HEADS * HEAD_DIM, HEAD_DIM)
    delta = tl.sum(d_o.to(tl.float32) * o, 1) * (1 - DROPOUT)
    tl.store(deltas + row_offset + rows, delta, rows < query_count)
    normalizer = tl.load(logsumexp + row_offset + rows, rows < query_count, 0.0)
    row_key = tl.load(row_keys + query_start + rows, rows < query_count, 1)
    d_q = tl.zeros([BLOCK_QUERIES, HEAD_DIM], tl.float32)
    for start in range(0, key_count, BLOCK_KEYS):
        columns = start + tl.arange(0, BLOCK_KEYS)
        k = _load_rows(key, columns, key_count, K_STRIDE, HEAD_DIM)
        v = _load_rows(value, columns, key_count, K_STRIDE, HEAD_DIM)
        probabilities = tl.exp2(tl.dot(q, k.T) * (HEAD_DIM**-0.5 * LOG2_E) - normalizer[:, None])
        probabilities = tl.where(columns < key_count, probabilities, 0.0)
        d_probabilities = tl.dot(d_o, v.T)
        if DROPOUT > 0:
            column_key = tl.load(column_keys + head * MAX_SEQLEN + columns, columns < MAX_SEQLEN, 1)
            d_probabilities = tl.where(row_key[:, None] * column_key >= THRESHOLD, d_probabilities, 0.0)
        d_q = tl.dot((probabilities * (d_probabilities - delta[:, None])).to(k.dtype), k, d_q)
    d_query = d_projections + query_start * Q_STRIDE + head * HEAD_DIM
    _store_rows(d_query, rows, query_count, Q_STRIDE, HEAD_DIM, d_q * (HEAD_DIM**-0.5 / (1 - DROPOUT)))


@triton.jit
def _attention_key_backward(
    projections, key_values, cu_seqlens_q, cu_seqlens_k, row_keys, column_keys, output, logsumexp,
    d_output, deltas, d_projections, d_key_values,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    MAX_SEQLEN: tl.constexpr, TILE_COUNT: tl.constexpr, DROPOUT: tl.constexpr, THRESHOLD: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """Write the gradients of one tile of keys and values."""
    # Without `deltas`, the tile holds every key of the sequence, and the kernel also writes the queries' gradient.
    tile, head, sequence = _locate_program(HEADS, TILE_COUNT)
    query_start, query_count = _get_extent(tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1))
    key_start, key_count = _get_extent(tl.load(cu_seqlens_k + sequence), tl.load(cu_seqlens_k + sequence + 1))
    if tile * BLOCK_KEYS >= key_count:
        return
    query, key, value = _locate_head(
        projections, key_values, query_start, key_start, head, Q_STRIDE, K_STRIDE, HEADS, HEAD_DIM
    )
    d_query, d_key, d_value = _locate_head(
        d_projections, d_key_values, query_start, key_start, head, Q_STRIDE, K_STRIDE, HEADS, HEAD_DIM
    )
    columns = tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    output_offset, row_offset = (query_start * HEADS + head) * HEAD_DIM, query_start * HEADS + head * query_count
    k = _load_rows(key, columns, key_count, K_STRIDE, HEAD_DIM)
    v = _load_rows(value, columns, key_count, K_STRIDE, HEAD_DIM)
    column_key = tl.load(column_keys + head * MAX_SEQLEN + columns, columns < MAX_SEQLEN, 1)
    d_k, d_v = tl.zeros([BLOCK_KEYS, HEAD_DIM], tl.float32), tl.zeros([BLOCK_KEYS, HEAD_DIM], tl.float32)
    for start in range(0, query_count, BLOCK_QUERIES):
        rows = start + tl.arange(0, BLOCK_QUERIES)
        q = _load_rows(query, rows, query_count, Q_STRIDE, HEAD_DIM)
        d_o = _load_rows(d_output + output_offset, rows, query_count, HEADS * HEAD_DIM, HEAD_DIM)
        normalizer = tl.load(logsumexp + row_offset + rows, rows < query_count, 0.0)
        probabilities = tl.exp2(tl.dot(k, q.T) * (HEAD_DIM**-0.5 * LOG2_E) - normalizer)  # [keys, queries]
        if deltas is None:
            probabilities = tl.where(columns[:, None] < key_count, probabilities, 0.0)
            o = _load_rows(output + output_offset, rows, query_count, HEADS * HEAD_DIM, HEAD_DIM)
            delta = tl.sum(d_o.to(tl.float32) * o, 1) * (1 - DROPOUT)
        else:
            delta = tl.load(deltas + row_offset + rows, rows < query_count, 0.0)
        masked_probabilities = probabilities
        if DROPOUT > 0:
            row_key = tl.load(row_keys + query_start + rows, rows < query_count, 1)
            masked_probabilities = tl.where(column_key[:, None] * row_key >= THRESHOLD, probabilities, 0.0)
        d_v = tl.dot(masked_probabilities.to(v.dtype), d_o, d_v)
        d_scores = (masked_probabilities * tl.dot(v, d_o.T) - probabilities * delta).to(k.dtype)
        d_k = tl.dot(d_scores, q, d_k)
        if deltas is None:
            d_q = tl.dot(d_scores.T, k) * (HEAD_DIM**-0.5 / (1 - DROPOUT))
            _store_rows(d_query, rows, query_count, Q_STRIDE, HEAD_DIM, d_q)
    _store_rows(d_key, columns, key_count, K_STRIDE, HEAD_DIM, d_k * (HEAD_DIM**-0.5 / (1 - DROPOUT)))
    _store_rows(d_value, columns, key_count, K_STRIDE, HEAD_DIM, d_v * (1 / (1 - DROPOUT)))


def _get_pointer_pair(projections: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Return the kernel arguments `projections` and `key_values`, of which the second may be None."""
    # The compiler would copy a buffer that a kernel writes through two arguments, so none is passed twice.
    return projections[0], projections[1] if len(projections) == 2 else None


def _launch_per_tile(
    kernel: Any,
    tiles: dict[str, int],
    projections: list[Tensor],
    tensors: list[Any],
    max_seqlen: int,
    dropout_probability: float,
) -> None:
    """Launch `kernel` with one program per sequence, head and tile. `tensors` starts with `cu_seqlens_q`."""
    head_count, head_dim = projections[0].shape[2:]
    block_size = tiles["BLOCK_KEYS" if kernel is _attention_key_backward else "BLOCK_QUERIES"]
    tile_count = divide_rounding_up(max_seqlen, block_size)
    program_count = (tensors[0].shape[0] - 1) * head_count * tile_count
    strides = [tensor.shape[1] * head_count * head_dim for tensor in (projections[0], projections[-1])]
    threshold = compute_threshold(dropout_probability)
    constants = *strides, head_count, head_dim, max_seqlen, tile_count, dropout_probability, threshold
    launch_kernel(kernel, program_count, *_get_pointer_pair(projections), *tensors, *constants, **tiles)


@triton_op("bertjob::attention", mutates_args=())
def _attention(
    projections: list[Tensor], layout: list[Tensor], max_seqlen: int, dropout_probability: float, tile_set: str
) -> tuple[Tensor, Tensor]:
    """Return the output and its logsumexp. `layout` is both `cu_seqlens`, then the row and column dropout keys."""
    query_count, _, head_count, head_dim = projections[0].shape
    output = projections[0].new_empty(query_count, head_count, head_dim)
    logsumexp = output.new_empty(query_count, head_count, dtype=torch.float32)
    tiles = TILES["attention"][tile_set]["forward"]
    _launch_per_tile(
        _attention_forward, tiles, projections, [*layout, output, logsumexp], max_seqlen, dropout_probability
    )
    return output, logsumexp


@triton_op("bertjob::attention_backward", mutates_args=())
def _attention_backward(
    projections: list[Tensor],
    saved: list[Tensor],
    d_output: Tensor,
    max_seqlen: int,
    dropout_probability: float,
    tile_set: str,
) -> list[Tensor]:
    """Return the gradients of `projections`. `saved` is the layout, the output and the logsumexp."""
    tiles = TILES["attention"][tile_set]
    gradients = [torch.empty_like(tensor) for tensor in projections]
    tensors = [*saved, d_output.contiguous()]
    deltas, key_tiles = None, tiles["single_tile_backward"]
    if max_seqlen > key_tiles["BLOCK_KEYS"]:
        deltas, key_tiles = torch.empty_like(saved[-1]), tiles["key_backward"]
        arguments: list[Any] = [*tensors, deltas, gradients[0]]
        _launch_per_tile(
            _attention_query_backward, tiles["query_backward"], projections, arguments, max_seqlen, dropout_probability
        )
    arguments = [*tensors, deltas, *_get_pointer_pair(gradients)]
    _launch_per_tile(_attention_key_backward, key_tiles, projections, arguments, max_seqlen, dropout_probability)
    return gradients


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    projections, layout, *ctx.settings = inputs
    ctx.save_for_backward(*projections, *layout, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, d_output: Tensor, _: None) -> tuple[Any, ...]:
    tensors = list(ctx.saved_tensors)
    projections, saved = tensors[:-6], tensors[-6:]  # four layout tensors, the output and the logsumexp
    return _attention_backward(projections, saved, d_output, *ctx.settings), [None] * 4, None, None, None


_attention.register_autograd(_compute_gradients, setup_context=_save_context)


def fused_attention(
    projections: list[Tensor], metadata: AttentionMetadata, dropout_state: DropoutState, tile_set: str
) -> Tensor:
    """Return the result of `padded_attention` for `projections`, from the Triton kernels with `tile_set`."""
    dropout_keys = dropout_state.row_keys, dropout_state.column_keys.contiguous()
    layout = [metadata.queries.cu_seqlens, metadata.keys.cu_seqlens, *dropout_keys]
    projections = [tensor.contiguous() for tensor in projections]
    return _attention(projections, layout, metadata.max_seqlen, dropout_state.probability, tile_set)[0]
