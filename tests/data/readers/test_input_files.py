"""Listing, opening and hashing input files, on the local file system and on another fsspec file system."""

import gzip
import io
import json
import lzma
import os
from pathlib import Path
from uuid import uuid4

import datasets
import fsspec
import pytest
from sample_corpus import (
    BERT_TEXT,
    JSONL,
    MULTILINE_ROWS,
    encode_reference_documents,
    prepare_store,
    read_documents,
    serialize_parquet,
    write_file,
)

from bertjob.config.schema import DatasetConfig
from bertjob.data.readers import input_files
from bertjob.data.readers.input_files import LOCAL_FILESYSTEM, InputFile, compute_content_digests, list_input_files
from bertjob.data.store_builder import build_token_store
from bertjob.data.token_store import TokenStore
from bertjob.data.tokenizer import load_tokenizer
from bertjob.errors import InputError
from bertjob.filesystem import compute_file_digest


def list_local_files(path):
    return list_input_files(DatasetConfig(path=str(Path(path).absolute())))


@pytest.fixture
def memory_root():
    """An unused path on fsspec's memory file system, whose content is global to the process."""
    root = f"/{uuid4().hex}"
    yield root
    fsspec.filesystem("memory").rm(root, recursive=True)


@pytest.mark.parametrize("path", ["my [texts]", "my [texts]/**/*.txt", "my [texts]/**"])
def test_each_of_many_files_is_one_document(path, vocab_file):
    for index, row in enumerate(MULTILINE_ROWS):
        write_file(f"my [texts]/{index // 10}/{index:02}.txt", row)
    for ignored_path in (".DS_Store", ".git/HEAD.txt", "0/._00.txt"):
        write_file(f"my [texts]/{ignored_path}", b"\0\1")
    assert read_documents(prepare_store(vocab_file, path)) == encode_reference_documents(vocab_file)


def test_hugging_face_datasets_are_read_from_disk_and_by_name(vocab_file, monkeypatch, tmp_path):
    expected_documents = encode_reference_documents(vocab_file)
    rows_by_split = {"train": MULTILINE_ROWS, "test": ["other"]}
    splits = {split: datasets.Dataset.from_dict({"text": rows}) for split, rows in rows_by_split.items()}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert read_documents(prepare_store(vocab_file, "saved")) == expected_documents
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write_file("named/train.jsonl", JSONL)
    assert read_documents(prepare_store(vocab_file, hub="named")) == expected_documents


def test_listing_follows_symlinks_and_skips_loops_and_duplicates():
    write_file("texts/a.txt", "a")
    write_file("outside/b.txt", "b")
    Path("texts/alias.txt").symlink_to("a.txt")
    Path("texts/linked").symlink_to("../outside")
    Path("texts/loop").symlink_to(".")
    assert [os.path.relpath(file.path) for file in list_local_files("texts")] == [
        "texts/alias.txt",
        "texts/linked/b.txt",
    ]


@pytest.mark.parametrize("create_entry", [os.mkfifo, lambda path: os.symlink("missing", path)], ids=["pipe", "symlink"])
def test_listing_rejects_pipes_and_broken_symlinks(create_entry):
    write_file("texts/a.txt", "a")
    create_entry("texts/b.txt")
    with pytest.raises(InputError, match=r"texts/b\.txt is not a regular file"):
        list_local_files("texts")


@pytest.mark.parametrize("name", ["a::b.txt", "file:a.txt", "~/a.txt", "a[1].txt"])
def test_local_paths_are_not_interpreted_as_urls_or_patterns(name):
    write_file(name, "text")
    for file in (*list_local_files(name), InputFile(LOCAL_FILESYSTEM, name)):
        assert list(file.read_lines()) == [(1, "text")]


def test_local_files_are_read_without_a_python_wrapper():
    with InputFile(LOCAL_FILESYSTEM, write_file("a.txt", "text")).open_text("strict") as text:
        assert type(text.buffer) is io.BufferedReader


def test_local_digests_are_cached_by_size_timestamps_and_path(monkeypatch):
    monkeypatch.setattr(input_files, "MIN_CACHEABLE_AGE_SECONDS", -1)
    path = Path(write_file("a.txt", "text")).absolute()
    [digest] = compute_content_digests(list_local_files(path), Path("cache"))
    [cache_path] = Path("cache/digests").iterdir()
    cache_key = f"4 {path.stat().st_mtime_ns} {path.stat().st_ctime_ns} {path}"
    assert json.loads(cache_path.read_text())["digests"] == {cache_key: digest}
    monkeypatch.setattr(InputFile, "compute_digest", pytest.fail)
    assert compute_content_digests(list_local_files(path), Path("cache")) == [digest]


def test_corrupt_or_unwritable_digest_cache_changes_no_digest(monkeypatch):
    monkeypatch.setattr(input_files, "MIN_CACHEABLE_AGE_SECONDS", -1)
    files = list_local_files(write_file("a.txt", "text"))
    [digest] = compute_content_digests(files, Path("cache"))
    [cache_path] = Path("cache/digests").iterdir()
    content = cache_path.read_bytes()
    for corrupt_content in (b"", content[:-9], b"\xff" * 99, b"[]", b"{}", content.replace(digest.encode(), b"0" * 32)):
        cache_path.write_bytes(corrupt_content)
        assert compute_content_digests(files, Path("cache")) == [digest]
        assert cache_path.read_bytes() == content
    # Permissions do not stop root, but a file in the place of the directory does.
    assert compute_content_digests(files, Path(write_file("unwritable", ""))) == [digest]


@pytest.mark.parametrize("pattern", ["texts", "texts/**", "texts/**/*.txt", "texts/**/**/*.txt"])
def test_recursive_listing_terminates_on_symlink_cycles(pattern):
    for name in ("texts/a/1.txt", "texts/b/2.txt", "outside/3.txt", "unrelated.txt"):
        write_file(name, name)
    targets = {"a/self": ".", "a/root": "../..", "a/to_b": "../b", "b/to_a": "../a", "linked": "../outside"}
    for name, target in targets.items():
        Path("texts", name).symlink_to(target)
    assert sorted(file.name for file in list_local_files(pattern)) == ["1.txt", "2.txt", "3.txt"]


@pytest.mark.parametrize("pattern", ["", "/**/*"])
def test_input_is_listed_hashed_and_read_on_a_memory_filesystem(vocab_file, memory_root, pattern):
    filesystem = fsspec.filesystem("memory")
    content_by_name = {
        "a.txt.gz": gzip.compress(BERT_TEXT.encode()),
        "b/compressed": lzma.compress(JSONL.encode()),
        "b/rows.parquet": serialize_parquet(MULTILINE_ROWS),
        "c.txt": BERT_TEXT.encode("utf-16"),
    }
    filesystem.pipe({f"{memory_root}/{name}": content for name, content in reversed(content_by_name.items())})

    files = list_input_files(DatasetConfig(path=memory_root + pattern), filesystem)
    assert [file.path for file in files] == [f"{memory_root}/{name}" for name in content_by_name]
    assert [file.size for file in files] == [len(content) for content in content_by_name.values()]
    assert [file.is_compressed() for file in files] == [True, True, False, False]

    digests = compute_content_digests(files, Path("cache"))
    local_copies = [Path(write_file(name, content)) for name, content in content_by_name.items()]
    assert digests == [compute_file_digest(path) for path in local_copies]

    store_directory = Path("cache/store")
    build_token_store(store_directory, files, digests, load_tokenizer(str(vocab_file)), worker_count=1)
    assert read_documents(TokenStore(store_directory)) == encode_reference_documents(vocab_file) * len(files)
