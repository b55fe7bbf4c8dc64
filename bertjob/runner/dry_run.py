"""Estimates a job's time, memory and disk space: the plan that every launch logs, and `--dry-run`."""

import shutil
import statistics
import time
from dataclasses import replace

import psutil
import torch

from bertjob.config.options import LaunchOptions
from bertjob.config.phases import Phase
from bertjob.config.schema import JobConfig
from bertjob.data.health import format_health_report
from bertjob.data.pipeline import PreparedData
from bertjob.distributed.process_group import DistributedContext
from bertjob.errors import InputError
from bertjob.logging_utils import format_bytes, format_duration, sanitize_text
from bertjob.model.loading import get_dropped_modules, list_untrained_modules
from bertjob.run_directory import RunDirectory
from bertjob.runner import builders
from bertjob.runner.resume import find_resume_state, gather_first_record, get_origin_path
from bertjob.training.engine import TrainingEngine

TIMED_SECONDS = 8
MIN_TIMED_STEPS, MAX_TIMED_STEPS = 4, 200
MAX_TIMED_ACCUMULATION_STEPS = 4  # the time of any further ones is extrapolated


def format_plan(engine: TrainingEngine) -> list[str]:
    """Return lines that describe the model, kernels and phases of `engine`."""
    model, plan, world_size = engine.model.transformers_model, engine.plan, engine.distributed.world_size
    lines = [
        f"Model: {model.config.num_hidden_layers} layers, hidden size {model.config.hidden_size}, "
        f"vocabulary size {model.config.vocab_size:,}, {model.num_parameters():,} parameters; "
        f"{str(plan.dtype).removeprefix('torch.')}, {'compiled' if plan.compiled else 'not compiled'}",
        f"Kernels: {engine.selection.format_summary()}",
    ]
    job = engine.job
    if untrained_modules := list_untrained_modules(job, model):
        lines.append(f"Left untrained, because data.next_sentence is false: {', '.join(untrained_modules)}")
    if dropped_modules := get_dropped_modules(model.config):
        lines.append(f"Dropped from the pretrained model: {', '.join(dropped_modules)}")
    if job.bert_model_file and not job.use_pretrain:
        lines.append(f"bert_model_file ({job.bert_model_file}) is not loaded, because use_pretrain is false")
    for phase in engine.phases:
        lines.append(
            f"Phase {phase.index + 1}: {len(phase.steps):,} steps, global batch size {phase.global_batch_size}, "
            f"sequence length {phase.max_seq_length}, up to {phase.max_token_count:,} tokens; a step is {world_size} "
            f"ranks x {plan.count_accumulation_steps(phase, world_size)} gradient accumulation steps x up to "
            f"{plan.micro_batch_sizes[phase.index]} examples"
        )
    return lines


