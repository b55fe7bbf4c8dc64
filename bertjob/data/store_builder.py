"""Writes a token store from the tokenized chunks of its input files."""

import hashlib
import logging
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bertjob.data.cache import ensure_cached_directory, wrap_write_errors
from bertjob.data.chunks import CorruptChunkError, read_chunk, remove_corrupt_chunks
from bertjob.data.fingerprints import compute_source_fingerprint
from bertjob.data.readers.input_files import InputFile
from bertjob.data.token_store import ARRAY_DTYPES, STORE_VERSION
from bertjob.data.tokenization_tasks import TokenizationTask, create_tasks, run_tasks
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.errors import InputError
from bertjob.filesystem import write_json

logger = logging.getLogger(__name__)


def build_token_store(
    directory: Path, files: list[InputFile], digests: list[str], tokenizer: WordPieceTokenizer, worker_count: int
) -> None:
    """Tokenize `files`, whose contents have `digests`, and write their token store to `directory`.

    Processes that call this concurrently divide the tokenization, and one of them writes the store.
    """

    def write_store(temporary_directory: Path) -> None:
        metadata = {
            "version": STORE_VERSION,
            "fingerprint": compute_source_fingerprint(files[0].source, digests, tokenizer.fingerprint),
        }
        try:
            metadata |= _merge_summaries(tasks) | _concatenate_chunks(tasks, tokenizer, temporary_directory)
        except CorruptChunkError as error:  # chunks are verified only here, so that they are read once
            logger.warning("%s. Tokenizing its input again", error)
            remove_corrupt_chunks(path for task in tasks if task.is_complete() for path in task.list_chunk_paths())
            run_tasks(tasks, worker_count)
            metadata |= _merge_summaries(tasks) | _concatenate_chunks(tasks, tokenizer, temporary_directory)
        write_json(temporary_directory / "store.json", metadata)

    with wrap_write_errors(directory):
        tasks = create_tasks(files, digests, tokenizer, directory.with_name(f"parts-v{STORE_VERSION}"))
        run_tasks(tasks, worker_count)
    ensure_cached_directory(directory, write_store)


def _merge_summaries(tasks: list[TokenizationTask]) -> dict[str, Any]:
    """Return the `read_as` and `dropped` counts of `tasks`. Reject a mix of pretokenized examples and raw text."""
    dropped: Counter[str] = Counter()
    read_as: Counter[str] = Counter()
    path_by_kind: dict[str, str] = {}
    for task in tasks:
        summary = task.read_summary()
        dropped.update(summary["dropped"])
        read_as.update(summary["read_as"])
        path_by_kind |= {kind: task.files[index].path for kind, index in summary["file_index_by_kind"].items()}
    if len(path_by_kind) > 1:
        raise InputError(
            f"One dataset cannot mix pretokenized examples ({path_by_kind['pairs']}) and raw text "
            f"({path_by_kind['text']}). Select the files with a glob, or define two datasets"
        )
    return {"read_as": read_as, "dropped": dropped}


def _concatenate_chunks(
    tasks: list[TokenizationTask], tokenizer: WordPieceTokenizer, directory: Path
) -> dict[str, Any]:
    """Stream the chunks of `tasks` into the array files in `directory`, hashing each document. Return the metadata."""
    dtypes = {"tokens": "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"} | ARRAY_DTYPES
    token_counts = np.zeros(tokenizer.vocab_size, np.int64)
    text_statistics: Counter[str] = Counter()
    chunk_offset = last_document_end = 0
    hasher = hashlib.sha256()  # of the current document, which may span chunks
    with ExitStack() as stack:
        array_files = {name: stack.enter_context((directory / name).open("wb")) for name in dtypes}

        def append_arrays(**arrays: Any) -> None:
            for name, values in arrays.items():
                array_files[name].write(np.asarray(values, dtypes[name]).tobytes())

        append_arrays(sentences=[0], documents=[0])
        for chunk in (read_chunk(path) for task in tasks for path in task.list_chunk_paths()):
            tokens = chunk.tokens.astype(dtypes["tokens"], copy=False)
            # An empty document ends where the previous one does, so this drops it.
            document_ends = np.unique(chunk.document_ends[chunk.document_ends + chunk_offset > last_document_end])
            hashes, start = [], 0
            for end in document_ends.tolist():
                hasher.update(tokens[start:end].data)
                hashes.append(int.from_bytes(hasher.digest()[:8]))
                hasher = hashlib.sha256()
                start, last_document_end = end, chunk_offset + end
            hasher.update(tokens[start:].data)
            append_arrays(
                tokens=tokens,
                sentences=chunk.sentence_ends + chunk_offset,
                documents=document_ends + chunk_offset,
                hashes=hashes,
                labels=chunk.labels,
            )
            token_counts += np.bincount(tokens, minlength=tokenizer.vocab_size)
            text_statistics.update(chunk.statistics)
            chunk_offset += len(tokens)
    if not chunk_offset:
        source = tasks[0].files[0].source
        raise InputError(f"There is no text in {source.path or source.hub}")
    return {
        "token_type": dtypes["tokens"],
        "unknown_tokens": int(token_counts[tokenizer.unk_token_id]),
        "words": int(token_counts[~tokenizer.is_continuation].sum()),
        "text_statistics": dict(sorted(text_statistics.items())),
    }
