"""Captures the forward and backward pass of a micro-batch as one CUDA graph for each shape.

All graphs write the same gradient buffers, which are DDP's buckets if there are several ranks. Collectives stay outside
the graphs, where NCCL's watchdog sees them. They still overlap the backward pass: a graph records an external event as
it completes each bucket, and the bucket's all-reduce waits for that event.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bertjob.batch import PackedBatch
from bertjob.distributed.gradient_reducer import GradientReducer
from bertjob.model.transfer import move_to_device

type TensorShapes = tuple[torch.Size, ...]


class CapturedPass(NamedTuple):
    """A CUDA graph, the tensors that it reads its batch from, and the event that it records for each DDP bucket."""

    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    bucket_events: list[torch.cuda.Event]


def has_graph_support(device: torch.device) -> bool:
    """Return whether `device` can run CUDA graphs."""
    return device.type == "cuda"


def _get_tensor_shapes(batch: PackedBatch[Tensor]) -> TensorShapes:
    return tuple(tensor.shape for tensor in tree_leaves(batch))


class GraphedPasses:
    """The CUDA graphs of `run_pass`, a forward and backward pass of `model`, for the shape of each of `batches`."""

    def __init__(
        self,
        run_pass: Callable[[PackedBatch[Tensor]], None],
        model: nn.Module,
        reducer: GradientReducer | None,
        batches: list[PackedBatch[Tensor]],
        should_accumulate: bool,
    ) -> None:
        """Each of `batches` must have run eagerly, so that capturing compiles nothing.

        Without `should_accumulate`, a replay overwrites the gradients, which saves zeroing and reading them.
        """
        self._run_pass = run_pass
        self._reducer = reducer
        self._should_accumulate = should_accumulate
        self._batches = {_get_tensor_shapes(batch): batch for batch in batches}
        if reducer:
            self._gradient_buffers = {
                parameter: view for bucket in reducer.buckets for parameter, view in bucket.gradients.items()
            }
        else:
            self._gradient_buffers = {
                parameter: torch.zeros_like(parameter) for parameter in model.parameters() if parameter.requires_grad
            }
        self._device = next(model.parameters()).device
        self._reduction_stream = torch.cuda.Stream()
        self._captured_passes: dict[TensorShapes, CapturedPass] = {}

    def has_graphs(self, micro_batches: list[PackedBatch[Tensor]]) -> bool:
        """Return whether a step of `micro_batches` can be replayed."""
        has_all_shapes = all(_get_tensor_shapes(batch) in self._batches for batch in micro_batches)
        return has_all_shapes and (self._should_accumulate or len(micro_batches) == 1)

    def capture_graphs(self) -> None:
        """Capture all graphs in one memory pool. The largest comes first, so that the others reuse its blocks."""
        gc.collect()  # pinned memory that is freed during a capture would leave an invalid event behind
        pool, captured_passes = torch.cuda.graph_pool_handle(), {}
        for shapes in sorted(self._batches, reverse=True):
            graph = torch.cuda.CUDAGraph()
            static_batch = move_to_device(self._batches[shapes], self._device, copy=True)
            # In thread-local mode, the dataloader's and the checkpoint writer's threads cannot invalidate the capture.
            capture = torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local")
            with self._redirect_gradients() as bucket_events, capture:
                self._run_pass(static_batch)
            captured_passes[shapes] = CapturedPass(graph, tree_leaves(static_batch), bucket_events)
        self._captured_passes = captured_passes

    def release_graphs(self) -> None:
        """Free the graphs' memory. `prepare_replay` captures them again."""
        self._captured_passes = {}

    @contextmanager
    def _redirect_gradients(self) -> Iterator[list[torch.cuda.Event]]:
        """Move each gradient into its static buffer as soon as it is complete. Yield an event for each bucket."""
        pending_by_bucket = [set(bucket.gradients) for bucket in self._reducer.buckets] if self._reducer else []
        bucket_events = [torch.cuda.Event(external=True) for _ in pending_by_bucket]

        def store_gradient(parameter: Any) -> None:
            buffer = self._gradient_buffers[parameter]
            if self._should_accumulate:
                buffer.add_(parameter.grad)
            else:
                buffer.copy_(parameter.grad)
            parameter.grad = None
            for pending_parameters, event in zip(pending_by_bucket, bucket_events, strict=True):
                if parameter in pending_parameters:
                    pending_parameters.remove(parameter)
                    if not pending_parameters:
                        event.record()

        with ExitStack() as stack:
            for parameter in self._gradient_buffers:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(store_gradient))
            yield bucket_events

    def prepare_replay(self) -> None:
        """Capture the graphs again if they were released."""
        if not self._captured_passes:
            self.capture_graphs()

    def replay_step(self, micro_batches: list[PackedBatch[Tensor]], should_reduce: bool) -> None:
        """Leave the summed gradients of `micro_batches` in the parameters, all-reduced if `should_reduce` is true."""
        if self._should_accumulate:
            torch._foreach_zero_(list(self._gradient_buffers.values()))
        for batch in micro_batches:
            captured_pass = self._captured_passes[_get_tensor_shapes(batch)]
            for static_input, tensor in zip(captured_pass.static_inputs, tree_leaves(batch), strict=True):
                static_input.copy_(tensor, non_blocking=True)
            captured_pass.graph.replay()
        if self._reducer and should_reduce:
            futures = []
            with torch.cuda.stream(self._reduction_stream):
                for bucket, event in zip(self._reducer.buckets, captured_pass.bucket_events, strict=True):
                    event.wait()
                    futures.append(self._reducer.all_reduce(bucket.buffer))
            for future in futures:
                future.wait()  # the current stream waits, not the host
        for parameter, buffer in self._gradient_buffers.items():
            parameter.grad = buffer
