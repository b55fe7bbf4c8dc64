"""Chunks: the tokens of a batch of paragraphs or sentence pairs, and their checksummed files."""

import io
import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from bertjob.batch import Array
from bertjob.data.paragraph_batches import ParagraphBatch
from bertjob.data.readers.pretokenized import SentencePair
from bertjob.data.sentence_encoder import SentenceEncoder, split_sentences
from bertjob.errors import BertJobError
from bertjob.filesystem import remove_path, write_atomically

CHECKSUM_BYTES = 16


class CorruptChunkError(BertJobError):
    """A chunk or a task's summary is missing, or does not match its checksum."""


class TokenizedChunk(NamedTuple):
    """Consecutive tokens of a dataset. The field names are the keys of the stored `.npz` file.

    Offsets count tokens from the start of the chunk. A document may start in an earlier chunk.
    """

    tokens: Array
    sentence_ends: Array
    document_ends: Array
    labels: Array  # the next-sentence label of each document, if the documents are pretokenized pairs
    statistics: dict[str, int]  # from `SentenceEncoder.pop_statistics`


def tokenize_paragraphs(batch: ParagraphBatch, language: str, encoder: SentenceEncoder) -> TokenizedChunk:
    """Return the chunk of `batch`, split into sentences by the rules of `language` and encoded with `encoder`."""
    sentences: list[str] = []
    document_end_indices = []  # into `sentences`
    for text in batch:
        if text is None:
            document_end_indices.append(len(sentences))
            continue
        for paragraph in filter(None, text.split("\n")):
            sentences += split_sentences(paragraph.strip(" \t\r"), language)
    tokens, sentence_ends = encoder.encode_sentences(sentences)
    return TokenizedChunk(
        tokens=tokens,
        sentence_ends=np.unique(sentence_ends[sentence_ends > 0]),  # without the sentences that have no tokens
        document_ends=np.append(0, sentence_ends)[document_end_indices],
        labels=np.zeros(0, np.int8),
        statistics=encoder.pop_statistics(),
    )


def concatenate_pairs(pairs: list[SentencePair]) -> TokenizedChunk:
    """Return a chunk in which each of `pairs` is a document of two sentences."""
    segments = [segment for pair in pairs for segment in (pair.first_ids, pair.second_ids)]
    segment_ends = np.cumsum([len(segment) for segment in segments])
    return TokenizedChunk(
        tokens=np.fromiter(chain.from_iterable(segments), np.uint32),
        sentence_ends=segment_ends,
        document_ends=segment_ends[1::2],
        labels=np.array([pair.next_sentence_label for pair in pairs], np.int8),
        statistics={},
    )


def write_chunk(path: Path, chunk: TokenizedChunk) -> None:
    """Write `chunk` to `path` as an `.npz` archive followed by its checksum.

    The file is not synced, which would take a fifth of the time, so a power failure can truncate it.
    """
    archive = io.BytesIO()
    np.savez(
        archive,
        tokens=_narrow_integers(chunk.tokens),
        sentence_ends=_narrow_integers(chunk.sentence_ends),
        document_ends=_narrow_integers(chunk.document_ends),
        labels=chunk.labels,
        statistics=json.dumps(chunk.statistics).encode(),
    )
    content = archive.getvalue()
    with write_atomically(path, durable=False) as temporary_path:
        temporary_path.write_bytes(content + _compute_checksum(path, content))


def read_chunk(path: Path) -> TokenizedChunk:
    """Return the chunk at `path`. Raise `CorruptChunkError` if it is missing or corrupt."""
    with np.load(io.BytesIO(_read_verified_archive(path)), allow_pickle=False) as arrays:
        return TokenizedChunk(
            tokens=arrays["tokens"],
            sentence_ends=arrays["sentence_ends"].astype(np.int64),
            document_ends=arrays["document_ends"].astype(np.int64),
            labels=arrays["labels"],
            statistics=json.loads(arrays["statistics"].item()),
        )


def remove_corrupt_chunks(paths: Iterable[Path]) -> None:
    """Delete each of the chunks at `paths` that does not match its checksum."""
    for path in paths:
        try:
            _read_verified_archive(path)
        except CorruptChunkError:
            remove_path(path)


def _narrow_integers(values: Array) -> Array:
    """Return the non-negative `values` in the smallest dtype that holds them."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Return the XXH3-128 digest of `content` and the name of `path`, so that no other chunk passes for this one."""
    return xxhash.xxh3_128_digest(content, seed=xxhash.xxh3_64_intdigest(path.name.encode()))


def _read_verified_archive(path: Path) -> bytes:
    try:
        stored_bytes = path.read_bytes()
    except OSError as error:
        raise CorruptChunkError(f"{path} cannot be read: {error.strerror}") from None
    content, checksum = stored_bytes[:-CHECKSUM_BYTES], stored_bytes[-CHECKSUM_BYTES:]
    if checksum != _compute_checksum(path, content):
        raise CorruptChunkError(f"{path} does not match its checksum")
    return content
