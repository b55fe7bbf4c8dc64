"""`run.json`: its stored names, its format version, and the handling of a corrupt file."""

import json

import pytest
from support import run_cli, run_expecting_input_error
from training_runs import RUN_PATH, list_checkpoint_steps, pretrain_until_step, read_run_record

from bertjob.run_directory import FORMAT_VERSION

RUN_FILE = RUN_PATH / "run.json"


def truncate_json(content):
    return json.dumps(content)[:50]


def wrap_in_list(content):
    return json.dumps([content])


def replace_field(**changes):
    """Return a function that serializes the content of `run.json` with `changes`."""
    return lambda content: json.dumps(content | changes)


def test_run_json_has_the_stored_keys(write_job_file, monkeypatch):
    job_file = write_job_file()
    pretrain_until_step(job_file, 2)
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "3")
    pretrain_until_step(job_file, 3, "--restart", "--from-checkpoint", RUN_PATH)  # which sets every key
    record = read_run_record()
    assert sorted(record) == [
        *("batch_per_rank", "created_version", "ended", "error", "global_batch_size", "identity"),
        *("launch", "moved_origin", "origin", "relative_origin", "saved_step", "version"),
    ]
    launch = record["launch"]
    assert sorted(launch) == ["agents", "began", "requeues", "started", "submissions"]
    assert (launch["agents"], launch["submissions"], launch["requeues"]) == ([], ["17"], 3)
    assert (record["version"], record["ended"], record["error"], record["saved_step"]) == (2, 75, None, 3)
    [archive_directory] = RUN_PATH.parent.absolute().glob("test.before-*")
    assert (record["origin"], record["moved_origin"]) == (str(RUN_PATH.absolute()), str(archive_directory))


def test_run_json_stores_the_error_of_only_the_latest_launch(write_job_file):
    job_file = write_job_file()
    pretrain_until_step(job_file, 2)
    run_expecting_input_error("pretrain", job_file, "--set=training.seed=1")
    record = read_run_record()
    assert sorted(record["error"]) == ["message", "rank", "time"]
    assert record["ended"] == 2
    assert "holds a different run" in record["error"]["message"]
    run_cli("pretrain", job_file)
    record = read_run_record()
    assert (record["ended"], record["error"]) == (None, None)


def test_newer_format_version_is_rejected_with_a_request_to_upgrade(write_job_file):
    newer_version = FORMAT_VERSION + 1
    content = json.dumps({"version": newer_version, "launch": "a newer format may change any type"})
    RUN_PATH.mkdir(parents=True)
    RUN_FILE.write_text(content)
    expected = f"{RUN_PATH} has format version {newer_version}, from a newer bertjob; upgrade bertjob"
    assert expected in run_expecting_input_error("pretrain", write_job_file())
    assert expected in run_expecting_input_error("status", RUN_PATH)
    assert RUN_FILE.read_text() == content


@pytest.mark.parametrize(
    "corrupt_content",
    [
        truncate_json,
        wrap_in_list,
        pytest.param(replace_field(saved_step=[2]), id="list_as_saved_step"),
        pytest.param(replace_field(version="one"), id="string_as_version"),
        pytest.param(replace_field(launch={"agents": 7}), id="integer_as_agents"),
    ],
)
def test_corrupt_run_json_is_an_input_error_and_deleting_it_allows_a_resume(write_job_file, corrupt_content):
    job_file = write_job_file()
    pretrain_until_step(job_file, 2)
    RUN_FILE.write_text(corrupt_content(read_run_record()))
    expected = f"{RUN_FILE} is corrupt. Delete it"
    assert expected in run_expecting_input_error("pretrain", job_file)
    assert expected in run_expecting_input_error("status", RUN_PATH)
    RUN_FILE.unlink()
    assert "Resuming from" in pretrain_until_step(job_file, 3).stderr
    assert list_checkpoint_steps() == [2, 3]
