"""Divides input files into tasks, and tokenizes those into cached chunks, in parallel.

A task's summary lists its chunks, and is named by the task's files. A chunk of raw text is named by its paragraphs,
so it survives a kill, and every change to files or options that leaves those paragraphs the same.
Processes that prepare the same corpus divide the work: each takes the tasks and chunks that no other has locked.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from bertjob.data.cache_keys import compute_encoder_key, compute_input_key, compute_settings_key
from bertjob.data.chunks import CorruptChunkError, TokenizedChunk, concatenate_pairs, tokenize_paragraphs, write_chunk
from bertjob.data.paragraph_batches import ParagraphBatch, batch_paragraphs
from bertjob.data.readers.format_detection import is_pretokenized, read_examples, read_paragraphs
from bertjob.data.readers.input_files import InputFile
from bertjob.data.readers.pretokenized import PAIR_READERS, TokenizerInfo
from bertjob.data.sentence_encoder import SentenceEncoder
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.data.worker_pool import Submit, call_in_process, open_pool
from bertjob.errors import BertJobError
from bertjob.filesystem import compute_fingerprint, lock_if_missing, read_checksummed_json, write_checksummed_json
from bertjob.logging_utils import track_progress

CHUNK_PAIRS = 4096
# The cost of a file estimates the work to tokenize it: its size in bytes, plus this for opening it and detection.
FILE_OVERHEAD_COST = 1 << 10
MAX_GROUPED_FILE_COST = 256 << 10  # a costlier file is a task of its own
MEAN_GROUP_COST = 1 << 20
MAX_GROUP_COST = 3 << 20
MAX_SINGLE_WORKER_COST = 4 << 20  # the chunks of a costlier text file are distributed over the workers
MAX_IN_PROCESS_COST = 1 << 20  # input up to this cost does not amortize starting workers


class TokenizationTask(NamedTuple):
    """One large input file or consecutive small ones, whose chunks are cached under `cache_directory`."""

    files: list[InputFile]
    cost: int
    cache_key: str
    encoder_key: str
    cache_directory: Path

    @property
    def summary_path(self) -> Path:
        """The file that is written once `files` have been read to their end."""
        return self.cache_directory / self.cache_key[:2] / f"{self.cache_key}.json"

    @property
    def tokenizer_path(self) -> Path:
        """The file with the tokenizer's definition and its `TokenizerInfo`, which workers load."""
        return self.cache_directory / f"tokenizer-{self.encoder_key}.json"

    def get_chunk_path(self, chunk_key: str) -> Path:
        """Return the path of the chunk with `chunk_key`."""
        return self.cache_directory / chunk_key[:2] / f"{chunk_key}.npz"

    def read_summary(self) -> dict[str, Any]:
        """Return the summary. Raise `CorruptChunkError` if it is missing or corrupt."""
        summary = read_checksummed_json(self.summary_path)
        if not summary or summary.get("cache_key") != self.cache_key:
            raise CorruptChunkError(f"{self.summary_path} is missing or does not match its checksum")
        return summary

    def list_chunk_paths(self) -> list[Path]:
        """Return the paths of the chunks in the summary, in order."""
        return [self.get_chunk_path(chunk_key) for chunk_key in self.read_summary()["parts"]]

    def is_complete(self) -> bool:
        """Return whether the summary is intact and every chunk exists. `read_chunk` verifies a chunk's content."""
        try:
            return all(path.exists() for path in self.list_chunk_paths())
        except CorruptChunkError:
            return False


def create_tasks(
    files: list[InputFile], digests: list[str], tokenizer: WordPieceTokenizer, cache_directory: Path
) -> list[TokenizationTask]:
    """Return the tasks for `files`, whose contents have `digests`, and save `tokenizer` in `cache_directory`."""
    settings_key, encoder_key = compute_settings_key(files[0].source, tokenizer), compute_encoder_key(tokenizer)
    costs = [file.size + FILE_OVERHEAD_COST for file in files]
    tasks = []
    for group in _group_files(costs, digests):
        cache_key = compute_input_key(files[group], digests[group], settings_key)
        tasks.append(TokenizationTask(files[group], sum(costs[group]), cache_key, encoder_key, cache_directory))
    tokenizer_info = {name: getattr(tokenizer, name) for name in TokenizerInfo._fields}
    saved_tokenizer = {"definition": tokenizer.definition, "pieces": tokenizer_info}
    if read_checksummed_json(tasks[0].tokenizer_path) != saved_tokenizer:
        write_checksummed_json(tasks[0].tokenizer_path, saved_tokenizer)
    return tasks


def _group_files(costs: list[int], digests: list[str]) -> Iterator[slice]:
    """Yield the slice of each task in a list of files with `costs` and `digests`.

    A file's digest determines whether it ends a group, so adding or changing one file leaves most groups the same.
    """
    start = group_cost = 0
    for end, (cost, digest) in enumerate(zip(costs, digests, strict=True), 1):
        group_cost += cost
        is_boundary = xxhash.xxh3_64_intdigest(digest.encode()) % MEAN_GROUP_COST < cost
        borders_large_file = max(costs[end - 1 : end + 1]) > MAX_GROUPED_FILE_COST
        if is_boundary or borders_large_file or group_cost > MAX_GROUP_COST or end == len(costs):
            yield slice(start, end)
            start, group_cost = end, 0


