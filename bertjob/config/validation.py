"""Job validation, which reports schema errors, conflicting keys and missing paths in one message."""

import copy
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from bertjob.config.paths import URL_REMEDY, expand_glob, is_hub_name, is_url
from bertjob.config.phases import resolve_phases
from bertjob.config.schema import DISTRIBUTIONS, INTERNAL_FIELDS, JobConfig, SourceConfig
from bertjob.config.suggestions import format_unknown_key
from bertjob.errors import build_input_error, format_value

MAX_REPORTED_ERRORS = 50

# The keys and list indices that lead to a value, as in a pydantic error's `loc`.
Location = tuple[str | int, ...]
# The dotted keys that a check depends on, and its message. The issue is reported under the first key.
ValidationIssue = tuple[list[str], str]


def validate_job(content: dict[str, Any], file_name: str) -> JobConfig:
    """Return the job's `content` as a `JobConfig`, or raise an `InputError` that lists every error in `file_name`."""
    heading = f"{file_name} cannot run:"
    schema_errors = {key: format_unknown_key((key,)) for key in INTERNAL_FIELDS & content.keys()}
    content = {key: value for key, value in content.items() if key not in INTERNAL_FIELDS}
    try:
        job = JobConfig.model_validate(content)
    except ValidationError as validation_error:
        locations = []
        for error in validation_error.errors(include_url=False):
            location = _locate_error(error, content)
            locations.append(location)
            schema_errors.setdefault(".".join(map(str, location)), _format_schema_error(error, location))
            if len(schema_errors) == MAX_REPORTED_ERRORS:
                messages = [f"{key}: {message}" for key, message in schema_errors.items()]
                raise build_input_error(heading, [*messages, "further errors are omitted"]) from None
        job = _build_partial_job(content, locations)
    messages = [f"{key}: {message}" for key, message in schema_errors.items()]
    for keys, message in [*_find_conflicts(job), *_find_missing_paths(job)]:
        # The partial job has a default at each invalid key, so an issue that depends on one may be spurious.
        if not any(_is_same_or_nested(key, invalid_key) for key in keys for invalid_key in schema_errors):
            messages.append(f"{keys[0]}: {message}")
    if messages:
        raise build_input_error(heading, messages[:MAX_REPORTED_ERRORS])
    return job


def _is_same_or_nested(key: str, other_key: str) -> bool:
    """Return whether the dotted `key` and `other_key` are equal, or one contains the other."""
    return key == other_key or key.startswith(f"{other_key}.") or other_key.startswith(f"{key}.")


def _locate_error(error: Mapping[str, Any], content: dict[str, Any]) -> Location:
    """Return the location of the pydantic `error` in the job's `content`, without appended names of union members."""
    location: Location = error["loc"]
    node: Any = content
    for depth, component in enumerate(location):
        is_index = isinstance(node, list) and isinstance(component, int)
        if not (is_index or (isinstance(node, dict) and component in node)):
            return location if error["type"] == "missing" else location[:depth]
        node = node[component]
    return location


def _build_partial_job(content: dict[str, Any], invalid_locations: list[Location]) -> JobConfig:
    """Return the job's `content` without the values at `invalid_locations`, so that the remaining checks can run."""
    content = copy.deepcopy(content)
    for location in invalid_locations:
        # An invalid element invalidates its entire list.
        if location[0] == "phases":
            location = location[:1]
        elif location[:2] == ("training", "betas"):
            location = location[:2]
        *parents, key = location
        node: Any = content
        for parent in parents:
            node = node.get(parent, {})
        node.pop(key, None)
    # Required keys that are missing get dummy values.
    data = content.setdefault("data", {})
    data["datasets"] = data.get("datasets") or {"text": {"hub": "text"}}
    content["training"] = {"total_training_steps": 1, "learning_rate": 1.0} | content.get("training", {})
    return JobConfig.model_validate({"name": "job", "bert_token_file": "tokenizer"} | content)


def _format_schema_error(error: Mapping[str, Any], location: Location) -> str:
    """Return the message for the pydantic `error` at `location`."""
    if error["type"] == "missing":
        return "this key is required"
    if error["type"] == "extra_forbidden":
        return format_unknown_key(location)
    if isinstance(error["input"], dict) and error["input"].keys() & DISTRIBUTIONS:
        return f"{format_value(error['input'])} is a distribution; pass --trial N to sample from it"
    message = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    return f"{message.removeprefix('Input ')}, not {format_value(error['input'])}"


def _get_sources(job: JobConfig) -> dict[str, SourceConfig]:
    """Return the datasets and the validation source of `job`, by dotted key."""
    datasets = {f"data.datasets.{name}": dataset for name, dataset in job.data.datasets.items()}
    return {**datasets, "validation": job.validation}


