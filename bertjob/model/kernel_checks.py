"""Compares a backend's outputs and gradients with those of its operator's plain implementation in fp32."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers.activations import get_activation

from bertjob.batch import PackedBatch, VarlenLayout, compute_gpu_shape, pack_examples, sample_random_examples
from bertjob.errors import summarize_error
from bertjob.model import sublayers
from bertjob.model.attention import AttentionMetadata, padded_attention
from bertjob.model.backends import DEFAULT_ATTENTION_BACKENDS, KernelConfig, get_backend
from bertjob.model.ops import DropoutState, sample_keys
from bertjob.model.transfer import move_to_device

logger = logging.getLogger(__name__)
# These bound the relative error of each row, so that one wrong token among thousands is detected.
ROW_TOLERANCES = {torch.bfloat16: 0.04, torch.float16: 0.01, torch.float32: 0.01}
type Backend = Callable[..., Any]


class MismatchError(Exception):
    """A fast path's result differs from its reference."""


class OperatorCall(NamedTuple):
    """Random inputs and output gradients for an operator. `call_backend(backend, inputs)` returns its outputs."""

    call_backend: Callable[[Backend, list[Tensor]], list[Tensor]]
    inputs: list[Tensor]
    output_gradients: list[Tensor]

    def compute_results(self, backend: Backend) -> list[Tensor]:
        """Return the outputs of `backend`, then the gradients of its inputs."""
        inputs = [tensor.detach().requires_grad_() for tensor in self.inputs]
        outputs = self.call_backend(backend, inputs)
        gradients = torch.autograd.grad(outputs, inputs, self.output_gradients)
        return [*(output.detach() for output in outputs), *gradients]

    def compute_fp32_results(self, backend: Backend) -> list[Tensor]:
        """Return `compute_results(backend)` for the inputs cast to fp32."""
        return self._replace(inputs=[tensor.float() for tensor in self.inputs]).compute_results(backend)


def _compute_attention_per_head(
    projections: list[Tensor], metadata: AttentionMetadata, dropout_state: DropoutState
) -> Tensor:
    """Return `padded_attention`, holding one head's probabilities at a time so that a job's shapes fit in memory."""
    outputs = []
    for head_index, column_keys in enumerate(dropout_state.column_keys.split(1)):
        head_projections = [tensor[:, :, head_index : head_index + 1] for tensor in projections]
        head_dropout = dropout_state._replace(column_keys=column_keys)
        outputs.append(checkpoint(padded_attention, head_projections, metadata, head_dropout, use_reentrant=False))
    return torch.cat(outputs, 1)


REFERENCE_BACKENDS: dict[str, Backend] = {
    "attention": _compute_attention_per_head,
    "feed_forward": sublayers.feed_forward,
    "layer_norm": sublayers.residual_layer_norm,
}


