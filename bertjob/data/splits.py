"""Splits a job's token stores into training and validation documents."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from bertjob.batch import Array
from bertjob.config.schema import JobConfig
from bertjob.data.cache import ensure_cached_directory
from bertjob.data.split_builder import write_splits
from bertjob.data.token_store import TokenStore
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.filesystem import compute_fingerprint, read_json

SPLIT_VERSION = 2  # increment it with every change to the spans or statistics of any corpus
MAX_VALIDATION_TOKENS = 1 << 20  # scored of `validation.path`, unless `validation.examples` needs more


@dataclass(frozen=True)
class DatasetSplit:
    """The training or the validation documents of one token store."""

    name: str
    store: TokenStore
    spans_path: Path
    weight: float | None = None

    @cached_property
    def spans(self) -> Array:
        """[3, spans]: start and end in the store, and end if concatenated with one separator token after each.

        A span is a document, or a contiguous fragment of one from which text was cut.
        """
        return np.asarray(np.load(self.spans_path, mmap_mode="r"))


@dataclass(frozen=True)
class Corpus:
    """The tokenized datasets of a job, split into training and validation."""

    tokenizer: WordPieceTokenizer
    training: list[DatasetSplit]
    validation: list[DatasetSplit]
    fingerprint: str  # of the input files, reader options and tokenizer
    content_fingerprint: str  # of the training and validation tokens that result from them
    statistics: dict[str, list[dict[str, Any]]]  # under "training" and "validation", an element for each split


def split_corpus(
    job: JobConfig,
    tokenizer: WordPieceTokenizer,
    stores: dict[str, TokenStore],
    validation_store: TokenStore | None,
    cache_directory: Path,
) -> Corpus:
    """Return the corpus of `stores`, which has an entry for each dataset of `job`, cached in `cache_directory`.

    Without a `validation_store`, validation documents are held out of each of `stores`.
    """
    training_fingerprints = [store.fingerprint for store in stores.values()]
    validation_fingerprints = [validation_store.fingerprint] if validation_store else []
    fingerprint = compute_fingerprint([training_fingerprints, validation_fingerprints])
    requested_tokens = (job.validation.examples or 0) * job.data.max_seq_length if validation_store else 0
    max_validation_tokens = max(requested_tokens, MAX_VALIDATION_TOKENS)
    is_continuation, deduplicate = tokenizer.is_continuation, job.data.deduplicate
    content_fingerprint = compute_fingerprint(
        {
            "version": SPLIT_VERSION,
            "training": [store.content_fingerprint for store in stores.values()],
            "validation": validation_store
            and [validation_store.content_fingerprint, min(max_validation_tokens, len(validation_store.tokens))],
            "deduplicate": deduplicate,
            "continuations": np.packbits(is_continuation).tobytes().hex(),
        }
    )
    directory = cache_directory / f"split-v{SPLIT_VERSION}-{content_fingerprint}"
    ensure_cached_directory(
        directory, partial(write_splits, stores, validation_store, is_continuation, deduplicate, max_validation_tokens)
    )
    training = [
        DatasetSplit(name, store, directory / f"training-{index}.npy", job.data.datasets[name].weight)
        for index, (name, store) in enumerate(stores.items())
    ]
    validation_stores = {"validation": validation_store} if validation_store else stores
    validation = [
        DatasetSplit(name, store, directory / f"validation-{index}.npy")
        for index, (name, store) in enumerate(validation_stores.items())
    ]
    return Corpus(
        tokenizer, training, validation, fingerprint, content_fingerprint, read_json(directory / "split.json")
    )
