"""The checkpoint format, and saving, verifying, loading and pruning checkpoints.

A checkpoint is a directory of safetensors shards, `state.json`, the tokenizer, and `checksums.json`, which covers all
of them. Nothing in it is pickled.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig

from bertjob.errors import BertJobError, InputError
from bertjob.filesystem import (
    build_partial_path,
    compute_file_digest,
    read_json,
    remove_partial_files,
    remove_path,
    write_atomically,
    write_json,
)
from bertjob.run_directory import Identity, RunDirectory

logger = logging.getLogger(__name__)
FORMAT_VERSION = 2
STATE_FILE, CHECKSUMS_FILE = "state.json", "checksums.json"
PARAMETER_PREFIX = "weights/"
SHARD_BYTES = 64 << 20
# The keys of state.json that differ from the attribute names below.
STORED_KEYS = {
    "token_count": "tokens",
    "example_counts": "examples",
    "metric_sums": "sums",
    "transformers_config": "config",
    "kernel_selection": "kernels",
    "tokenizer_fingerprint": "tokenizer",
    "sampler_version": "sampler",
    "train_state": "progress",
}


class _StoredModel(BaseModel):
    model_config = ConfigDict(alias_generator=lambda name: STORED_KEYS.get(name, name), populate_by_name=True)


class TrainState(_StoredModel):
    """The counters that a resume needs beside the tensors. Random state is a function of `step`."""

    step: int = 0
    token_count: int = 0
    example_counts: dict[str, int] = {}  # consumed so far, by phase index
    metric_sums: list[float] = []  # `METRIC_SUM_NAMES` since the last metrics record; empty means zeros
    best_step: int | None = None
    best_loss: float | None = None


class CheckpointState(_StoredModel):
    """The contents of `state.json`. Only `train_state` changes during a launch."""

    version: int = FORMAT_VERSION
    created_version: int = 1  # the format in which the run started; version 1 did not store it
    identity: Identity
    job: dict[str, Any]
    transformers_config: dict[str, Any]
    dtype: str
    kernel_selection: Any = None
    tokenizer_fingerprint: str
    sampler_version: int
    preparation_versions: dict[str, Any] = {}  # of the code that turned the input files into tokens
    health: dict[str, Any]
    train_state: TrainState = TrainState()

    def build_model_config(self) -> PreTrainedConfig:
        """Return the transformers config of the model."""
        return AutoConfig.for_model(**self.transformers_config)


class CorruptCheckpointError(InputError):
    """A checkpoint's files do not match its checksums."""


class Checkpoint(BaseModel):
    """A verified checkpoint."""

    path: Path
    state: CheckpointState

    def load_tensors(self, targets: dict[str, Tensor]) -> None:
        """Copy the saved tensors into `targets`, skipping those that it does not name."""
        with torch.no_grad():
            for shard in self._open_shards():
                for key in targets.keys() & shard.keys():
                    targets[key].copy_(shard.get_tensor(key))

    def read_tokenizer_files(self) -> dict[str, str]:
        """Return the text of the tokenizer's files, by name."""
        names = [name for name in read_json(self.path / CHECKSUMS_FILE) if name != STATE_FILE]
        return {name: (self.path / name).read_bytes().decode() for name in names if not name.endswith(".safetensors")}

    def _open_shards(self) -> Iterator[Any]:
        for name in read_json(self.path / CHECKSUMS_FILE):
            if name.endswith(".safetensors"):
                with safe_open(self.path / name, "pt") as shard:
                    yield shard


def get_parameter_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the live parameters of the transformers `model`, under their keys in a checkpoint."""
    return {PARAMETER_PREFIX + name: parameter.detach() for name, parameter in model.named_parameters()}


def verify_checksums(directory: Path) -> None:
    """Raise `CorruptCheckpointError` unless every file of the checkpoint in `directory` matches its checksum."""
    try:
        checksums = read_json(directory / CHECKSUMS_FILE)
        for name in {STATE_FILE, *checksums}:
            if compute_file_digest(directory / name) != checksums.get(name):
                raise ValueError(f"{name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError, TypeError) as error:
        raise CorruptCheckpointError(f"The checkpoint {directory} is corrupt: {error}") from None


def load_verified_checkpoint(directory: Path) -> Checkpoint:
    """Verify the checkpoint in `directory`, and return it with its state. Its tensors stay on disk."""
    verify_checksums(directory)
    content = read_json(directory / STATE_FILE)
    if (version := content["version"]) > FORMAT_VERSION:
        raise InputError(f"{directory} has format version {version}, from a newer bertjob; upgrade bertjob to open it")
    return Checkpoint(path=directory, state=CheckpointState.model_validate(content))


def find_latest_valid_checkpoint(run_directory: RunDirectory) -> Checkpoint | None:
    """Return the latest checkpoint of `run_directory` that passes verification, and warn about each later one."""
    for path in run_directory.list_checkpoints().values():
        try:
            return load_verified_checkpoint(path)
        except CorruptCheckpointError as error:
            logger.warning("%s", error)
    return None


def open_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint at `path`, or the latest valid one if `path` is a run directory."""
    if (path / CHECKSUMS_FILE).exists() or (path / STATE_FILE).exists():
        return load_verified_checkpoint(path)
    if not (checkpoint := find_latest_valid_checkpoint(RunDirectory(path))):
        raise InputError(f"{path} is not a checkpoint, nor a run directory with a valid one")
    return checkpoint


