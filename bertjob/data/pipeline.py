"""Prepares a job's data: token stores, the validation split, samplers and the health report."""

import logging
import unicodedata
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bertjob.batch import Examples
from bertjob.config.phases import resolve_phases
from bertjob.config.schema import JobConfig, SourceConfig
from bertjob.data.cache_keys import compute_input_key, compute_settings_key
from bertjob.data.checksums import is_directory_intact
from bertjob.data.health import build_health_report, check_tokenizer_coverage
from bertjob.data.readers.format_detection import READER_VERSION
from bertjob.data.readers.input_files import compute_content_digests, list_input_files
from bertjob.data.sampler import Sampler, build_training_sampler, sample_validation_examples
from bertjob.data.sentence_encoder import ENCODER_VERSION
from bertjob.data.splits import SPLIT_VERSION, Corpus, split_corpus
from bertjob.data.store_builder import build_token_store
from bertjob.data.token_store import STORE_VERSION, TokenStore
from bertjob.data.tokenizer import WordPieceTokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    """All the data that a run needs."""

    corpus: Corpus
    samplers: list[Sampler]  # one for each phase
    validation: Examples
    health: dict[str, Any]


def prepare_data(
    job: JobConfig, tokenizer: WordPieceTokenizer, cache_directory: Path, worker_count: int
) -> PreparedData:
    """Prepare the corpus of `job` in `cache_directory`, and return it with its samplers and validation examples."""
    corpus = prepare_corpus(job, tokenizer, cache_directory, worker_count)
    samplers = [build_training_sampler(job, phase, corpus) for phase in resolve_phases(job)]
    validation_examples = sample_validation_examples(job, corpus)
    return PreparedData(corpus, samplers, validation_examples, build_health_report(job, corpus, samplers))


def get_preparation_versions() -> dict[str, Any]:
    """Return the versions of the code that turns input files into training and validation tokens."""
    return {
        "readers": READER_VERSION,
        "encoder": ENCODER_VERSION,
        "split": SPLIT_VERSION,
        "unicode": unicodedata.unidata_version,
        **{library: version(library) for library in ("sentencex", "tokenizers")},
    }


def prepare_corpus(job: JobConfig, tokenizer: WordPieceTokenizer, cache_directory: Path, worker_count: int) -> Corpus:
    """Prepare a token store for each source of `job`, and return the stores split into training and validation."""
    stores = {
        name: prepare_token_store(source, tokenizer, cache_directory, worker_count)
        for name, source in job.data.datasets.items()
    }
    validation_store = None
    if job.validation.path or job.validation.hub:
        validation_store = prepare_token_store(job.validation, tokenizer, cache_directory, worker_count)
    for name, store in stores.items():
        check_tokenizer_coverage(job, name, store)
    if validation_store:
        check_tokenizer_coverage(job, "validation", validation_store)
    return split_corpus(job, tokenizer, stores, validation_store, cache_directory)


def prepare_token_store(
    source: SourceConfig, tokenizer: WordPieceTokenizer, cache_directory: Path, worker_count: int
) -> TokenStore:
    """Return the store of `source` and `tokenizer` in `cache_directory`.

    A missing or corrupt store is built with `worker_count` workers, together with any other process that needs it.
    """
    files = list_input_files(source)
    digests = compute_content_digests(files, cache_directory)
    cache_key = compute_input_key(files, digests, compute_settings_key(source, tokenizer))
    directory = cache_directory / f"store-v{STORE_VERSION}-{cache_key}"
    if not is_directory_intact(directory):
        logger.info("Preparing %s (%d files) in %s", source.path or source.hub, len(files), directory)
        build_token_store(directory, files, digests, tokenizer, worker_count)
    return TokenStore(directory)
