"""Builds the data, model and engine of a job, for both a real run and a dry run."""

import json
import logging
import platform
import re
import time
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from bertjob import __version__
from bertjob.config.options import LaunchOptions
from bertjob.config.schema import JobConfig
from bertjob.data.health import format_health_report
from bertjob.data.pipeline import PreparedData, get_preparation_versions, prepare_data
from bertjob.data.sampler import SAMPLER_VERSION, sample_training_tokens
from bertjob.data.splits import Corpus
from bertjob.data.tokenizer import WordPieceTokenizer, load_job_tokenizer, load_tokenizer
from bertjob.distributed.process_group import DistributedContext
from bertjob.errors import InputError
from bertjob.logging_utils import FILE_ONLY
from bertjob.model.initialization import MAX_COUNTED_TOKENS
from bertjob.model.loading import (
    build_model_config,
    get_dropped_modules,
    get_model_family,
    load_and_resize_pretrained,
    load_pretrained_config,
    set_dropped_modules,
)
from bertjob.run_directory import Identity, RunRecord
from bertjob.runner.identity import compute_identity, flatten_keys, require_same_identity, require_same_run
from bertjob.runner.memory_check import require_training_memory
from bertjob.runner.migration import resolve_ambiguous_data, restore_sampled_values
from bertjob.runner.resume import ResumeState
from bertjob.training.checkpoint import CheckpointState, TrainState
from bertjob.training.engine import TrainingEngine, compute_seed
from bertjob.training.kernel_selection import KernelSelector

logger = logging.getLogger(__name__)
PREPARED_TOKENS_KEY = "the prepared tokens' fingerprint"
REPORTED_CHANGE_PATTERN = re.compile(r"\.(documents|sentences|tokens|read_as\..+|dropped\..+)$")  # in the health report


def resolve_global_batch_size(job: JobConfig, options: LaunchOptions, record: RunRecord, world_size: int) -> JobConfig:
    """Return `job` with the global batch size that `--batch-per-rank` implied at the run's first launch."""
    if not options.batch_per_rank:
        return job
    is_recorded = record.saved_step and record.batch_per_rank == options.batch_per_rank
    batch_size = record.global_batch_size if is_recorded else options.batch_per_rank * world_size
    return job.model_copy(update={"training": job.training.model_copy(update={"global_batch_size": batch_size})})


def log_environment(job: JobConfig, distributed: DistributedContext) -> None:
    """Log the software versions, `job`, this rank's device, and the NCCL and gloo variables."""
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    logger.info("bertjob %s, %s", __version__, versions)
    logger.info("Job: %s", json.dumps(job.to_dict(), ensure_ascii=False), extra=FILE_ONLY)
    logger.info("%s", distributed.format_summary())
    for variable in distributed.list_network_variables():
        logger.info("%s", variable, extra=FILE_ONLY)
    if job.training.num_epochs is not None:
        logger.info("training.num_epochs has no effect: training.total_training_steps ends the run")
    if job.training.num_workers is not None:
        logger.info("training.num_workers has no effect: one thread samples the examples")


def migrate_job(job: JobConfig, resume: ResumeState) -> JobConfig:
    """Return `job` as the release that started the run in `resume` resolved it."""
    state = resume.resumed_state
    return restore_sampled_values(job, state.job) if state and state.created_version == 1 else job