def run_tasks(tasks: list[TokenizationTask], worker_count: int) -> None:
    """Write the missing chunks and summaries of `tasks`, with up to `worker_count` worker processes."""
    # The first pass skips what other processes have locked. The second waits for them, and completes what they left.
    for blocking in (False, True):
        tasks = [task for task in tasks if not task.is_complete()]
        if not tasks:
            return
        total_cost = sum(task.cost for task in tasks)
        pool_size = worker_count if total_cost > MAX_IN_PROCESS_COST else 1
        with track_progress("Tokenizing", total_cost) as advance_progress, open_pool(pool_size) as submit_call:
            for task in tasks:
                remaining_cost = task.cost
                if task.cost > MAX_SINGLE_WORKER_COST and not is_pretokenized(task.files[0]):
                    for character_count in _submit_chunks(task, blocking, submit_call):
                        chunk_cost = min(remaining_cost, character_count)
                        advance_progress(chunk_cost)
                        remaining_cost -= chunk_cost
                else:
                    submit_call(_run_task, task, blocking)
                advance_progress(remaining_cost)


def _run_task(task: TokenizationTask, blocking: bool) -> None:
    """Write all the chunks of `task` in this process. Unless `blocking`, skip a task that another has locked."""
    with lock_if_missing(task.summary_path, blocking, is_valid=lambda _: task.is_complete()) as lock_acquired:
        if lock_acquired:
            for _ in _submit_chunks(task, True, call_in_process):
                pass


def _submit_chunks(task: TokenizationTask, blocking: bool, submit_call: Submit) -> Iterator[int]:
    """Read `task.files`, submit each missing chunk and write the summary. Yield each text chunk's character count."""
    chunk_keys: list[str] = []

    def submit_chunk(chunk_key: str, build_chunk: Callable[..., TokenizedChunk], *arguments: Any) -> None:
        chunk_keys.append(chunk_key)
        if not (path := task.get_chunk_path(chunk_key)).exists():
            submit_call(_write_missing_chunk, path, blocking, build_chunk, *arguments)

    for file in task.files:
        file.dropped.clear()
    language = task.files[0].source.language
    for has_pairs, files in groupby(task.files, is_pretokenized):
        if has_pairs:
            tokenizer_info = TokenizerInfo(**_read_tokenizer(task.tokenizer_path)["pieces"])
            for pairs in batched(
                chain.from_iterable(read_examples(file, tokenizer_info) for file in files), CHUNK_PAIRS
            ):
                chunk_key = compute_fingerprint([task.cache_key, CHUNK_PAIRS, len(chunk_keys)])
                submit_chunk(chunk_key, concatenate_pairs, list(pairs))
        else:
            for batch in batch_paragraphs(chain.from_iterable(map(read_paragraphs, files))):
                chunk_key = compute_fingerprint([_compute_batch_digest(batch), language, task.encoder_key])
                submit_chunk(chunk_key, _tokenize_batch, batch, language, task.tokenizer_path)
                yield sum(map(len, filter(None, batch)))
    summary = {"cache_key": task.cache_key, "parts": chunk_keys} | _summarize_files(task.files)
    write_checksummed_json(task.summary_path, summary)


def _compute_batch_digest(batch: ParagraphBatch) -> str:
    """Return the hexadecimal XXH3-128 digest of the paragraphs and document ends in `batch`."""
    hasher = xxhash.xxh3_128(len(batch).to_bytes(8))
    hasher.update(np.array([-1 if text is None else len(text) for text in batch], "<i8").tobytes())
    hasher.update("".join(filter(None, batch)).encode(errors="surrogatepass"))
    return hasher.hexdigest()


def _summarize_files(files: list[InputFile]) -> dict[str, Any]:
    """Return how `files` were read, what was dropped, and the index of a non-empty file of `pairs` and of `text`."""
    read_as: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    file_index_by_kind = {}
    for index, file in enumerate(files):
        read_as[" by ".join(filter(None, (file.format, file.layout)))] += 1
        dropped.update(+file.dropped)
        if file.size:
            file_index_by_kind["pairs" if file.format in PAIR_READERS else "text"] = index
        else:
            dropped["empty files"] += 1
    return {"read_as": read_as, "dropped": dropped, "file_index_by_kind": file_index_by_kind}


def _write_missing_chunk(
    path: Path, blocking: bool, build_chunk: Callable[..., TokenizedChunk], *arguments: Any
) -> None:
    """Write `build_chunk(*arguments)` to `path`. Unless `blocking`, skip a chunk that another process has locked."""
    with lock_if_missing(path, blocking) as lock_acquired:
        if lock_acquired:
            write_chunk(path, build_chunk(*arguments))


def _tokenize_batch(batch: ParagraphBatch, language: str, tokenizer_path: Path) -> TokenizedChunk:
    return tokenize_paragraphs(batch, language, _load_sentence_encoder(tokenizer_path))


@lru_cache(maxsize=1)
def _load_sentence_encoder(tokenizer_path: Path) -> SentenceEncoder:
    return SentenceEncoder(_read_tokenizer(tokenizer_path)["definition"])


def _read_tokenizer(tokenizer_path: Path) -> dict[str, Any]:
    if (saved_tokenizer := read_checksummed_json(tokenizer_path)) is None:
        raise BertJobError(f"{tokenizer_path} was changed or deleted while in use. Run the same command again")
    return saved_tokenizer
