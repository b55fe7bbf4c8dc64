"""One trial of kernel selection, in a subprocess: checks a combination of backends, and times complete steps.

`python -m` on this module reads a request from standard input. It then runs one stage for each further line, and
responds to each with a line of JSON. `trial_processes` decides which stages may run concurrently with other trials.
"""

import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from bertjob.batch import PADDING_POLICIES, PackedBatch, pack_examples, sample_random_examples
from bertjob.config.schema import TrainingConfig
from bertjob.errors import summarize_error
from bertjob.model.backends import KernelConfig, get_backend
from bertjob.model.family import PackedModel
from bertjob.model.kernel_checks import OperatorChecker
from bertjob.model.loading import get_model_family
from bertjob.model.transfer import create_host_batch, move_to_device
from bertjob.training import autotune
from bertjob.training.forward_backward import ForwardBackward, MicroBatches, compare_gradients
from bertjob.training.optimizer import MixedPrecisionOptimizer, build_optimizer

COMPILED_LAYER_COUNT = 2  # a lower layer and the last one, which are all that the compiler sees
MIN_TIMED_SECONDS = 0.3
MIN_MEASUREMENT_COUNT = 3


class PhaseShape(BaseModel):
    """The step that a trial times for one or more phases of the job."""

    max_seq_length: int
    micro_batch_size: int
    mask_probability: float
    accumulation_steps: int  # 1, or 2 to represent any gradient accumulation
    weight: float  # of this step's time in the time of the job's average step


class Workload(BaseModel):
    """The settings of a job that determine which kernels are fastest."""

    config: dict[str, Any]
    precision: str
    optimizer: Literal["adamw", "lamb"]
    compiled: bool
    recompute_activations: bool
    deterministic: bool
    plain_kernels: KernelConfig
    phases: list[PhaseShape]

    def build_config(self, layer_count: int) -> PreTrainedConfig:
        """Return the transformers config of the job's model, with `layer_count` layers."""
        return AutoConfig.for_model(**self.config | {"num_hidden_layers": layer_count})