def build_data(
    job: JobConfig, options: LaunchOptions, distributed: DistributedContext, resume: ResumeState
) -> tuple[PreparedData, Identity]:
    """Return the prepared data and the identity of `job`, which must be that of the run in `resume`.

    Preparation can take hours, so every check that needs no tokens runs first.
    """
    cache_directory, state = options.get_cache_directory(job.name), resume.resumed_state
    if state:
        tokenizer, identity = resume.load_tokenizer(distributed), state.identity
        require_same_run(job, options, identity, state.job, tokenizer, state.created_version)
        require_training_memory(job, state.build_model_config(), distributed)
        if state.created_version == 1:
            job = resolve_ambiguous_data(job, tokenizer, cache_directory, distributed.thread_count)
    else:
        tokenizer = load_job_tokenizer(job)
        config = build_model_config(job, tokenizer.vocab_size, tokenizer.pad_token_id)
        require_training_memory(job, config, distributed)
        resume.require_compatible_job(job, config, tokenizer.fingerprint)
        if job.use_pretrain:
            map_added_tokens(job, str(job.bert_model_file), tokenizer)
        identity = compute_identity(job, tokenizer.fingerprint, cache_directory)
        _require_same_files_on_all_ranks(identity, distributed)
    data = prepare_data(job, tokenizer, cache_directory, distributed.thread_count)
    for line in format_health_report(data.health):
        logger.info("%s", line, extra=FILE_ONLY if options.dry_run else None)  # a dry run prints them with its plan
    _require_same_files_on_all_ranks({PREPARED_TOKENS_KEY: data.corpus.content_fingerprint}, distributed)
    if state:
        _check_data_changes(state, data, options.get_run_directory(job.name))
    return data, identity


def _check_data_changes(state: CheckpointState, data: PreparedData, run_path: Path) -> None:
    """Log how `data` differs from that of `state` if other code prepared it. Otherwise it must be the same."""
    stored_fingerprint = state.health.get("content_fingerprint")
    if state.preparation_versions == get_preparation_versions():  # a renamed file can be read as another format
        actual = {PREPARED_TOKENS_KEY: data.corpus.content_fingerprint}
        require_same_identity({PREPARED_TOKENS_KEY: stored_fingerprint}, actual, run_path)
    if state.sampler_version != SAMPLER_VERSION or stored_fingerprint != data.corpus.content_fingerprint:
        previous, current = (flatten_keys(health) for health in (state.health, data.health))
        changes = [
            f"{key}: {previous.get(key, 0)} before, {current.get(key, 0)} now"
            for key in previous | current
            if REPORTED_CHANGE_PATTERN.search(key) and previous.get(key, 0) != current.get(key, 0)
        ]
        heading = (
            f"Another release prepared this run's data, with sampler version {state.sampler_version}. The run keeps "
            f"its parameters, optimizer state, step and schedule. It continues with version {SAMPLER_VERSION}, so its "
            "examples differ, and its validation set may now include text that it has trained on (see the changelog)"
        )
        logger.warning("%s", "\n  - ".join([heading, *changes]))


def _require_same_files_on_all_ranks(identity: Identity, distributed: DistributedContext) -> None:
    identities = distributed.all_gather_json(identity)
    for rank, rank_identity in enumerate(identities):
        if key := next((key for key, value in rank_identity.items() if value != identities[0].get(key)), None):
            raise InputError(
                f"Rank 0 on {distributed.ranks[0].host} and rank {rank} on {distributed.ranks[rank].host} have "
                f"different files: {key} is {identities[0].get(key)} and {rank_identity[key]}"
            )


def build_engine(
    job: JobConfig, options: LaunchOptions, distributed: DistributedContext, data: PreparedData, resume: ResumeState
) -> tuple[TrainingEngine, TrainState]:
    """Return the engine and the train state as of `resume`, with the same tensors on all ranks."""
    if resumed_state := resume.resumed_state:
        config = resumed_state.build_model_config()
    else:
        config = build_model_config(job, data.corpus.tokenizer.vocab_size, data.corpus.tokenizer.pad_token_id)
    if resume.checkpoint or distributed.rank != 0:  # the checkpoint, or else rank 0, provides the parameters
        model = get_model_family(config).build_empty_model(config)
    else:
        model = build_initial_model(job, config, data.corpus)
    source_config = resume.checkpoint.state.build_model_config() if resume.checkpoint else model.config
    set_dropped_modules(model.config, distributed.all_gather_json(get_dropped_modules(source_config))[0])
    engine = TrainingEngine(job, model, distributed)
    distributed.connect_backends(options.timeout)
    resume.restore_tensors(engine.state_dict(), distributed)
    state = resume.build_train_state()
    if resumed_state and resumed_state.health.get("content_fingerprint") != data.corpus.content_fingerprint:
        state.best_loss = None  # it was measured on another validation set
    if checkpoint := resume.checkpoint:
        logger.info(
            "%s from %s at step %d", "Starting" if resume.is_new_run else "Resuming", checkpoint.path, state.step
        )
    return engine, state


