"""Messages for output that cannot be written."""

import errno
import os
from pathlib import Path

import pytest
from safetensors import SafetensorError
from support import run_expecting_input_error


@pytest.mark.parametrize("error_number", [errno.EROFS, errno.EACCES])
def test_unwritable_output_is_an_input_error(write_job_file, reference_run, corpus_file, monkeypatch, error_number):
    make_directory = os.mkdir

    def fail_in_output_directory(path, *arguments, **keywords):
        if "read-only" in Path(path).parts:
            raise OSError(error_number, os.strerror(error_number), str(path))
        make_directory(path, *arguments, **keywords)

    job_file = write_job_file()
    monkeypatch.setattr(os, "mkdir", fail_in_output_directory)
    for arguments in [
        ["pretrain", job_file, "--output-dir"],
        ["prepare", job_file, "--cache-dir"],
        ["doctor", "--output-dir"],
        ["export", reference_run, "--output"],
        ["report", reference_run, "--output"],
        ["vocab", corpus_file, "--output"],
    ]:
        stderr = run_expecting_input_error(*arguments, "read-only/output")
        assert "read-only" in stderr and os.strerror(error_number) in stderr and "pass a writable" in stderr


def test_write_error_of_a_rust_library_is_an_input_error(reference_run, monkeypatch):
    def fail_to_save(*arguments, **keywords):
        raise SafetensorError("Error while serializing: I/O error: Read-only file system (os error 30)")

    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", fail_to_save)
    assert "pass a writable" in run_expecting_input_error("export", reference_run, "--output=model")
