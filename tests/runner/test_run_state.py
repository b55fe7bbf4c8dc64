"""The state in a run directory is verified before it is trusted, and a resume depends on nothing outside it."""

import random
import shutil
from pathlib import Path

import pytest
from support import (
    BERTJOB_COMMAND,
    FP32_NO_DROPOUT,
    Process,
    list_checkpoints,
    read_loss_curve,
    read_model_bytes,
    run_cli,
    run_expecting_input_error,
)
from training_runs import RUN_PATH, build_adaptation_settings, pretrain_until_step, read_run_state

MODEL_PATH = RUN_PATH / "model"


def read_tree(directory):
    """Return the bytes of each file under `directory`, except the lock files that every launch writes."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file() and path.name not in (".lock", ".owner")]
    return {path: path.read_bytes() for path in paths}


def test_early_export_into_the_model_directory_does_not_finish_the_run(write_job_file, reference_run):
    job_file = write_job_file(FP32_NO_DROPOUT)
    pretrain_until_step(job_file, 3)
    run_cli("export", RUN_PATH, "--output", MODEL_PATH)
    early_bytes = read_model_bytes(RUN_PATH)
    assert read_run_state() == "stopped"
    run_cli("pretrain", job_file)
    assert read_model_bytes(RUN_PATH) == read_model_bytes(reference_run)
    [archive_directory] = RUN_PATH.glob("model.before-*")
    assert (archive_directory / "model.safetensors").read_bytes() == early_bytes
    assert read_run_state() == "finished"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_corrupt_model_is_exported_again(write_job_file, reference_run, name, is_deleted):
    shutil.copytree(reference_run, RUN_PATH)
    expected = (MODEL_PATH / name).read_bytes()
    if is_deleted:
        (MODEL_PATH / name).unlink()
    else:
        (MODEL_PATH / name).write_bytes(expected[:-1] + bytes([expected[-1] ^ 1]))
    assert "model is missing or has changed" in run_cli("status", RUN_PATH).stdout
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT))
    assert (MODEL_PATH / name).read_bytes() == expected
    assert read_loss_curve(RUN_PATH) == read_loss_curve(reference_run)
    assert read_run_state() == "finished"


def test_finished_run_needs_no_checkpoint_and_may_have_an_edited_model_card(write_job_file, reference_run):
    shutil.copytree(reference_run, RUN_PATH)
    shutil.rmtree(RUN_PATH / "checkpoints")
    (MODEL_PATH / "README.md").write_text("An edited model card")
    assert "already finished" in run_cli("pretrain", write_job_file(FP32_NO_DROPOUT)).stderr


def test_corrupt_metrics_lines_block_neither_status_nor_a_resume(write_job_file, reference_run):
    job_file, rng = write_job_file(FP32_NO_DROPOUT), random.Random(0)
    pretrain_until_step(job_file, 4)
    lines = (RUN_PATH / "metrics.jsonl").read_bytes().splitlines()
    corrupt_lines = [
        *(b"{}", b"[1]", b"null", b"{" + b"\0" * 99, b'{"a":' * 5000, b'{"split": "train", "step": "3", "loss": 1}'),
        *(b'{"split": "train", "step": 3, "loss": NaN}', b'{"split": "train", "step": 3, "loss": "x"}'),
        *(line[: rng.randrange(1, len(line))] for line in lines),
        *(b"{" + rng.randbytes(40) for _ in range(20)),
    ]
    for line in corrupt_lines:
        lines.insert(rng.randint(0, len(lines)), line)
    (RUN_PATH / "metrics.jsonl").write_bytes(b"\n".join([*lines, b"{}", b'{"split": "tr']))
    (RUN_PATH / "job.json").write_text('{"name": ')
    assert run_cli("status", RUN_PATH, "--json").parse_json()["step"] == 4
    run_cli("pretrain", job_file)
    assert read_loss_curve(RUN_PATH) == read_loss_curve(reference_run)


def test_resume_and_finished_run_need_no_hub(write_job_file, reference_run, tmp_path):
    repository, revision = tmp_path / "hub/models--organization--model", "0" * 40
    shutil.copytree(reference_run / "model", repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    job_file = write_job_file(
        build_adaptation_settings("organization/model"), {"bert_token_file": "organization/model"}
    )
    environment = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": repository.parent}
    command = [*BERTJOB_COMMAND, "pretrain", job_file]
    Process(*command, "--stop-at-step=3", env=environment).wait_for_exit(75)
    shutil.rmtree(repository)
    assert "Resuming from" in Process(*command, env=environment).wait_for_exit()
    assert "already finished" in Process(*command, env=environment).wait_for_exit()


def test_resume_rejects_an_edited_vocabulary(write_job_file, vocab_file):
    shutil.copy(vocab_file, "vocab.txt")
    job_file = write_job_file({"bert_token_file": "vocab.txt"})
    pretrain_until_step(job_file, 2)
    assert "the tokenizer's fingerprint" in run_expecting_input_error("pretrain", job_file, "--set=do_lower_case=false")
    Path("vocab.txt").write_text(vocab_file.read_text() + "addition\n")
    assert "the tokenizer's fingerprint" in run_expecting_input_error("pretrain", job_file)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_relocated_project_resumes_a_run_that_started_from_a_checkpoint(
    write_job_file, corpus_file, vocab_file, reference_run, relocate, tmp_path, monkeypatch
):
    shutil.copytree(list_checkpoints(reference_run)[0], "project/origin")
    for path in (corpus_file, vocab_file):
        shutil.copy(path, "project")
    relative_paths = {"bert_token_file": vocab_file.name, "data.datasets.text": corpus_file.name}
    write_job_file(FP32_NO_DROPOUT, relative_paths, name="project/job.json")
    monkeypatch.chdir("project")
    pretrain_until_step("job.json", 6, "--from-checkpoint=origin")
    monkeypatch.chdir(relocate(tmp_path / "project", tmp_path / "relocated"))
    assert "step-0000006" in run_cli("pretrain", "job.json", "--from-checkpoint=origin").stderr
    assert read_model_bytes(RUN_PATH) == read_model_bytes(reference_run)


@pytest.mark.parametrize(
    "option",
    [
        "--set=data.datasets.text=empty.txt",
        "--set=bert_token_file=empty.txt",
        "--set=bert_model_config.vocab_size=7",
        "--from-checkpoint=missing",
    ],
)
def test_restart_with_invalid_input_leaves_the_previous_run_untouched(write_job_file, option):
    job_file = write_job_file()
    pretrain_until_step(job_file, 2)
    Path("empty.txt").touch()
    expected = read_tree(RUN_PATH)
    run_expecting_input_error("pretrain", job_file, "--restart", option)
    assert read_tree(RUN_PATH) == expected
    assert not any(RUN_PATH.parent.glob("test.before-*"))


def test_resume_rejects_a_file_whose_new_name_changes_its_format(write_job_file, corpus_file):
    sentences = [line for line in corpus_file.read_text().splitlines() if line]
    Path("rows.txt").write_text("review,id\n" + "".join(f'"{text}",{index}\n' for index, text in enumerate(sentences)))
    job_file = write_job_file({"data.datasets.text": {"path": "rows.txt", "layout": "line", "column": "review"}})
    pretrain_until_step(job_file, 2)
    Path("rows.txt").rename("rows.csv")
    stderr = run_expecting_input_error("pretrain", job_file, "--set=data.datasets.text.path=rows.csv")
    assert "the prepared tokens' fingerprint" in stderr
