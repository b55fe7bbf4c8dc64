"""The model and optimizer on their device: test passes, forward and backward passes, and validation."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from bertjob.allocator import disable_heap_trimming
from bertjob.batch import Examples, build_synthetic_examples, pack_examples
from bertjob.config.phases import Phase, resolve_phases
from bertjob.config.schema import JobConfig
from bertjob.data.rng import create_key
from bertjob.data.sampler import Sampler
from bertjob.distributed.gradient_reducer import GradientReducer
from bertjob.distributed.process_group import DistributedContext
from bertjob.errors import summarize_error
from bertjob.model.kernel_checks import MismatchError
from bertjob.model.loading import get_model_family
from bertjob.model.transfer import create_host_batch
from bertjob.training import autotune
from bertjob.training.checkpoint import get_parameter_tensors
from bertjob.training.dataloader import (
    LocalBatch,
    build_local_batch,
    get_rank_range,
    iterate_local_batches,
    split_evenly,
)
from bertjob.training.evaluation import LossMetrics, evaluate_model, sum_validation_losses
from bertjob.training.forward_backward import ForwardBackward, MicroBatches, compare_gradients
from bertjob.training.kernel_selection import KernelSelection
from bertjob.training.optimizer import build_optimizer
from bertjob.training.static_shapes import StaticShapes, plan_static_shapes, sample_examples_for_shapes

logger = logging.getLogger(__name__)
MIN_VALIDATION_BATCH_TOKENS = 2048  # so that tiny training batches do not slow validation
MAX_GRAPHED_VALIDATION_TOKENS = 16_384  # validation cannot use the CUDA graphs' memory pool


def compute_seed(*labels: int | str) -> int:
    """Return a seed for torch that depends only on `labels`."""
    return int(create_key(*labels)[0])


class TrainingEngine:
    """Computes gradients and validation metrics for `job`. Call `prepare_for_training` before the first step."""

    def __init__(self, job: JobConfig, model: PreTrainedModel, distributed: DistributedContext) -> None:
        self.job, self.distributed, self.phases = job, distributed, resolve_phases(job)
        self.family = get_model_family(model.config)
        if not job.data.next_sentence:
            self.family.freeze_nsp_head(model)
        self.plan = autotune.plan_execution(job, model.config, distributed)
        model.to(distributed.device)
        self.model = self.family.build_packed_model(model, self.plan.plain_kernels, self.plan.dtype)
        self.model.recompute_activations = job.training.activation_checkpointing
        self.optimizer = build_optimizer(self.model, job.training, distributed.world_size)
        self.selection = KernelSelection(self.plan.plain_kernels)
        self._passes = ForwardBackward(self.model)
        self._static_shapes: dict[int, StaticShapes] = {}  # by phase index
        self._captured_phase_index: int | None = None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live parameters and optimizer state under their checkpoint keys."""
        return get_parameter_tensors(self.model.transformers_model) | self.optimizer.state_dict()

    def iterate_local_batches(self, phase: Phase, sampler: Sampler, first_example_index: int) -> Iterator[LocalBatch]:
        """Capture the CUDA graphs of `phase`, if it uses any, and yield its local batches in their shapes."""
        static_shapes = self._static_shapes.get(phase.index)
        if static_shapes and phase.index != self._captured_phase_index:
            should_accumulate = len(self._get_batch_sizes(phase)) > 1
            self._passes.capture_graphs(self._pack_static_batches(phase), should_accumulate)
            self._captured_phase_index = phase.index
        batch_size = self.plan.micro_batch_sizes[phase.index]
        yield from iterate_local_batches(
            phase, sampler, first_example_index, batch_size, self.distributed, static_shapes
        )

    def forward_backward(
        self, local_batch: LocalBatch, global_target_count: int, global_example_count: int, step: int
    ) -> Tensor:
        """Accumulate gradients for `local_batch`, normalized by the two global counts, with the dropout of `step`.

        Return this rank's loss and accuracy sums.
        """
        seed = compute_seed(self.job.training.seed, "dropout", step, self.distributed.rank)
        counts = global_target_count, global_example_count
        return self._passes.compute_gradients(local_batch.micro_batches, counts, self.optimizer.gradient_scale, seed)

    def run_validation(self, examples: Examples) -> LossMetrics:
        """Return the losses and accuracies on `examples`. All ranks call this together."""
        return evaluate_model(self.model, examples, self._get_validation_batch_size(), self.distributed)

    def prepare_for_training(self, selection: KernelSelection, samplers: list[Sampler]) -> None:
        """Build DDP's buckets, compile, probe memory and check CUDA graphs, so that all training steps run alike."""
        self.selection, self.model.kernels = selection, selection.kernels
        self.distributed.barrier()
        if self.distributed.is_connected:
            self._wrap_in_ddp()
        if self.plan.compiled:
            logger.info("Compiling; the first time takes about a minute")
            self.model.compile_blocks()
        on_gpu = self.distributed.device.type == "cuda"
        if on_gpu or self.plan.compiled:
            self._probe_with_fallback(self.phases if on_gpu else self.phases[:1])
        # In reverse, so that the first phase's graphs are the ones that remain captured.
        for phase in reversed(self.phases):
            if phase.steps and all(self.distributed.all_gather_json(self.selection.cuda_graphs)):
                self._prepare_graphs(phase, samplers[phase.index])
        if not all(self.distributed.all_gather_json(self.selection.cuda_graphs)):
            self._disable_graphs()
        if not on_gpu:
            disable_heap_trimming()

    def _wrap_in_ddp(self) -> None:
        """Wrap the model, and run two passes, since DDP rebuilds its buckets in the second."""
        reducer = GradientReducer(self.model, autotune.DTYPES[self.job.training.gradient_reduction])
        self._passes = ForwardBackward(self.model, reducer)
        examples = build_synthetic_examples(2, 8, 1, self.job.data.next_sentence)
        local_batch = build_local_batch(examples, len(examples), self.distributed)
        self.model.eval()
        for index in range(2):
            seed = compute_seed("warm-up", index, self.distributed.rank)
            self._passes.compute_test_gradients(local_batch.micro_batches, seed, should_reduce=True)
        self.model.train()

    def _probe_with_fallback(self, phases: list[Phase]) -> None:
        """Run `_probe_memory`. If compilation or a selected kernel fails, repeat it on the plain path and warn."""
        try:
            self._probe_memory(phases)
            return
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not self.plan.compiled and self.model.kernels == self.plan.plain_kernels:
                raise
            reason = summarize_error(error)
        self.model.discard_compiled_blocks()
        self.plan.compiled, self.model.kernels = False, self.plan.plain_kernels
        self.selection = KernelSelection(self.plan.plain_kernels)
        self._probe_memory(phases)  # an error that the fast path did not cause is raised here
        logger.warning("Training uncompiled on torch's kernels, which is slower. The test pass failed with %s", reason)

    def _probe_memory(self, phases: list[Phase]) -> None:
        """Lower the micro-batch size of each of `phases` until its largest batch fits beside accumulated gradients."""
        pass_count = 2 if self.distributed.device.type == "cuda" else 1
        for phase in phases:
            target_count = int(phase.masked_lm_prob * (phase.max_seq_length - 2)) + 1
            while True:
                batch_size = self.plan.micro_batch_sizes[phase.index]
                examples = build_synthetic_examples(batch_size, phase.max_seq_length, target_count, True)
                micro_batches = build_local_batch(examples, batch_size, self.distributed).micro_batches
                try:
                    self._passes.compute_test_gradients(micro_batches * pass_count, seed=0)
                    break
                except torch.OutOfMemoryError:
                    if not self._shrink_micro_batch(phase):
                        raise

    def _shrink_micro_batch(self, phase: Phase) -> bool:
        """Lower the micro-batch size of `phase` by a quarter. Return false if it is configured, or already 1."""
        if phase.micro_batch_size or self.plan.micro_batch_sizes[phase.index] == 1:
            return False
        self.plan.micro_batch_sizes[phase.index] = self.plan.micro_batch_sizes[phase.index] * 3 // 4
        return True

    def _prepare_graphs(self, phase: Phase, sampler: Sampler) -> None:
        """Capture and check the CUDA graphs of `phase`, first on each rank alone and then with the all-reduce."""
        examples, batches_and_gradients, reason = sample_examples_for_shapes(sampler), None, None
        while not (batches_and_gradients or reason):
            try:
                batches_and_gradients = self._capture_and_check_graphs(phase, examples, sampler.max_target_count)
            except Exception as error:
                if not (isinstance(error, torch.OutOfMemoryError) and self._shrink_micro_batch(phase)):
                    reason = summarize_error(error)
        if (
            all(self.distributed.all_gather_json(reason is None))
            and batches_and_gradients
            and self.distributed.is_connected
        ):
            micro_batches, eager_gradients = batches_and_gradients
            actual = self._passes.compute_test_gradients(micro_batches, seed=0, should_reduce=True)
            expected = [self.distributed.all_reduce_sum(gradient) for gradient in eager_gradients]
            try:
                compare_gradients(actual, expected, "an all-reduced", "the eager one")
            except MismatchError as error:
                reason = summarize_error(error)
        if reason:
            logger.warning("Training without CUDA graphs. Their test pass failed with %s", reason)
            self._disable_graphs()

    def _disable_graphs(self) -> None:
        if self.selection.cuda_graphs:  # the measured step time was with graphs
            self.selection = replace(self.selection, cuda_graphs=False, seconds=None)
        self._static_shapes, self._passes.graphs = {}, None

    def _capture_and_check_graphs(
        self, phase: Phase, examples: Examples, max_target_count: int
    ) -> tuple[MicroBatches, list[Tensor]]:
        """Capture graphs for the shapes that `examples` call for. Return one checked step and its eager gradients."""
        batch_sizes = self._get_batch_sizes(phase)
        self._static_shapes[phase.index] = plan_static_shapes(examples, batch_sizes, max_target_count)
        batches_and_gradients = self._passes.capture_and_check_graphs(
            self._pack_static_batches(phase), should_accumulate=len(batch_sizes) > 1
        )
        self._captured_phase_index = phase.index
        # A validation batch must fit beside the graphs.
        batch_size, seq_length = self._get_validation_batch_size(), self.job.data.max_seq_length
        validation_examples = build_synthetic_examples(batch_size, seq_length, round(0.15 * seq_length), True)
        sum_validation_losses(self.model, validation_examples, batch_size, self.distributed)
        return batches_and_gradients

    def _get_batch_sizes(self, phase: Phase) -> list[int]:
        """Return the sizes of this rank's micro-batches in one step of `phase`."""
        example_count = max(len(get_rank_range(phase.global_batch_size, self.distributed)), 1)
        slices = split_evenly(example_count, self.plan.micro_batch_sizes[phase.index])
        return [rows.stop - rows.start for rows in slices]

    def _pack_static_batches(self, phase: Phase) -> MicroBatches:
        batches = self._static_shapes[phase.index].batches
        return [
            create_host_batch(pack_examples(examples, shape), self.distributed.device)
            for shape, examples in batches.items()
        ]

    def _get_validation_batch_size(self) -> int:
        batch_sizes = zip(self.plan.micro_batch_sizes, self.phases, strict=True)
        token_count = min(batch_size * phase.max_seq_length for batch_size, phase in batch_sizes)
        if not any(phase.micro_batch_size for phase in self.phases):
            token_count = max(token_count, MIN_VALIDATION_BATCH_TOKENS)
        if self.selection.cuda_graphs:
            token_count = min(token_count, MAX_GRAPHED_VALIDATION_TOKENS)
        return max(token_count // self.job.data.max_seq_length, 1)
