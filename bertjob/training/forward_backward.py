"""The forward and backward passes of one step, run eagerly or as CUDA graphs, and the check that the two agree."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from bertjob.batch import PackedBatch
from bertjob.distributed.gradient_reducer import GradientReducer
from bertjob.model.family import PackedModel
from bertjob.model.kernel_checks import MismatchError
from bertjob.model.transfer import move_to_device
from bertjob.training.cuda_graphs import GraphedPasses
from bertjob.training.evaluation import METRIC_SUM_NAMES, stack_metric_sums

type MicroBatches = list[PackedBatch[Tensor]]
CHECK_LOSS_SCALE = 1024.0  # with which fp16 gradients neither underflow nor overflow
MAX_SAMPLED_ELEMENTS = 20_000
GRADIENT_TOLERANCE = 0.05  # a stale batch or dropout mask causes several times this relative error


class ForwardBackward:
    """Computes the gradients of `model`, and all-reduces them through `reducer` if there are several ranks."""

    def __init__(self, model: PackedModel, reducer: GradientReducer | None = None) -> None:
        self.model = model
        self.graphs: GraphedPasses | None = None
        self._reducer = reducer
        self._device = model.transformers_model.device
        # CUDA graphs read and write these at fixed addresses.
        self._loss_weights = torch.zeros(2, device=self._device).unbind()  # for MLM and NSP
        self._metric_sums = torch.zeros(len(METRIC_SUM_NAMES), dtype=torch.float64, device=self._device)

    def capture_graphs(self, batches: MicroBatches, should_accumulate: bool) -> None:
        """Capture a CUDA graph for the shape of each of `batches`. Steps that have only those shapes replay them."""
        self.graphs = GraphedPasses(self._run_pass, self.model, self._reducer, batches, should_accumulate)
        self.graphs.capture_graphs()

    def compute_gradients(
        self,
        micro_batches: MicroBatches,
        global_counts: tuple[int, int],
        loss_scale: Tensor,
        seed: int,
        should_reduce: bool = True,
    ) -> Tensor:
        """Leave the gradients of `micro_batches` in the parameters, and return this rank's `METRIC_SUM_NAMES` values.

        The losses are multiplied by `loss_scale` and divided by `global_counts`, the global batch's target and example
        counts. `seed` determines the dropout masks. Without `should_reduce`, no rank waits for another.
        """
        graphs = self.graphs if self.graphs and self.graphs.has_graphs(micro_batches) else None
        if graphs:
            graphs.prepare_replay()
        elif self.graphs:
            self.graphs.release_graphs()  # an eager pass cannot use their memory pool
        # torch.manual_seed would also queue a call, with a traceback, for every other type of device.
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        for loss_weight, count in zip(self._loss_weights, global_counts, strict=True):
            torch.div(loss_scale, max(count, 1), out=loss_weight)
        self._metric_sums.zero_()
        if graphs:
            graphs.replay_step(micro_batches, should_reduce)
        else:
            self._run_eager_step(micro_batches, should_reduce)
        return self._metric_sums.clone()

    def _run_eager_step(self, micro_batches: MicroBatches, should_reduce: bool) -> None:
        ddp = self._reducer.ddp if self._reducer else None
        for index, batch in enumerate(micro_batches):
            should_sync = should_reduce and index == len(micro_batches) - 1
            with ddp.no_sync() if ddp and not should_sync else nullcontext():
                self._run_pass(move_to_device(batch, self._device), ddp)

    def _run_pass(self, batch: PackedBatch[Tensor], wrapper: nn.Module | None = None) -> None:
        """Run the forward and backward pass of `batch`, through the DDP `wrapper` if there is one."""
        loss_sums = (wrapper or self.model)(batch)
        torch.autograd.backward([loss_sums.mlm_loss, loss_sums.nsp_loss], self._loss_weights)
        self._metric_sums += stack_metric_sums(loss_sums, batch)

    def compute_test_gradients(
        self, micro_batches: MicroBatches, seed: int, should_reduce: bool = False
    ) -> list[Tensor]:
        """Return evenly spaced elements of each parameter's gradient for `micro_batches`, and clear the gradients."""
        counts = len(micro_batches[0].labels), len(micro_batches[0].next_sentence_labels)
        try:
            loss_scale = torch.full((), CHECK_LOSS_SCALE, device=self._device)
            self.compute_gradients(micro_batches, counts, loss_scale, seed, should_reduce)
            gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
            return [_sample_elements(gradient) for gradient in gradients]
        finally:
            self.model.zero_grad()

    def capture_and_check_graphs(
        self, batches: MicroBatches, should_accumulate: bool
    ) -> tuple[MicroBatches, list[Tensor]]:
        """Capture a graph for each of `batches`, and raise `MismatchError` unless its replay matches the eager pass.

        Return the micro-batches of the first step that was checked, and its eager gradient samples with seed 0.
        """
        self.graphs = None
        steps = [[batch, batches[0]] if should_accumulate else [batch] for batch in batches]
        expected = [self.compute_test_gradients(micro_batches, seed) for seed, micro_batches in enumerate(steps)]
        # The graphs are captured on other inputs, so a value that was fixed at capture shows as a mismatch.
        placeholders = [batch._replace(input_ids=torch.zeros_like(batch.input_ids)) for batch in batches]
        self.capture_graphs(placeholders, should_accumulate)
        for seed, micro_batches in enumerate(steps):
            compare_gradients(
                self.compute_test_gradients(micro_batches, seed), expected[seed], "a replayed", "the eager one"
            )
        return steps[0], expected[0]


def _sample_elements(gradient: Tensor) -> Tensor:
    stride = gradient.numel() // MAX_SAMPLED_ELEMENTS | 1  # odd, so that it does not always select the same columns
    return gradient.flatten()[::stride].clone()


def compare_gradients(actual: list[Tensor], expected: list[Tensor], actual_label: str, expected_label: str) -> None:
    """Raise `MismatchError` if `actual` differs from `expected` by more than rounding and atomic additions explain.

    The two labels name the gradients in the message.
    """
    norms = torch.stack([gradient.norm() for gradient in expected])
    errors = torch.stack([(gradient - reference).norm() for gradient, reference in zip(actual, expected, strict=True)])
    max_error = float((errors / (norms + 0.01 * norms.max())).max())  # some gradients are only rounding error
    if not max_error <= GRADIENT_TOLERANCE:  # also true for NaN
        raise MismatchError(
            f"{actual_label} gradient differs from {expected_label} by {max_error:.1%}; "
            f"the tolerance is {GRADIENT_TOLERANCE:.0%}"
        )
