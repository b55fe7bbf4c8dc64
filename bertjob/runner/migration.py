"""Lets a run that was created in format version 1 resume under its original command.

That version accepted jobs and files that are now rejected as ambiguous, and sampled some distributions differently.
The run keeps its parameters, optimizer state, step and schedule, and its data is prepared by the current readers.
"""

import logging
from pathlib import Path
from typing import Any

from bertjob.config.schema import JobConfig, SourceConfig, ValidationConfig
from bertjob.data.pipeline import prepare_corpus, prepare_token_store
from bertjob.data.split_builder import EmptySplitError
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.errors import AmbiguousInputError
from bertjob.runner.identity import flatten_keys

logger = logging.getLogger(__name__)


def restore_sampled_values(job: JobConfig, stored_job: dict[str, Any]) -> JobConfig:
    """Return `job` with the values that `stored_job` has for the keys that `--trial` sampled."""
    content, stored_values = job.to_dict(), flatten_keys(stored_job)
    for key, value in flatten_keys(content).items():
        is_sampled = any(f"{sampled_key}.".startswith(f"{key}.") for sampled_key in job.sampled_keys)
        if is_sampled and stored_values.get(key, value) != value:
            logger.warning("Keeping %s at %s, as sampled by the release that started this run", key, stored_values[key])
            *parents, name = key.split(".")
            node: Any = content
            for parent in parents:
                node = node[int(parent) if isinstance(node, list) else parent]
            node[name] = stored_values[key]
    return JobConfig.model_validate(content)


def resolve_ambiguous_data(
    job: JobConfig, tokenizer: WordPieceTokenizer, cache_directory: Path, worker_count: int
) -> JobConfig:
    """Return `job` with the likeliest reader options for each ambiguous source, and no limit on unknown text.

    A validation source that overlaps all of a dataset is replaced by held-out text.
    """

    def resolve_source[Source: SourceConfig](name: str, source: Source) -> Source:
        while True:
            try:
                prepare_token_store(source, tokenizer, cache_directory, worker_count)
                return source
            except AmbiguousInputError as error:
                if error.suggested_options.keys() <= source.model_dump(exclude_defaults=True).keys():
                    raise
                source = source.model_copy(update=error.suggested_options)
                logger.warning(
                    "Reading %s with %s, so that this run can resume. A new run would be rejected: %s",
                    *(name, error.suggested_options, error),
                )

    datasets = {name: resolve_source(name, source) for name, source in job.data.datasets.items()}
    job = job.model_copy(update={"data": job.data.model_copy(update={"datasets": datasets, "max_unknown_rate": 1.0})})
    if not (job.validation.path or job.validation.hub):
        return job
    job = job.model_copy(update={"validation": resolve_source("validation", job.validation)})
    try:
        prepare_corpus(job, tokenizer, cache_directory, worker_count)
        return job
    except EmptySplitError as error:
        logger.warning(
            "Holding validation text out of the datasets, so that this run can resume. A new run would be rejected: %s",
            error,
        )
        return job.model_copy(update={"validation": ValidationConfig(examples=job.validation.examples)})