def _find_conflicts(job: JobConfig) -> Iterator[ValidationIssue]:
    """Yield an issue for each invalid combination of keys in `job`."""
    if job.use_pretrain and not job.bert_model_file:
        yield ["bert_model_file"], "use_pretrain requires the hub name or directory of the pretrained model"
    if job.use_pretrain and job.training.initialization != "normal":
        message = f"{job.training.initialization!r} conflicts with use_pretrain, which loads the initial parameters"
        yield ["training.initialization"], message
    if not job.use_pretrain:
        yield from find_shape_issues(job, dict(job.bert_model_config))
    yield from _find_schedule_issues(job)
    yield from _find_source_issues(job)


def _find_schedule_issues(job: JobConfig) -> Iterator[ValidationIssue]:
    """Yield the issues in the phases and the learning rate schedule of `job`."""
    training = job.training
    total_fraction = sum(phase.share for phase in job.phases)
    if job.phases and not math.isclose(total_fraction, 1, abs_tol=1e-3):
        yield ["phases"], f"the values of phases.N.share sum to {total_fraction:g}, not 1"
    is_exponential = training.schedule == "exponential"
    if any((value is not None) != is_exponential for value in (training.decay_rate, training.decay_step)):
        yield (
            ["training.schedule", "training.decay_rate", "training.decay_step"],
            f"{training.schedule!r} with decay_rate={training.decay_rate} and decay_step={training.decay_step}; "
            "the exponential schedule requires both keys, and other schedules accept neither",
        )
    if training.schedule == "hold" and training.warmup_proportion + training.decay_proportion > 1:
        yield (
            ["training.decay_proportion", "training.warmup_proportion"],
            f"{training.decay_proportion:g} plus warmup_proportion ({training.warmup_proportion:g}) exceeds 1, "
            "so warmup and decay overlap",
        )


def _find_source_issues(job: JobConfig) -> Iterator[ValidationIssue]:
    """Yield the issues in the datasets and the validation source of `job`, other than missing paths."""
    unweighted_names = [name for name, dataset in job.data.datasets.items() if dataset.weight is None]
    if 0 < len(unweighted_names) < len(job.data.datasets):
        yield ["data.datasets"], f"weight is missing for {', '.join(unweighted_names)}; set it on all datasets or none"
    for key, source in _get_sources(job).items():
        if source.path and source.hub:
            yield [key], f"has both path ({source.path}) and hub ({source.hub}); set only one"
        elif not (source.path or source.hub) and source is not job.validation:
            yield [key], "requires either path or hub"
        if message := find_encoding_error(source.encoding):
            yield [f"{key}.encoding"], message


def find_encoding_error(encoding: str | None) -> str | None:
    """Return an error message if `encoding` is not the name of a text codec, otherwise `None`."""
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        return f"unknown text encoding {encoding!r}"
    return None


def find_shape_issues(job: JobConfig, model_config: Mapping[str, Any]) -> Iterator[ValidationIssue]:
    """Yield the issues that prevent a model with the `BertConfig` fields in `model_config` from running `job`."""
    hidden_size, head_count = model_config["hidden_size"], model_config["num_attention_heads"]
    if hidden_size % head_count:
        keys = ["bert_model_config.hidden_size", "bert_model_config.num_attention_heads"]
        yield keys, f"{hidden_size} is not a multiple of num_attention_heads ({head_count})"
    max_positions = model_config["max_position_embeddings"]
    max_seq_length = max(job.data.max_seq_length, *(phase.max_seq_length for phase in resolve_phases(job)))
    if max_seq_length > max_positions:
        keys = ["data.max_seq_length", "bert_model_config.max_position_embeddings"]
        yield keys, f"{max_seq_length} is more than the model's max_position_embeddings ({max_positions})"
    type_vocab_size = model_config["type_vocab_size"]
    if job.data.next_sentence and type_vocab_size < 2:
        keys = ["bert_model_config.type_vocab_size", "data.next_sentence"]
        yield keys, f"data.next_sentence requires at least 2 token types, not {type_vocab_size}"


def _find_missing_paths(job: JobConfig) -> Iterator[ValidationIssue]:
    for key, source in _get_sources(job).items():
        if source.hub and is_url(source.hub):
            yield [f"{key}.hub"], f"takes the name of a Hugging Face dataset, not the URL {source.hub}"
        if source.path and (is_url(source.path) or "\0" in source.path or not expand_glob(source.path)):
            yield ["validation.path" if source is job.validation else key], _format_missing_path(source.path)
    model_paths = {"bert_token_file": job.bert_token_file}
    if job.use_pretrain and job.bert_model_file:
        model_paths["bert_model_file"] = job.bert_model_file
    for key, path in model_paths.items():
        if not is_hub_name(path) and not os.path.exists(path):
            yield [key], _format_missing_path(path)


def _format_missing_path(path: str) -> str:
    if is_url(path):
        return f"{path} {URL_REMEDY}"
    return f"no file or directory matches {path} (a leading placeholder/ expands to --path)"
