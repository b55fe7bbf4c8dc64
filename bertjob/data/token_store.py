"""Reads a token store: one dataset's token ids, with sentence and document offsets, memory-mapped.

A store is a directory of raw little-endian arrays and `store.json`, which `store_builder` writes. It does not depend
on the sequence length or the validation set.
"""

from pathlib import Path
from typing import Any

import numpy as np

from bertjob.batch import Array
from bertjob.data.checksums import compute_content_fingerprint
from bertjob.filesystem import read_json

STORE_VERSION = 2
# The dtype of `tokens` depends on the vocabulary size, and is in `store.json`.
ARRAY_DTYPES = {"sentences": "<i8", "documents": "<i8", "hashes": "<u8", "labels": "i1"}


def map_array(path: Path, dtype: str) -> Array:
    """Memory-map `path` as a plain array of `dtype`. The `np.memmap` subclass would slow down every operation."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


class TokenStore:
    """The token store in `directory`, which the caller has verified.

    `sentences` and `documents` contain each start offset in `tokens`, followed by the last end offset. `hashes` has a
    hash of each document's tokens, and `labels` each document's next-sentence label if the store is pretokenized.
    """

    def __init__(self, directory: Path) -> None:
        self.metadata: dict[str, Any] = read_json(directory / "store.json")
        self.fingerprint: str = self.metadata["fingerprint"]  # of the input files, reader options and tokenizer
        self.content_fingerprint = compute_content_fingerprint(directory, ["tokens", *ARRAY_DTYPES])
        self.text_statistics: dict[str, int] = self.metadata["text_statistics"]
        self.tokens = map_array(directory / "tokens", self.metadata["token_type"])
        arrays = {name: map_array(directory / name, dtype) for name, dtype in ARRAY_DTYPES.items()}
        self.sentences, self.documents = arrays["sentences"], arrays["documents"]
        self.hashes, self.labels = arrays["hashes"], arrays["labels"]

    @property
    def is_pretokenized(self) -> bool:
        """Whether each document is a pretokenized example: two sentences and a label."""
        return len(self.labels) > 0

    @property
    def unknown_token_fraction(self) -> float:
        """The fraction of `tokens` that are the unknown token."""
        return self.metadata["unknown_tokens"] / len(self.tokens)