class TrialRequest(BaseModel):
    """The input of a trial: which `candidates` to check and time, for `workload` on `device`."""

    workload: Workload
    device: str
    candidates: dict[str, tuple[str, ...]]  # for each operator to replace, the backends to sweep
    layer_count: int  # of the timed model: all layers, unless they exceed the memory
    should_time_graphs: bool


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the median wall-clock time of `function` on `device`.

    Each measurement covers two calls, so that the host runs ahead of the device as it does in training.
    """
    synchronize = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    function()
    durations: list[float] = []
    while len(durations) < MIN_MEASUREMENT_COUNT or 2 * sum(durations) < MIN_TIMED_SECONDS:
        synchronize()
        start_time = time.perf_counter()
        function()
        function()
        synchronize()
        durations.append((time.perf_counter() - start_time) / 2)
    return statistics.median(durations)


class KernelTrial:
    """Checks and times the candidates of `request`, on one random batch for each phase shape."""

    def __init__(self, request: TrialRequest) -> None:
        self._request, self._workload = request, request.workload
        self._device = torch.device(request.device)
        self._config = self._workload.build_config(request.layer_count)
        self._dtype = autotune.DTYPES[self._workload.precision]
        self._batches = [self._build_batch(phase) for phase in self._workload.phases]
        self._checkers = [
            OperatorChecker(self._config, self._dtype, move_to_device(batch, self._device)) for batch in self._batches
        ]

    def run_stages(self) -> Iterator[dict[str, Any]]:
        """Run one stage per iteration, and yield the fields of `TrialResult` that it determined."""
        candidates = self._request.candidates
        for operator, names in candidates.items():
            for name in names:
                self._compile_operator(operator, name, ignore_errors=len(names) > 1)
        yield {}

        kernels = self._workload.plain_kernels._replace(
            **{operator: self._sweep_operator(operator, names) for operator, names in candidates.items()}
        )
        yield {"kernels": kernels}

        self._compile_and_check_model(kernels)
        yield {}

        model = self._build_model(kernels, self._request.layer_count)
        passes = ForwardBackward(model)
        training = TrainingConfig(total_training_steps=1, learning_rate=1, optimizer=self._workload.optimizer)
        optimizer = build_optimizer(model, training)
        yield {"eager_seconds": self._time_steps(passes, optimizer, use_graphs=False)}

        should_time_graphs = self._request.should_time_graphs
        yield {"graph_seconds": self._time_steps(passes, optimizer, use_graphs=True) if should_time_graphs else None}

    def _build_batch(self, phase: PhaseShape) -> PackedBatch[Tensor]:
        """Return a random micro-batch of `phase`, on the host."""
        # Nearly all examples have the full length, as in real text. Up to two short ones exercise the kernels' masks.
        max_length = phase.max_seq_length
        lengths = np.full(phase.micro_batch_size, max_length)
        short_lengths = np.array([max_length * 2 // 3 | 1, max_length // 16 | 1])[: len(lengths) // 4]
        lengths[1 : 1 + len(short_lengths)] = short_lengths
        examples = sample_random_examples(lengths, max_length, phase.mask_probability, self._config.vocab_size)
        return create_host_batch(pack_examples(examples, PADDING_POLICIES[self._device.type](examples)), self._device)

    def _compile_operator(self, operator: str, name: str, ignore_errors: bool) -> None:
        """Run the backend `name` of `operator` once for each shape, which compiles it."""
        try:
            for checker in self._checkers:
                for call in checker.build_calls(operator):
                    call.compute_results(get_backend(operator, name))
        except Exception:
            # One tile set of a sweep may exceed the device's resources. `_sweep_operator` gets the same error.
            if not ignore_errors:
                raise

    def _sweep_operator(self, operator: str, names: tuple[str, ...]) -> str:
        """Return the fastest of `names` that matches the plain path. If none does, raise the last one's error."""
        seconds_by_name = {}
        for name in names:
            try:
                for checker in self._checkers:
                    checker.check_backend(operator, name)
                seconds_by_name[name] = self._time_operator(operator, name) if len(names) > 1 else 0.0
            except Exception:
                if name == names[-1] and not seconds_by_name:
                    raise
        return min(seconds_by_name, key=seconds_by_name.__getitem__)

    def _time_operator(self, operator: str, name: str) -> float:
        """Return the time of the backend `name` of `operator` in a lower layer, weighted over the phases."""
        backend, seconds = get_backend(operator, name), 0.0
        for checker, phase in zip(self._checkers, self._workload.phases, strict=True):
            call = checker.build_calls(operator)[0]
            seconds += phase.weight * measure_seconds(partial(call.compute_results, backend), self._device)
        return seconds

    def _build_model(self, kernels: KernelConfig, layer_count: int) -> PackedModel:
        family = get_model_family(self._config)
        with self._device:
            transformers_model = family.pretraining_class(self._workload.build_config(layer_count))
        model = family.build_packed_model(transformers_model, kernels, self._dtype)
        model.recompute_activations = self._workload.recompute_activations
        if self._workload.compiled:
            model.compile_blocks()
        return model

    def _compile_and_check_model(self, kernels: KernelConfig) -> None:
        """Compare a compiled model's gradients with the uncompiled one's, since the compiler rebuilds `kernels`."""
        passes = ForwardBackward(self._build_model(kernels, min(COMPILED_LAYER_COUNT, self._request.layer_count)))
        compiled_gradients = [passes.compute_test_gradients([batch], seed=0) for batch in self._batches]
        passes.model.discard_compiled_blocks()
        for batch, actual in zip(self._batches, compiled_gradients, strict=True):
            compare_gradients(
                actual, passes.compute_test_gradients([batch], seed=0), "a compiled", "the uncompiled one"
            )

    def _time_steps(self, passes: ForwardBackward, optimizer: MixedPrecisionOptimizer, use_graphs: bool) -> float:
        """Return the time of the job's average step, from a batch on the host to updated parameters."""

        def run_step(micro_batches: MicroBatches) -> None:
            counts = len(micro_batches[0].labels), len(micro_batches[0].next_sentence_labels)
            passes.compute_gradients(micro_batches, counts, torch.ones((), device=self._device), seed=0)
            optimizer.step(0.0)

        seconds = 0.0
        for batch, phase in zip(self._batches, self._workload.phases, strict=True):
            if use_graphs:
                passes.capture_and_check_graphs([batch], should_accumulate=phase.accumulation_steps > 1)
            micro_batches = [batch] * phase.accumulation_steps
            seconds += phase.weight * measure_seconds(partial(run_step, micro_batches), self._device)
        return seconds


def serve_trial() -> None:
    """Run the trial that standard input requests, and write each stage's response or error to standard output."""
    response_file = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that compiler output cannot corrupt the responses
    request = TrialRequest.model_validate_json(sys.stdin.readline())
    device = torch.device(request.device)
    if request.workload.deterministic:
        autotune.use_deterministic_kernels()
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext():
            stages = KernelTrial(request).run_stages()
            while sys.stdin.readline():
                response = next(stages)
                gc.collect()
                torch.cuda.empty_cache()  # other trials run before the next stage
                print(json.dumps(response), file=response_file)
    except Exception as error:
        is_transient = "out of memory" in str(error)
        print(json.dumps({"error": summarize_error(error), "is_transient": is_transient}), file=response_file)
        raise


if __name__ == "__main__":
    serve_trial()