@dataclass(frozen=True)
class OperatorChecker:
    """Calls operators with the shapes, `dtype` and dropout that the layers of the model `config` use for `batch`."""

    config: PreTrainedConfig
    dtype: torch.dtype
    batch: PackedBatch[Tensor]

    def build_calls(self, operator: str) -> list[OperatorCall]:
        """Return the call of `operator` in a lower layer, then in the last layer, which computes only the outputs."""
        builders: dict[str, Callable[[VarlenLayout[Tensor]], OperatorCall]] = {
            "attention": partial(
                self._build_attention_call, dropout_probability=self.config.attention_probs_dropout_prob
            ),
            "feed_forward": self._build_feed_forward_call,
            "layer_norm": self._build_layer_norm_call,
        }
        return [builders[operator](layout) for layout in (self.batch.tokens, self.batch.outputs)]

    def check_backend(self, operator: str, name: str) -> None:
        """Raise `MismatchError` unless the backend `name` of `operator` matches the reference and its dropout masks."""
        for call in self.build_calls(operator):
            actual = call.compute_results(get_backend(operator, name))
            self._compare_results(actual, call.compute_fp32_results(REFERENCE_BACKENDS[operator]))

    def check_attention_with_generator_dropout(self, name: str) -> None:
        """Raise `MismatchError` if the attention backend `name`, whose masks come from torch's generator, is wrong.

        Its masks differ from the reference's, so the results are compared without dropout.
        """
        backend = get_backend("attention", name)
        for layout in (self.batch.tokens, self.batch.outputs):
            call = self._build_attention_call(layout, dropout_probability=0.0)
            expected = call.compute_fp32_results(REFERENCE_BACKENDS["attention"])
            self._compare_results(call.compute_results(backend), expected)

            call_with_dropout = self._build_attention_call(layout, dropout_probability=0.5).call_backend
            output, *gradients = call._replace(call_backend=call_with_dropout).compute_results(backend)
            if (output - expected[0]).norm() < 0.1 * expected[0].norm():
                raise MismatchError("it ignores dropout")
            # The output is linear in the values, so these two sums are equal if both passes use the same mask.
            forward_terms = output.float() * call.output_gradients[0]
            backward_terms = gradients[-1][:, -1].float() * call.inputs[-1][:, -1]
            if not (forward_terms.sum() - backward_terms.sum()).abs() <= 0.05 * forward_terms.norm():
                raise MismatchError("its forward and backward passes use different dropout masks")

    def _compare_results(self, actual: list[Tensor], expected: list[Tensor]) -> None:
        tolerance = ROW_TOLERANCES[self.dtype]
        for index, tensors in enumerate(zip(actual, expected, strict=True)):
            actual_rows, expected_rows = (torch.atleast_2d(tensor).flatten(1) for tensor in tensors)
            row_norms = expected_rows.norm(dim=1)
            row_errors = (actual_rows - expected_rows).norm(dim=1) / (row_norms + row_norms.square().mean().sqrt())
            max_error = float(row_errors.max())
            if not max_error <= tolerance:  # also true for NaN
                raise MismatchError(
                    f"result {index} differs from the plain path's by {max_error:.1%} in one row; "
                    f"the tolerance is {tolerance:.0%}"
                )

    def _sample_normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.batch.input_ids.device)

    def _sample_dropout_state(self, probability: float, row_count: int, *column_shape: int) -> DropoutState:
        device = self.batch.input_ids.device
        row_keys, column_keys = sample_keys(row_count, device=device), sample_keys(*column_shape, device=device)
        return DropoutState(probability, row_keys, column_keys)

    def _build_attention_call(self, queries: VarlenLayout[Tensor], dropout_probability: float) -> OperatorCall:
        keys, head_count = self.batch.tokens, self.config.num_attention_heads
        query_count, key_count = len(queries.token_mask), len(keys.token_mask)
        max_seqlen = keys.token_indices.shape[1]
        head_shape = head_count, self.config.hidden_size // head_count
        metadata = AttentionMetadata(queries, keys, max_seqlen)
        dropout_state = self._sample_dropout_state(dropout_probability, query_count, head_count, max_seqlen)

        def call_backend(backend: Backend, inputs: list[Tensor]) -> list[Tensor]:
            # Padding rows may hold any finite value.
            return [backend(inputs, metadata, dropout_state) * queries.token_mask[:, None, None]]

        shapes = [(key_count, 3)] if queries is keys else [(query_count, 1), (key_count, 2)]
        projections = [self._sample_normal(*shape, *head_shape) for shape in shapes]
        return OperatorCall(call_backend, projections, [self._sample_normal(query_count, *head_shape)])

    def _build_feed_forward_call(self, layout: VarlenLayout[Tensor]) -> OperatorCall:
        hidden_size, intermediate_size = self.config.hidden_size, self.config.intermediate_size
        activation, shape = get_activation(self.config.hidden_act), (len(layout.token_mask), hidden_size)

        def call_backend(backend: Backend, inputs: list[Tensor]) -> list[Tensor]:
            return [backend(*inputs, activation)]

        up_weight = self._sample_normal(intermediate_size, hidden_size, dtype=torch.float32) * hidden_size**-0.5
        up_bias = self._sample_normal(intermediate_size, dtype=torch.float32)
        down_weight = self._sample_normal(hidden_size, intermediate_size, dtype=torch.float32) * intermediate_size**-0.5
        inputs = [self._sample_normal(*shape), up_weight, up_bias, down_weight]
        return OperatorCall(call_backend, inputs, [self._sample_normal(*shape)])

    def _build_layer_norm_call(self, layout: VarlenLayout[Tensor]) -> OperatorCall:
        shape = len(layout.token_mask), self.config.hidden_size
        dropout_state = self._sample_dropout_state(self.config.hidden_dropout_prob, *shape)

        def call_backend(backend: Backend, inputs: list[Tensor]) -> list[Tensor]:
            residual, branch, *vectors = inputs
            stream = backend(residual, branch, vectors, self.config.layer_norm_eps, dropout_state)
            return [stream.fp32, stream.cast_states(branch.dtype)]

        vectors = [self._sample_normal(self.config.hidden_size, dtype=torch.float32) for _ in range(3)]
        inputs = [self._sample_normal(*shape, dtype=torch.float32), self._sample_normal(*shape), *vectors]
        output_gradients = [self._sample_normal(*shape, dtype=torch.float32), self._sample_normal(*shape)]
        return OperatorCall(call_backend, inputs, output_gradients)


def choose_plain_kernels(device: torch.device, dtype: torch.dtype, head_dim: int) -> KernelConfig:
    """Return torch's operators, with the fastest attention that passes a check for `device`, `dtype` and `head_dim`."""
    for name in DEFAULT_ATTENTION_BACKENDS[device.type]:
        examples = sample_random_examples(np.array([192, 11, 64]), max_length=192, mask_probability=0.15, vocab_size=2)
        batch = move_to_device(pack_examples(examples, compute_gpu_shape(examples)), device)
        config = PreTrainedConfig(hidden_size=2 * head_dim, num_attention_heads=2)
        try:
            OperatorChecker(config, dtype, batch).check_attention_with_generator_dropout(name)
        except MismatchError as error:
            logger.warning("The %s attention backend is not used: %s", name, error)
        except RuntimeError as error:
            logger.info("The %s attention backend does not run on %s: %s", name, device, summarize_error(error))
        else:
            return KernelConfig(attention=name)
    return KernelConfig()
