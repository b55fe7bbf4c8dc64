"""Secrets in URLs reach neither the output nor any file."""

import json
import shutil
from pathlib import Path

import pytest
from support import run_cli, run_expecting_input_error

from bertjob.redaction import redact_secrets

SECRET = "hunter2"
URLS = [
    f"https://user:{SECRET}@example.invalid/corpus",
    f"s3://user:{SECRET}@a/{SECRET}@bucket/corpus",
    f"https://me@example.invalid:{SECRET} {SECRET}{'x' * 60}@example.invalid/corpus",
    f"https://example.invalid/corpus?sv=1&sig={SECRET}",
    f"simplecache::https://example.invalid/corpus?X-Amz-Signature={SECRET}&part=1",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://user:a@b/c@host/path.", "see https://***@host/path."),
        ("/work/https:/user:password@host/path", "/work/https:/***@host/path"),
        ("https://token@host", "https://***@host"),
        ("('https://host/a?b=1&access_token=x.y').", "('https://host/a?b=1&access_token=***')."),
        ("https://host/?url=https://other/?SIG=x&b=1", "https://host/?url=https://other/?SIG=***&b=1"),
        ("https://user:password@host/?token=a@b", "https://***@***"),
        ("hf://datasets/owner/name@main/file?author=me", None),
        ("/mnt/backup:/me@host/file and tcp://host:29500, me@example.invalid", None),
    ],
)
def test_redact_secrets_changes_only_secrets(text, expected):
    assert redact_secrets(text) == (expected or text)
    assert redact_secrets(expected or text) == (expected or text)


@pytest.mark.parametrize("url", URLS)
def test_rejected_url_is_redacted(write_job_file, url):
    job_file = write_job_file()
    placeholder_job_file = write_job_file({"data.datasets.text": "placeholder/a"}, name="placeholder.json")
    for arguments in [
        ["prepare", job_file, f"--set=data.datasets.text={url}"],
        ["prepare", job_file, f"--set=validation.path={url}"],
        ["prepare", job_file, f"--set=bert_token_file={url}"],
        ["prepare", placeholder_job_file, "--path", url],
        ["prepare", url],
        ["pretrain", job_file, f"--output-dir={url}"],
        ["evaluate", job_file, "--model", url],
        ["init", url],
    ]:
        stderr = run_expecting_input_error(*arguments)
        assert "URLs are not supported" in stderr and SECRET not in stderr
    assert SECRET not in run_expecting_input_error("prepare", job_file, f"--set=training.seed={url}")
    assert SECRET not in run_expecting_input_error("prepare", job_file, "--set", url)
    assert not Path("runs").exists()


def test_usage_error_is_redacted(write_job_file):
    stderr = run_expecting_input_error("prepare", write_job_file(), f"data.datasets.text={URLS[0]}")
    assert "https://***@example.invalid" in stderr and SECRET not in stderr


def test_run_stores_no_secret(write_job_file, corpus_file):
    datasets = {f"{URLS[3]}{suffix}": corpus_file for suffix in "ab"}
    changes = {"name": URLS[0], "bert_model_file": URLS[1], "tracking.experiment": URLS[2], "data.datasets": datasets}
    result = run_cli("pretrain", write_job_file(changes))
    [job_file] = Path("runs").glob("*/job.json")
    assert len(json.loads(job_file.read_text())["data"]["datasets"]) == 2
    assert SECRET not in result.stdout + result.stderr
    for path in Path("runs").rglob("*"):
        assert SECRET not in str(path) and (path.is_dir() or SECRET.encode() not in path.read_bytes())


def test_report_redacts_a_stored_secret(reference_run):
    shutil.copytree(reference_run, "other")
    content = json.loads(Path("other/job.json").read_text())
    Path("other/job.json").write_text(json.dumps(content | {"bert_model_file": str(Path(URLS[1]).absolute())}))
    run_cli("report", reference_run, "other")
    html = Path("report.html").read_text()
    assert "s3:/***@bucket/corpus" in html and SECRET not in html
