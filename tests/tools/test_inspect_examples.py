"""`bertjob inspect`."""

from support import run_cli


def test_inspect_prints_decoded_examples_with_labels(write_job_file):
    output = run_cli("inspect", write_job_file(), "--examples", 2).stdout
    assert "Example 1: " in output and "[MASK]{" in output
