"""The fingerprint of a job's inputs, which is part of every run's identity and needs no data preparation.

It covers the files' contents, the reader options and the tokenizer, and not their paths. It is stored, so a change to
these formulas would reject every resume.
"""

from pathlib import Path

from bertjob.config.schema import JobConfig, SourceConfig
from bertjob.data.readers.input_files import compute_content_digests, list_input_files
from bertjob.filesystem import compute_fingerprint

# The keys of a source that do not select its files, but affect how they are read.
READER_OPTIONS = set(SourceConfig.model_fields) - {"path", "hub", "subset", "split"}


def compute_source_fingerprint(source: SourceConfig, digests: list[str], tokenizer_fingerprint: str) -> str:
    """Return the fingerprint of `source`, whose files have the content `digests`."""
    options = source.model_dump(include=READER_OPTIONS, exclude_defaults=True)
    return compute_fingerprint([compute_fingerprint([digest, options, tokenizer_fingerprint]) for digest in digests])


def compute_input_fingerprint(job: JobConfig, tokenizer_fingerprint: str, cache_directory: Path) -> str:
    """Return the fingerprint of all sources of `job`. File digests are cached in `cache_directory`."""

    def hash_source(source: SourceConfig) -> str:
        digests = compute_content_digests(list_input_files(source), cache_directory)
        return compute_source_fingerprint(source, digests, tokenizer_fingerprint)

    validation_sources = [job.validation] if job.validation.path or job.validation.hub else []
    groups = job.data.datasets.values(), validation_sources
    return compute_fingerprint([[hash_source(source) for source in sources] for sources in groups])
