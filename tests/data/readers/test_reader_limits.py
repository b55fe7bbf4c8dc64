"""Input that exceeds a limit is rejected, and input below it takes linear work."""

import gzip
import json
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_corpus import read_text_documents, write_file
from support import run_expecting_input_error

from bertjob.data.readers import csv_dialect, decompression, json_tables


@pytest.fixture
def run_prepare(write_job_file):
    """A function that prepares the file at a path, and returns the message with which it is rejected."""
    return lambda path: run_expecting_input_error("prepare", write_job_file({"data.datasets.text": path}))


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [("a.txt", b"", b"\n"), ("a.txt", b"", b"a\r"), ("a.csv", b'text\n"', b"\n"), ("a.json", b"[", b"\n")],
)
def test_compressed_file_of_short_lines_is_rejected(run_prepare, monkeypatch, name, start, line):
    monkeypatch.setattr(decompression, "LINE_ALLOWANCE", 100_000)
    assert "limit of 16 lines" in run_prepare(write_file(f"{name}.gz", gzip.compress(start + line * 1_000_000)))


def test_compressed_file_of_long_lines_is_rejected(run_prepare, monkeypatch):
    monkeypatch.setattr(decompression, "BYTE_ALLOWANCE", 1 << 20)
    assert "limit of 500 bytes" in run_prepare(write_file("a.xz", lzma.compress(b" " * (4 << 20))))


def test_parquet_file_of_only_nulls_is_rejected(run_prepare):
    pq.write_table(pa.table({"text": pa.nulls(3_000_000, pa.string())}), "a.parquet")
    assert "limit of 16 lines or rows" in run_prepare("a.parquet")


def test_endless_csv_record_is_rejected(run_prepare, monkeypatch):
    monkeypatch.setattr(csv_dialect, "MAX_MULTILINE_RECORD_LENGTH", 1000)
    monkeypatch.setattr(csv_dialect, "MAX_FIELD_COUNT", 1000)
    assert "line 2: not valid CSV: a quote is not" in run_prepare(write_file("a.csv", 'id,text\n1,"' + "a\n" * 999))
    assert "line 2: the row has more than" in run_prepare(write_file("b.csv", "id,text\n1,a" + "," * 2000))


@pytest.mark.parametrize(("name", "start"), [("a.json", "["), ("a.jsonl", "")])
def test_deeply_nested_json_is_rejected_in_little_memory(run_prepare, name, start):
    path = write_file(name, start + '{"text": "a", "b": ' + "[" * 1_000_000)
    assert "nested too deeply" in run_prepare(path)
    tracemalloc.start()
    run_prepare(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 100 << 20


def test_long_json_string_is_scanned_a_constant_number_of_times(monkeypatch):
    scanned_lengths = []

    def decode_and_count(buffer, position):
        scanned_lengths.append(len(buffer) - position)
        return json.JSONDecoder().raw_decode(buffer, position)

    monkeypatch.setattr(json_tables.DECODER, "raw_decode", decode_and_count)
    text = "word " * 1_000_000 + "end"
    assert read_text_documents(write_file("a.json", json.dumps([text]))) == [[text]]
    assert sum(scanned_lengths) < 4 * len(text)