def quarantine_corrupt_checkpoints(run_directory: RunDirectory, resumed_step: int) -> None:
    """Rename the checkpoints after `resumed_step`, which failed verification, so that their names can be reused."""
    for step, path in run_directory.list_checkpoints().items():
        if step > resumed_step:
            index = len(list(run_directory.checkpoints_directory.glob("damaged-*")))
            path.rename(path.with_name(f"damaged-{index}-{path.name}"))


def prune_checkpoints(run_directory: RunDirectory, keep_count: int, best_step: int | None) -> None:
    """Delete all but the latest `keep_count` checkpoints, that of `best_step`, and any that holds a user's files."""
    for step, path in list(run_directory.list_checkpoints().items())[keep_count:]:
        with suppress(OSError, ValueError):
            user_files = {file.name for file in path.iterdir()} - {CHECKSUMS_FILE, *read_json(path / CHECKSUMS_FILE)}
            if step != best_step and not user_files:
                remove_path(path.rename(build_partial_path(path)))


def write_manifest(directory: Path, state: CheckpointState) -> None:
    """Complete the checkpoint in `directory` with `state` and the checksums of all its files."""
    write_json(directory / STATE_FILE, state.model_dump(by_alias=True))
    checksums = {path.name: compute_file_digest(path) for path in sorted(directory.iterdir())}
    write_json(directory / CHECKSUMS_FILE, checksums)


class _Shard:
    """The tensors of one safetensors file, which the training thread may copy until the writer thread takes them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._lock = threading.Lock()

    def copy_tensors(self) -> None:
        with self._lock:
            # numpy requests huge pages, which fault in much faster.
            self.tensors = {name: torch.from_numpy(tensor.numpy().copy()) for name, tensor in self.tensors.items()}

    def write_file(self, path: Path) -> None:
        with self._lock:
            for name, tensor in self.tensors.items():
                if not _is_finite(tensor):
                    raise BertJobError(f"Training diverged: {name} is not finite, so no checkpoint was written")
            save_file(self.tensors, path)
            self.tensors = {}


def _is_finite(tensor: Tensor) -> bool:
    """Check `tensor` with numpy, since torch would start a second thread pool beside the training's."""
    values = tensor.numpy()
    return bool(-torch.inf < values.min() and values.max() < torch.inf)


def _copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return copies of `tensors` in pinned memory, made on the default stream.

    Freeing pinned memory records an event on the stream that copied to it, and the writer thread frees it at any time.
    On the training stream, that event would be invalid during a CUDA graph capture.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):
        copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
    torch.cuda.synchronize()
    return copies


def _split_into_shards(tensors: dict[str, Tensor]) -> list[_Shard]:
    shards, byte_count = [_Shard()], 0
    for name, tensor in tensors.items():
        if byte_count >= SHARD_BYTES:
            shards.append(_Shard())
            byte_count = 0
        shards[-1].tensors[name] = tensor
        byte_count += tensor.nbytes
    return shards


class AsyncCheckpointWriter:
    """Writes checkpoints in a background thread.

    Tensors do not change until the next optimizer step, so CPU tensors are written without a copy, and only the shards
    still pending at that step are copied. GPU tensors are all copied to the host immediately.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        keep_count: int,
        state: CheckpointState,
        write_extra_files: Callable[[Path], None],
    ) -> None:
        """Every checkpoint gets `state` with the current `TrainState`, and what `write_extra_files` adds to it."""
        self._run_directory, self._keep_count = run_directory, keep_count
        self._state, self._write_extra_files = state, write_extra_files
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._uncopied_shards: list[_Shard] = []
        remove_partial_files(run_directory.checkpoints_directory)

    def save_checkpoint(self, tensors: dict[str, Tensor], train_state: TrainState) -> None:
        """Start writing `tensors` and `train_state`. Call `copy_unwritten_tensors` before the tensors change."""
        self.wait_for_write()
        if self._run_directory.get_checkpoint_path(train_state.step).exists():  # this launch resumed from it
            return
        on_gpu = any(tensor.is_cuda for tensor in tensors.values())
        shards = _split_into_shards(_copy_to_host(tensors) if on_gpu else tensors)
        self._uncopied_shards = [] if on_gpu else shards.copy()
        self._pending_write = self._executor.submit(self._write_checkpoint, shards, train_state.model_copy(deep=True))

    def copy_unwritten_tensors(self) -> None:
        """Copy the tensors that are not yet written, so that they may change. Raise the error of a failed write."""
        if self._pending_write and self._pending_write.done():
            self.wait_for_write()
        while self._uncopied_shards:
            self._uncopied_shards.pop().copy_tensors()  # in reverse order, since the writer starts at the first

    def wait_for_write(self) -> None:
        """Block until no checkpoint is being written, and raise the error of a failed write."""
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def _write_checkpoint(self, shards: list[_Shard], train_state: TrainState) -> None:
        path, start_time = self._run_directory.get_checkpoint_path(train_state.step), time.monotonic()
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.mkdir()
                for index, shard in enumerate(shards):
                    shard.write_file(temporary_path / f"tensors-{index:03}.safetensors")
                self._write_extra_files(temporary_path)
                write_manifest(temporary_path, self._state.model_copy(update={"train_state": train_state}))
            self._run_directory.update_record(saved_step=train_state.step)
        except (OSError, SafetensorError) as error:
            raise BertJobError(
                f"Could not write the checkpoint {path}: {error}. Earlier checkpoints are intact. If the disk is full, "
                "free some space; then run the same command again"
            ) from None
        prune_checkpoints(self._run_directory, self._keep_count, train_state.best_step)
        logger.info("Saved %s in %.1f s", path, time.monotonic() - start_time)
