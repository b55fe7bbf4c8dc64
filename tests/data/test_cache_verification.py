"""Corruption of the cache is detected and repaired in the same launch, and changes no result."""

import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
from support import FP32_NO_DROPOUT, read_model_bytes, run_cli, run_expecting_input_error
from training_runs import RUN_PATH, pretrain_until_step

from bertjob.data import checksums
from bertjob.data.cache import ensure_cached_directory
from bertjob.data.token_store import map_array

CACHE = Path("runs/prepared")
BLOCK_COUNT = 200
LARGE_CONTENT = random.Random(0).randbytes(16 * BLOCK_COUNT)


def flip_bit(path, generator):
    if content := bytearray(path.read_bytes()):
        content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        path.write_bytes(content)


def empty_parent_directory(path, _):
    shutil.rmtree(path.parent)
    path.parent.mkdir()


CORRUPTIONS = {
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "bit flipped": flip_bit,
    "truncated": lambda path, generator: os.truncate(path, generator.randrange(max(path.stat().st_size, 1))),
    "emptied": lambda path, _: path.write_bytes(b""),
    "deleted": lambda path, _: path.unlink(),
    "directory emptied": empty_parent_directory,
}


def list_cached_files():
    return sorted(path for path in CACHE.rglob("*") if path.is_file())


def read_store_files():
    return {path: path.read_bytes() for path in CACHE.glob("store-*/*")}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_of_any_cached_file_changes_no_result(write_job_file, monkeypatch, corruption):
    monkeypatch.setattr("bertjob.data.readers.input_files.MIN_CACHEABLE_AGE_SECONDS", -1)
    generator = random.Random(corruption)
    job_path = write_job_file()

    def compute_results():
        outputs = [run_cli(command, job_path, "--json").stdout for command in ("prepare", "inspect")]
        return outputs, read_store_files()

    expected_results = compute_results()
    shutil.copytree(CACHE, "intact")
    for path in list_cached_files():
        shutil.rmtree(CACHE)
        shutil.copytree("intact", CACHE)
        CORRUPTIONS[corruption](path, generator)
        if path.is_relative_to(CACHE / "parts-v2"):  # these are read only to build a store
            shutil.rmtree(next(CACHE.glob("store-*")))
        assert compute_results() == expected_results, path


def test_resume_rebuilds_zeroed_tokens_and_exports_the_same_model(write_job_file, reference_run):
    job_path = write_job_file(FP32_NO_DROPOUT)
    pretrain_until_step(job_path, 3, "--device=cpu")
    [tokens_path] = CACHE.glob("store-*/tokens")
    tokens_path.write_bytes(bytes(tokens_path.stat().st_size))
    assert "does not match its checksums" in run_cli("pretrain", job_path, "--device=cpu").stderr
    assert read_model_bytes(RUN_PATH) == read_model_bytes(reference_run)


def make_read_only(monkeypatch, directory):
    """Make locking and creating directories under `directory` fail. File modes would not restrict the root user."""

    def wrap_function(function, get_path):
        def raise_if_read_only(instance, *arguments, **options):
            if Path(get_path(instance)).absolute().is_relative_to(directory.absolute()):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(get_path(instance)))
            return function(instance, *arguments, **options)

        return raise_if_read_only

    monkeypatch.setattr(Path, "mkdir", wrap_function(Path.mkdir, str))
    acquire_lock = wrap_function(filelock.FileLock.acquire, lambda lock: lock.lock_file)
    monkeypatch.setattr(filelock.FileLock, "acquire", acquire_lock)


def test_read_only_cache_works_if_intact_and_is_rejected_if_corrupt(write_job_file, monkeypatch):
    monkeypatch.setattr("bertjob.data.readers.input_files.MIN_CACHEABLE_AGE_SECONDS", -1)
    command = "prepare", write_job_file(), "--json"
    expected_report = run_cli(*command).parse_json()
    make_read_only(monkeypatch, CACHE)
    assert run_cli(*command).parse_json() == expected_report

    [tokens_path] = CACHE.glob("store-*/tokens")
    flip_bit(tokens_path, random.Random(0))
    message = run_expecting_input_error(*command)
    assert f"{tokens_path.parent.name} does not match its checksums" in message and "--cache-dir" in message


def write_large_file(directory):
    (directory / "array").write_bytes(LARGE_CONTENT)


def ensure_large_directory():
    ensure_cached_directory(Path("cache/large"), write_large_file)


@pytest.fixture
def hashed_blocks(monkeypatch, tmp_path):
    """Build `cache/large` with a file that counts as large. Return a list of the block indices hashed after that."""
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 16)
    monkeypatch.setattr(checksums, "MAX_SMALL_FILE_BYTES", 100)
    monkeypatch.setattr(checksums, "SAMPLE_BLOCK_COUNT", 2)
    monkeypatch.setattr(checksums, "SAMPLE_PERIOD_SECONDS", float("inf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    ensure_large_directory()
    hashed_indices, hash_blocks = [], checksums._hash_blocks

    def record_and_hash_blocks(path, block_indices):
        hashed_indices.extend(block_indices)
        return hash_blocks(path, block_indices)

    monkeypatch.setattr(checksums, "_hash_blocks", record_and_hash_blocks)
    return hashed_indices


def test_unchanged_large_file_is_only_sampled(hashed_blocks):
    ensure_large_directory()
    assert len(hashed_blocks) == 2


@pytest.mark.parametrize("is_read_only", [False, True])
def test_one_of_eight_ranks_verifies_a_touched_large_file(hashed_blocks, monkeypatch, is_read_only):
    os.utime("cache/large/array", (1, 1))
    if is_read_only:
        make_read_only(monkeypatch, Path("cache"))
    with ThreadPoolExecutor(8) as pool:
        for future in [pool.submit(ensure_large_directory) for _ in range(8)]:
            future.result()
    assert len(hashed_blocks) == BLOCK_COUNT + 8 * 2


def test_write_to_a_large_file_is_detected_even_if_its_mtime_is_restored(hashed_blocks):
    path, generator = Path("cache/large/array"), random.Random(0)
    for _ in range(10):
        status = path.stat()
        while path.stat().st_ctime_ns == status.st_ctime_ns:  # the clock may not have advanced yet
            path.write_bytes(LARGE_CONTENT)
            flip_bit(path, generator)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        ensure_large_directory()
        assert path.read_bytes() == LARGE_CONTENT


def test_sample_detects_corruption_that_leaves_the_timestamps_unchanged(hashed_blocks):
    path = Path("cache/large/array")
    path.write_bytes(bytes(len(LARGE_CONTENT)))
    checksums.record_as_intact(path.parent)
    ensure_large_directory()
    assert path.read_bytes() == LARGE_CONTENT


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_stamp_causes_a_complete_verification(hashed_blocks, corruption):
    [stamp_path] = Path("cache/verified").iterdir()
    CORRUPTIONS[corruption](stamp_path, random.Random(0))
    ensure_large_directory()
    ensure_large_directory()
    assert len(hashed_blocks) == BLOCK_COUNT + 2 * 2


def test_rebuild_does_not_modify_mapped_files():
    ensure_large_directory()
    mapped_array = map_array(Path("cache/large/array"), "u1")
    Path("cache/large", checksums.MANIFEST_NAME).unlink()
    ensure_cached_directory(Path("cache/large"), lambda directory: (directory / "array").write_bytes(b"new"))
    assert Path("cache/large/array").read_bytes() == b"new"
    assert mapped_array.tobytes() == LARGE_CONTENT
    assert os.listdir("cache") == ["large"]
