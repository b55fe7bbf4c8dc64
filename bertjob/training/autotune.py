"""Resolves the `auto` settings: precision, compilation and micro-batch size.

Each depends only on the job and the machine, and not on the steps that remain, so a resume resolves them identically.
"""

import os
import time
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from bertjob.config.phases import Phase, resolve_phases
from bertjob.config.schema import JobConfig
from bertjob.distributed.process_group import DistributedContext
from bertjob.model.backends import KernelConfig
from bertjob.model.kernel_checks import choose_plain_kernels
from bertjob.model.loading import get_model_family
from bertjob.model.memory import get_total_memory
from bertjob.model.ops import linear

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Larger micro-batches take more memory and are barely faster.
MAX_TOKENS_PER_GPU, MAX_TOKENS_PER_THREAD = 65_536, 1024
MAX_CPU_ACTIVATION_BYTES = 3e9
COMPILE_SECONDS = 50
COMPILE_SAVING_SECONDS = {"cpu": 1e-9, "cuda": 5e-12}  # per activation element; for a CPU, on one thread
GPU_HOST_SECONDS_PER_LAYER = 4e-3  # of an uncompiled forward and backward pass
TYPICAL_GPU_FLOPS = 300e12  # sustained; used only to tell short jobs from long ones
MIN_TIMED_MATMUL_SECONDS = 0.004
MIN_MATMUL_SIZE, MAX_MATMUL_SIZES = 256, {"cpu": 4096, "cuda": 16_384}


