"""Selects a job's kernels, and whether it replays CUDA graphs, from trials on the GPUs that it runs on."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from transformers import PreTrainedConfig

from bertjob.config.phases import resolve_phases
from bertjob.config.schema import JobConfig
from bertjob.distributed.process_group import DistributedContext
from bertjob.filesystem import compute_fingerprint, read_json, write_json
from bertjob.model import backends
from bertjob.model.backends import KernelConfig
from bertjob.training import autotune, cuda_graphs
from bertjob.training.kernel_trial import COMPILED_LAYER_COUNT, PhaseShape, TrialRequest, Workload
from bertjob.training.trial_processes import TrialResult, run_trials

logger = logging.getLogger(__name__)
MIN_JOB_SECONDS = 360  # at which saving a quarter of the time amortizes 90 s of trials
MIN_SPEEDUP = 1.01  # anything less is within the measurement error
CUDA_CONTEXT_BYTES = 1e9  # per process, including the libraries
CONFIG_FIELDS = (
    "model_type",
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "max_position_embeddings", "layer_norm_eps"),
)
Combination = frozenset[backends.Candidate]  # with at most one candidate for each operator; empty for the plain path


@dataclass(frozen=True)
class KernelSelection:
    """The kernels and graph setting to train with. Checkpoints and the cache store it under these field names."""

    kernels: KernelConfig
    cuda_graphs: bool = False
    plain_seconds: float | None = None  # per step on the plain path, as measured by the trials
    seconds: float | None = None  # per step with this selection
    key: str = ""  # the fingerprint of the hardware, software and workload that it is valid for

    def format_summary(self) -> str:
        """Return the selection, and its speedup if that was measured, as text for the log."""
        summary = f"{self.kernels.format_summary()}, {'with' if self.cuda_graphs else 'without'} CUDA graphs"
        if not (self.seconds and self.plain_seconds):
            return summary
        return (
            f"{summary}; {self.plain_seconds / self.seconds:.2f}x the plain path's speed "
            f"({1000 * self.seconds:.1f} ms per step against {1000 * self.plain_seconds:.1f} ms)"
        )


SELECTION_ADAPTER = TypeAdapter(KernelSelection)


def serialize_selection(selection: KernelSelection) -> dict[str, Any]:
    """Return `selection` as a JSON object."""
    return SELECTION_ADAPTER.dump_python(selection, mode="json")


class KernelSelector:
    """Selects the kernels for training the model `config` as `job` and `plan` specify."""

    def __init__(
        self, job: JobConfig, config: PreTrainedConfig, plan: autotune.ExecutionPlan, distributed: DistributedContext
    ) -> None:
        self._job, self._config, self._plan, self._distributed = job, config, plan, distributed
        self._plain_selection = KernelSelection(plan.plain_kernels)
        self._kernel_mode = job.training.kernels
        self._graph_mode = job.training.cuda_graphs if cuda_graphs.has_graph_support(distributed.device) else False
        self._candidates = [
            (operator, names)
            for operator, names in backends.list_candidates(config, plan.dtype, distributed.device)
            if self._kernel_mode == "auto" or names[0].startswith(self._kernel_mode)
        ]
        self._workload = self._build_workload()
        self._cache_key = compute_fingerprint(
            [
                *_get_platform_versions(distributed.device),
                self._workload.model_dump(mode="json"),
                [self._kernel_mode, self._graph_mode, self._candidates],
            ]
        )

    def select_kernels(self, cache_directory: Path, recorded_selection: Any = None) -> KernelSelection:
        """Return the selection for all ranks, which call this together.

        It is `recorded_selection`, from the checkpoint being resumed, if that is still valid. Otherwise it comes from
        `cache_directory`, or from new trials.
        """
        distributed = self._distributed
        rank_keys = distributed.all_gather_json(self._cache_key)
        run_key = compute_fingerprint(sorted(set(rank_keys)))
        previous = self._parse_selection(recorded_selection)
        if all(distributed.all_gather_json(previous is not None and previous.key == run_key)):
            assert previous
            return previous
        # The first rank with each GPU model runs the trials.
        should_run_trials = rank_keys.index(self._cache_key) == distributed.rank
        local_content = serialize_selection(self._select_for_device(cache_directory)) if should_run_trials else None
        contents = distributed.all_gather_json(local_content)
        selections = [SELECTION_ADAPTER.validate_python(content) for content in contents if content]
        return replace(self._intersect_selections(selections), key=run_key)

    def _intersect_selections(self, selections: list[KernelSelection]) -> KernelSelection:
        """Return what all `selections` agree on, with the plain path for the rest."""
        if len({(selection.kernels, selection.cuda_graphs) for selection in selections}) == 1:
            return selections[0]
        names_by_operator = zip(self._plan.plain_kernels, *(selection.kernels for selection in selections), strict=True)
        common_names = [names[0] if len(set(names)) == 1 else plain_name for plain_name, *names in names_by_operator]
        return KernelSelection(KernelConfig(*common_names), all(selection.cuda_graphs for selection in selections))

    def _parse_selection(self, content: Any) -> KernelSelection | None:
        """Return the selection in the JSON `content`, or None if it is invalid or names a backend not offered here."""
        with suppress(ValueError):
            selection = SELECTION_ADAPTER.validate_python(content)
            allowed_backends = {(operator, name) for operator, names in self._candidates for name in names}
            allowed_backends.update(self._plan.plain_kernels._asdict().items())
            if allowed_backends.issuperset(selection.kernels._asdict().items()):
                return selection
        return None

    def _select_for_device(self, cache_directory: Path) -> KernelSelection:
        """Return the selection for this rank's device. A job that is too short to amortize trials skips them."""
        default_selection = replace(self._plain_selection, cuda_graphs=self._graph_mode is True)
        is_forced = self._kernel_mode == "triton"
        if is_forced and not self._candidates:
            logger.warning(
                "training.kernels is triton, but the Triton kernels need a GPU of sm_80 or later and 16-bit precision"
            )
        if not self._candidates and self._graph_mode != "auto":
            return default_selection
        phases = resolve_phases(self._job)
        job_seconds = autotune.estimate_gpu_seconds(self._config, phases, self._distributed.world_size)
        if job_seconds < MIN_JOB_SECONDS and not (is_forced and self._candidates):
            logger.info("Skipping kernel selection: a job of about %.0f s would not amortize it", job_seconds)
            return default_selection
        cache_path = cache_directory / "kernels-v1" / f"{self._cache_key}.json"
        start_time = time.monotonic()
        with suppress(OSError, ValueError):
            if cached_selection := self._parse_selection(read_json(cache_path)):
                logger.info("Read the kernel selection from %s", cache_path)
                return cached_selection
        logger.info("Checking and timing kernels on this GPU; the result is cached")
        selection, is_conclusive = self._search_combinations()
        logger.info("Kernel selection took %.0f s", time.monotonic() - start_time)
        if is_conclusive:
            with suppress(OSError):  # a prepared cache may be read-only
                write_json(cache_path, serialize_selection(selection))
        return selection

    def _search_combinations(self) -> tuple[KernelSelection, bool]:
        """Try each candidate alone, then the best ones together.

        Return the best selection, and whether a repeated search would have the same result.
        """
        results: dict[Combination, TrialResult] = {}

        def run_missing_trials(*combinations: Combination) -> None:
            if missing := [combination for combination in dict.fromkeys(combinations) if combination not in results]:
                results.update(zip(missing, self._run_trials(missing), strict=True))

        is_forced = self._kernel_mode == "triton"
        plain_path = Combination()
        singletons = [Combination([candidate]) for candidate in self._candidates]
        # Each operator's last candidate is its Triton kernel. Their combination is the most likely to be fastest.
        all_triton = _combine_candidates(self._candidates)
        run_missing_trials(plain_path, *([] if is_forced else singletons), all_triton)
        if not results[plain_path].eager_seconds:
            return self._plain_selection, False
        if not (is_forced and results[all_triton].eager_seconds):
            run_missing_trials(*singletons)
            max_seconds = torch.inf if is_forced else self._get_step_seconds(results[plain_path]) / MIN_SPEEDUP
            seconds = {
                candidate: self._get_step_seconds(results[Combination([candidate])]) for candidate in self._candidates
            }
            accepted = [candidate for candidate in self._candidates if seconds[candidate] < max_seconds]
            slowest_first = sorted(accepted, key=lambda candidate: -seconds[candidate])
            run_missing_trials(_combine_candidates(slowest_first))

        def compute_cost(combination: Combination) -> float:
            if is_forced:
                return -len(combination)
            return self._get_step_seconds(results[combination]) * (MIN_SPEEDUP if combination else 1)

        successful = [combination for combination, result in results.items() if result.eager_seconds]
        best_result = results[min(successful, key=compute_cost)]
        selection = KernelSelection(
            kernels=KernelConfig(*best_result.kernels),
            cuda_graphs=self._should_use_graphs(best_result),
            plain_seconds=results[plain_path].eager_seconds,
            seconds=self._get_step_seconds(best_result),
        )
        return selection, not any(result.is_transient for result in results.values())

    def _should_use_graphs(self, result: TrialResult) -> bool:
        if not (result.eager_seconds and result.graph_seconds):
            return False
        return self._graph_mode is True or result.graph_seconds * MIN_SPEEDUP < result.eager_seconds

    def _get_step_seconds(self, result: TrialResult) -> float:
        """Return the step time that training would have with `result`, or infinity if the trial failed."""
        return (result.graph_seconds if self._should_use_graphs(result) else result.eager_seconds) or torch.inf

    def _run_trials(self, combinations: list[Combination]) -> list[TrialResult]:
        """Run a trial of each of `combinations`, and log and return the results."""
        layer_count, max_concurrency = self._fit_trials_to_memory(len(combinations))
        requests = [
            TrialRequest(
                workload=self._workload,
                device=str(self._distributed.device),
                candidates=dict(sorted(combination)),
                layer_count=layer_count,
                should_time_graphs=bool(self._graph_mode),
            )
            for combination in combinations
        ]
        results = run_trials(requests, max_concurrency)
        for combination, result in zip(combinations, results, strict=True):
            _log_trial_result(combination, result)
        return results

    def _fit_trials_to_memory(self, trial_count: int) -> tuple[int, int]:
        """Return the layer count of a timed model, and how many of `trial_count` trials may compile concurrently."""
        device, training = self._distributed.device, self._job.training
        layer_count = self._config.num_hidden_layers
        if device.type != "cuda":
            return layer_count, trial_count
        torch.cuda.empty_cache()
        # From the total memory and not the free memory, so that every round of trials times the same model.
        available_bytes = 0.8 * autotune.get_total_memory(device) - autotune.estimate_state_bytes(self._config, "adamw")

        def estimate_trial_bytes(trial_layer_count: int, plan: autotune.ExecutionPlan) -> float:
            config = self._workload.build_config(trial_layer_count)
            activation_bytes = max(
                batch_size * autotune.estimate_activation_bytes(config, phase, plan, training.activation_checkpointing)
                for phase, batch_size in zip(resolve_phases(self._job), plan.micro_batch_sizes, strict=True)
            )
            return activation_bytes + autotune.estimate_state_bytes(config, training.optimizer) + CUDA_CONTEXT_BYTES

        idle_trial_bytes = (len(self._candidates) + 1) * CUDA_CONTEXT_BYTES
        while (
            layer_count > COMPILED_LAYER_COUNT
            and estimate_trial_bytes(layer_count, self._plan) + idle_trial_bytes > available_bytes
        ):
            layer_count = layer_count * 3 // 4
        compiling_trial_bytes = estimate_trial_bytes(COMPILED_LAYER_COUNT, replace(self._plan, compiled=False))
        return layer_count, int(available_bytes // compiling_trial_bytes)

    def _build_workload(self) -> Workload:
        job, plan = self._job, self._plan
        shapes: dict[tuple[int, int, int], PhaseShape] = {}
        for phase, batch_size in zip(resolve_phases(job), plan.micro_batch_sizes, strict=True):
            accumulation_steps = plan.count_accumulation_steps(phase, self._distributed.world_size)
            shape = PhaseShape(
                max_seq_length=phase.max_seq_length,
                micro_batch_size=batch_size,
                mask_probability=phase.masked_lm_prob,
                accumulation_steps=min(accumulation_steps, 2),
                weight=0,
            )
            # Phases that differ only in their masking are timed as one.
            shape = shapes.setdefault((shape.max_seq_length, batch_size, shape.accumulation_steps), shape)
            step_fraction = len(phase.steps) / job.training.total_training_steps
            shape.weight = round(shape.weight + step_fraction * accumulation_steps / shape.accumulation_steps, 2)
        return Workload(
            config={field: getattr(self._config, field) for field in CONFIG_FIELDS},
            precision=next(name for name, dtype in autotune.DTYPES.items() if dtype == plan.dtype),
            optimizer=job.training.optimizer,
            compiled=plan.compiled,
            recompute_activations=job.training.activation_checkpointing,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            plain_kernels=plan.plain_kernels,
            phases=list(shapes.values()),
        )


def _combine_candidates(candidates: list[backends.Candidate]) -> Combination:
    """Return the last of `candidates` for each operator."""
    return Combination(dict(candidates).items())


def _log_trial_result(combination: Combination, result: TrialResult) -> None:
    label = " + ".join(f"{names[0]} {operator}" for operator, names in sorted(combination)) or "the plain path"
    if result.eager_seconds:
        graph_time = f", {1000 * result.graph_seconds:.1f} ms with CUDA graphs" if result.graph_seconds else ""
        logger.info("Trial of %s: %.1f ms per step%s", label, 1000 * result.eager_seconds, graph_time)
    if result.error:
        failed_stage = " with CUDA graphs" if result.eager_seconds else ""
        logger.warning("Rejected %s%s: %s", label, failed_stage, result.error)


def _get_platform_versions(device: torch.device) -> list[Any]:
    """Return the GPU model of `device`, and the versions of everything that compiles or runs its kernels."""
    if device.type != "cuda":
        return []
    triton_versions = [distribution.version for distribution in distributions(name="triton")]
    versions = torch.__version__, torch.version.cuda, torch.backends.cudnn.version(), *triton_versions
    return [torch.cuda.get_device_name(device), *versions, backends.compute_source_fingerprint()]
