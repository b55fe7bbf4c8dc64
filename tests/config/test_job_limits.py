"""Limits on the size of a job file and of `--set`."""

import json
import tracemalloc
from pathlib import Path

import pytest
from support import run_expecting_input_error

OVERSIZED_VALUES = {
    "lists": ("[" * 200_000 + "]" * 200_000, "nested more than 32 levels"),
    "objects": ('{"a":' * 900 + "1" + "}" * 900, "nested more than 32 levels"),
    "long key": (json.dumps({"k" * 200_000: dict.fromkeys(map(str, range(20_000)), 0)}), "key of more than 1,000"),
    "long string": (json.dumps("x" * 400_000), "string of 400,000 characters"),
    "many values": (json.dumps([[]] * 130_000), "more than 100,000 values"),
    "many errors": (json.dumps({"k" * 900: dict.fromkeys(map(str, range(9000)), 0)}), "further errors are omitted"),
}


@pytest.mark.parametrize("case", OVERSIZED_VALUES)
@pytest.mark.parametrize("is_override", [False, True])
def test_oversized_json_is_rejected_in_little_memory(write_job_file, case, is_override):
    text, expected_message = OVERSIZED_VALUES[case]
    path = write_job_file({"data.datasets": "VALUE"})
    run_expecting_input_error("prepare", path)  # so that imports are not traced
    if not is_override:
        Path(path).write_text(path.read_text().replace('"VALUE"', text))
    tracemalloc.start()
    try:
        stderr = run_expecting_input_error("prepare", path, *([f"--set=data.datasets={text}"] if is_override else []))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert expected_message in stderr
    assert peak_bytes < 100e6 and len(stderr) < 100_000


def test_deeply_nested_override_key_is_rejected(write_job_file):
    assert "nested more than" in run_expecting_input_error("prepare", write_job_file(), f"--set={'a.' * 50_000}a=1")