@dataclass
class ExecutionPlan:
    """How a job runs on its devices before kernel selection, which may improve on it."""

    dtype: torch.dtype
    plain_kernels: KernelConfig
    compiled: bool
    micro_batch_sizes: list[int]  # by phase index

    def count_accumulation_steps(self, phase: Phase, world_size: int) -> int:
        """Return the most micro-batches that any of `world_size` ranks runs in one step of `phase`."""
        return -(-phase.global_batch_size // (world_size * self.micro_batch_sizes[phase.index]))


def plan_execution(job: JobConfig, config: PreTrainedConfig, distributed: DistributedContext) -> ExecutionPlan:
    """Return the plan for training the model `config` as `job` specifies. All ranks call this together."""
    training, phases, device = job.training, resolve_phases(job), distributed.device
    dtype, kernels = choose_dtype_and_kernels(config, training.precision, distributed)
    processor_count = distributed.world_size * (distributed.thread_count if device.type == "cpu" else 1)
    is_compile_amortized = all(distributed.all_gather_json(should_compile(config, phases, device, processor_count)))
    plan = ExecutionPlan(dtype, kernels, is_compile_amortized if training.compile == "auto" else training.compile, [])
    state_bytes = estimate_state_bytes(config, training.optimizer)
    for phase in phases:
        example_bytes = estimate_activation_bytes(config, phase, plan, training.activation_checkpointing)
        batch_size = phase.micro_batch_size or choose_micro_batch_size(phase, example_bytes, state_bytes, distributed)
        plan.micro_batch_sizes.append(min(batch_size, -(-phase.global_batch_size // distributed.world_size)))
    return plan


def choose_dtype_and_kernels(
    config: PreTrainedConfig, precision: str, distributed: DistributedContext
) -> tuple[torch.dtype, KernelConfig]:
    """Return the compute dtype for `precision`, and the plain kernels that run in it. All ranks call this together."""
    if precision == "auto":
        fastest_precisions = set(distributed.all_gather_json(choose_fastest_precision(distributed.device)))
        precision = max(fastest_precisions, key=["bf16", "fp16", "fp32"].index)  # one that is fast on every rank
    head_dim = config.hidden_size // config.num_attention_heads
    return DTYPES[precision], choose_plain_kernels(distributed.device, DTYPES[precision], head_dim)


def choose_fastest_precision(device: torch.device) -> str:
    """Return the key of `DTYPES` in which `device` has the fastest matmuls."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    # Intel CPUs with AVX-512 FP16 rely on AMX for bf16. Where a VM hides AMX, fp32 is at least 1.6 times as fast.
    needs_amx = capabilities["cpu_name"].startswith("Intel") and capabilities.get("avx512_fp16")
    return "bf16" if capabilities.get("amx_bf16") or (capabilities.get("avx512_bf16") and not needs_amx) else "fp32"


def should_compile(config: PreTrainedConfig, phases: list[Phase], device: torch.device, processor_count: int) -> bool:
    """Return whether `phases` amortize compilation on `processor_count` GPUs or CPU threads."""
    family, element_count = get_model_family(config), 0.0
    for phase in phases:
        stored_attention_length = phase.max_seq_length if device.type == "cpu" else 0
        counts = family.estimate_activations_per_token(config, stored_attention_length, phase.masked_lm_prob)
        element_count += phase.max_token_count * (config.num_hidden_layers * counts.per_layer + counts.mlm_head)
    saved_seconds = element_count * COMPILE_SAVING_SECONDS[device.type] / processor_count
    if device.type == "cuda":  # compilation also halves the host's work
        saved_seconds = max(saved_seconds, sum(_estimate_host_seconds(config, phase) for phase in phases) / 2)
    return saved_seconds > COMPILE_SECONDS


def estimate_gpu_seconds(config: PreTrainedConfig, phases: list[Phase], world_size: int) -> float:
    """Return the approximate time of `phases` on the plain path, which is bound by either the GPU or the host."""
    family, seconds = get_model_family(config), 0.0
    for phase in phases:
        flops_per_token = family.estimate_flops_per_token(config, phase.max_seq_length, phase.masked_lm_prob)
        gpu_seconds = phase.max_token_count * flops_per_token / TYPICAL_GPU_FLOPS / world_size
        seconds += max(gpu_seconds, _estimate_host_seconds(config, phase))
    return seconds


def _estimate_host_seconds(config: PreTrainedConfig, phase: Phase) -> float:
    return len(phase.steps) * config.num_hidden_layers * GPU_HOST_SECONDS_PER_LAYER


def estimate_state_bytes(config: PreTrainedConfig, optimizer: str) -> int:
    """Return the memory of the parameters, their casts, gradients and moments, and LAMB's updates."""
    return (22 if optimizer == "lamb" else 18) * get_model_family(config).count_parameters(config)


def estimate_activation_bytes(
    config: PreTrainedConfig, phase: Phase, plan: ExecutionPlan, recompute_activations: bool
) -> float:
    """Return the activation memory of one full-length example of `phase`."""
    stored_attention_length = phase.max_seq_length if plan.plain_kernels.attention == "padded" else 0
    family, layer_count = get_model_family(config), config.num_hidden_layers
    counts = family.estimate_activations_per_token(config, stored_attention_length, phase.masked_lm_prob)
    if recompute_activations:
        encoder_elements = 3 * counts.per_layer + 2 * layer_count * config.hidden_size
    else:
        encoder_elements = (layer_count + 2) * counts.per_layer
    element_bytes = plan.dtype.itemsize + (0 if plan.compiled else 2)
    return phase.max_seq_length * (encoder_elements + 4 * counts.mlm_head) * element_bytes


def choose_micro_batch_size(
    phase: Phase, example_bytes: float, state_bytes: int, distributed: DistributedContext
) -> int:
    """Return how many examples of `example_bytes` fit beside `state_bytes`, up to the size that is still faster."""
    total_bytes = get_total_memory(distributed.device)
    if distributed.device.type == "cuda":
        available_bytes, max_token_count = 0.8 * (total_bytes - state_bytes), MAX_TOKENS_PER_GPU
    else:
        rank_bytes = total_bytes / len(distributed.local_ranks)
        available_bytes = min(0.4 * (rank_bytes - state_bytes), MAX_CPU_ACTIVATION_BYTES)
        max_token_count = MAX_TOKENS_PER_THREAD * max(distributed.thread_count, 2)
    return max(int(min(available_bytes / example_bytes, max_token_count / phase.max_seq_length)), 1)


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of `device` on large matmuls in `dtype`, the denominator of MFU."""
    size, best_flops = MIN_MATMUL_SIZE, 0.0
    while True:
        previous_best_flops = best_flops
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        for _ in range(5):
            start_time = time.perf_counter()
            linear(matrix, matrix)[0, 0].item()
            best_flops = max(best_flops, 2 * size**3 / (time.perf_counter() - start_time))
        # On a loaded machine even a small matmul is slow, so the size also doubles for as long as that is much faster.
        has_converged = 2 * size**3 / best_flops >= MIN_TIMED_MATMUL_SECONDS and best_flops <= 1.5 * previous_best_flops
        if has_converged or size >= MAX_MATMUL_SIZES[device.type]:
            return best_flops
        size *= 2


def use_deterministic_kernels() -> None:
    """Make GPU kernels bitwise reproducible, as `--deterministic` requests."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