def check_disk_space(engine: TrainingEngine, run_directory: RunDirectory) -> str:
    """Return a line that compares the required and free disk space, or raise `InputError` if too little is free."""
    training = engine.job.training
    checkpoint_bytes = sum(tensor.nbytes for tensor in engine.state_dict().values())
    model_bytes = checkpoint_bytes // 3  # a checkpoint also holds two moments
    planned_count = 1 + training.total_training_steps // min(training.checkpoint_steps, training.validation_steps)
    if training.total_training_steps > 100:  # long enough for `checkpoint_minutes` to add one
        planned_count += 1
    checkpoint_count = min(training.keep_checkpoints + 2, planned_count)  # with the best and the one being written
    required_bytes = max(checkpoint_count - len(run_directory.list_checkpoints()), 1) * checkpoint_bytes + model_bytes
    existing_path = next(path for path in (run_directory.path, *run_directory.path.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_path).free
    line = (
        f"Disk: {checkpoint_count} checkpoints of {format_bytes(checkpoint_bytes)} and the model need "
        f"{format_bytes(required_bytes)} more; {format_bytes(free_bytes)} is free"
    )
    if required_bytes > free_bytes:
        raise InputError(
            f"{line} at {run_directory.path}. Free some space, lower training.keep_checkpoints "
            f"({training.keep_checkpoints}), or pass another --output-dir"
        )
    return line


def run_dry_run(
    job: JobConfig,
    options: LaunchOptions,
    distributed: DistributedContext,
    run_directory: RunDirectory,
    start_time: float,
) -> None:
    """Do all that a launch does before its first step, time a few steps, and print the plan.

    Only the cache directory is written.
    """
    should_read_checkpoints = distributed.rank == 0 and not options.restart
    record = gather_first_record(run_directory.read_record() if should_read_checkpoints else None, distributed)
    record.origin = get_origin_path(options)
    job = builders.resolve_global_batch_size(job, options, record, distributed.world_size)
    builders.log_environment(job, distributed)
    resume = find_resume_state(run_directory, record, distributed, should_read_checkpoints)
    job = builders.migrate_job(job, resume)
    preparation_start_time = time.time()
    data, _ = builders.build_data(job, options, distributed, resume)
    start_time += time.time() - preparation_start_time  # the real run reads the data from the cache
    engine, state = builders.build_engine(job, options, distributed, data, resume)
    disk_line = check_disk_space(engine, run_directory)
    builders.prepare_engine(engine, options, data, resume)
    lines = [
        *format_plan(engine),
        disk_line,
        *_estimate_time_and_memory(engine, data, state.step, time.time() - start_time),
    ]
    if distributed.rank == 0:
        print(sanitize_text("\n".join([*format_health_report(data.health), *lines])))


def _estimate_time_and_memory(
    engine: TrainingEngine, data: PreparedData, first_step: int, startup_seconds: float
) -> list[str]:
    """Time a few steps of each phase after `first_step` and one validation. This changes the optimizer state."""
    training, device = engine.job.training, engine.distributed.device
    lines, total_seconds = [], startup_seconds
    for phase in engine.phases:
        if step_count := len(range(max(phase.steps.start, first_step), phase.steps.stop)):
            step_seconds = _measure_step_seconds(engine, data, phase)
            total_seconds += step_count * step_seconds
            lines.append(
                f"Phase {phase.index + 1}: {step_seconds:.3g} s per step, "
                f"{format_duration(step_count * step_seconds)} for {step_count:,} steps"
            )
    validation_count = -(-(training.total_training_steps - first_step) // training.validation_steps)
    if engine.job.use_pretrain:  # which also validates at step 0
        validation_count += 1
    start_time = time.perf_counter()
    engine.run_validation(data.validation)
    validation_seconds = validation_count * (time.perf_counter() - start_time)
    total_seconds += validation_seconds
    on_gpu = device.type == "cuda"
    memory_bytes = torch.cuda.max_memory_reserved(device) if on_gpu else psutil.Process().memory_info().rss
    return [
        *lines,
        f"Memory: {format_bytes(memory_bytes)} on {device}, per rank",
        f"Time: {format_duration(total_seconds)} ({total_seconds:.0f} s), with {format_duration(startup_seconds)} "
        f"to start and {format_duration(validation_seconds)} to validate",
    ]


def _measure_step_seconds(engine: TrainingEngine, data: PreparedData, phase: Phase) -> float:
    """Return the mean time of a step of `phase`, over the second half of the timed steps."""
    accumulation_steps = engine.plan.count_accumulation_steps(phase, engine.distributed.world_size)
    batch_size = phase.global_batch_size * min(accumulation_steps, MAX_TIMED_ACCUMULATION_STEPS) // accumulation_steps
    timed_phase = replace(phase, global_batch_size=batch_size)
    durations: list[float] = []
    for local_batch in engine.iterate_local_batches(timed_phase, data.samplers[phase.index], 0):
        start_time, step = time.perf_counter(), len(durations)
        should_continue = step < MIN_TIMED_STEPS or (sum(durations) < TIMED_SECONDS and step < MAX_TIMED_STEPS)
        target_count, continue_votes = engine.distributed.all_reduce_counts(local_batch.target_count, should_continue)
        if not continue_votes:
            break
        # Reading a result waits for the GPU.
        engine.forward_backward(local_batch, target_count, batch_size, step)[0].item()
        backward_seconds = time.perf_counter() - start_time
        engine.optimizer.step(0.0).item()
        durations.append(time.perf_counter() - start_time)
    extrapolated_seconds = backward_seconds * (phase.global_batch_size / batch_size - 1)
    return statistics.mean(durations[len(durations) // 2 :]) + extrapolated_seconds