def prepare_engine(engine: TrainingEngine, options: LaunchOptions, data: PreparedData, resume: ResumeState) -> None:
    """Select the kernels, or reuse those of the checkpoint in `resume`, and run the test passes of `engine`."""
    selector = KernelSelector(engine.job, engine.model.transformers_model.config, engine.plan, engine.distributed)
    recorded_selection = resume.checkpoint and resume.checkpoint.state.kernel_selection
    selection = selector.select_kernels(options.get_cache_directory(engine.job.name), recorded_selection)
    engine.prepare_for_training(selection, data.samplers)


def build_initial_model(job: JobConfig, config: PreTrainedConfig, corpus: Corpus) -> PreTrainedModel:
    """Return the model of step 0: pretrained, random, or initialized from the statistics of `corpus`."""
    torch.manual_seed(compute_seed(job.training.seed, "weights"))
    if job.use_pretrain:
        name = str(job.bert_model_file)
        model, missing_modules = load_and_resize_pretrained(name, config, map_added_tokens(job, name, corpus.tokenizer))
        if missing_modules:
            logger.warning("%s has no %s, so that is randomly initialized", name, " and no ".join(missing_modules))
        return model
    family = get_model_family(config)
    model = family.pretraining_class(config)
    if job.training.initialization == "informed":
        start_time = time.monotonic()
        token_ids = sample_training_tokens(corpus, MAX_COUNTED_TOKENS)
        family.initialize_from_corpus(model, token_ids)
        seconds = time.monotonic() - start_time
        logger.info("Initialized the model from the statistics of %s tokens in %.0f s", f"{len(token_ids):,}", seconds)
    return model


def map_added_tokens(job: JobConfig, model_name: str, tokenizer: WordPieceTokenizer) -> dict[int, list[int]]:
    """Map each token id that `tokenizer` adds to the tokenizer of `model_name` to its subword ids in the latter.

    Raise `InputError` if the two tokenizers differ in any other way than by the casing keys of `job`.
    """
    model_vocab_size = load_pretrained_config(model_name).vocab_size
    heading = f"The tokenizer does not belong to {model_name}"
    try:
        original = load_tokenizer(model_name, job.do_lower_case, job.strip_accents)
    except InputError as error:
        if model_vocab_size != tokenizer.vocab_size:
            raise InputError(
                f"{heading}: it has {tokenizer.vocab_size} tokens, but the model has vocab_size={model_vocab_size}"
            ) from None
        logger.warning("Only the vocabulary size could be checked against %s. %s", model_name, error)
        return {}
    remedy = f"Set bert_token_file to {model_name}, or to the output of `bertjob vocab --extend` for it"
    for token, expected_id in original.token_to_id.items():
        if (actual_id := tokenizer.token_to_id.get(token)) != expected_id:
            actual = "missing" if actual_id is None else f"id {actual_id}"
            raise InputError(f"{heading}: {token!r} is {actual}, not id {expected_id}. {remedy}")
    if _normalize_probe_text(original) != _normalize_probe_text(tokenizer):
        raise InputError(f"{heading}: it normalizes case or accents differently. {remedy}")
    return {
        token_id: original.tokenize_subword(token)
        for token, token_id in tokenizer.token_to_id.items()
        if token not in original.token_to_id
    }


def _normalize_probe_text(tokenizer: WordPieceTokenizer) -> str:
    """Return what `tokenizer` makes of a capital, an accent and a Chinese character."""
    normalizer = tokenizer.transformers_tokenizer.backend_tokenizer.normalizer
    return normalizer.normalize_str("Éa中b") if normalizer else ""
