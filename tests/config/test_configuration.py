"""Loading a job file: parsing, overrides, placeholders and trials."""

import pytest
from support import resolve_job_file, run_cli, run_expecting_input_error

from bertjob import BertJobConfiguration
from bertjob.config.configuration import parse_value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("True", True),
        ("false", False),
        ("None", None),
        ("null", None),
        ("1e-4", 1e-4),
        ("1e6", 1_000_000),
        ("007", 7),
        (".5", 0.5),
        ("[0.9, 0.98]", [0.9, 0.98]),
        ('"12"', "12"),
        ("a/b", "a/b"),
        ("1+1", "1+1"),
        ("__import__('os')", "__import__('os')"),
    ],
)
def test_parse_value_parses_literals_without_evaluating_code(text, expected):
    actual = parse_value(text)
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{\n"name": "x",\n"data": {,}\n}', "line 3, column 10"),
        ('{"name": "a", "name": "b"}', "duplicate key 'name'"),
        ("[]", "one JSON object"),
        ("{}", "bert_token_file: this key is required"),
    ],
)
def test_malformed_job_file_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "job.json").write_text(text)
    assert expected_message in run_expecting_input_error("pretrain", "job.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_job_file_with_byte_order_mark_is_accepted(write_job_file, encoding):
    path = write_job_file()
    expected_job = resolve_job_file(path)
    path.write_text(path.read_text(), encoding=encoding)
    assert resolve_job_file(path) == expected_job


@pytest.mark.parametrize("directory", ["/mnt/text", "/mnt/text/"])
def test_replace_path_placeholders_expands_only_leading_placeholder(write_job_file, directory):
    datasets = {"a": "placeholder/wiki", "b": {"path": "placeholder/books"}, "c": "my/placeholder/x"}
    configuration = BertJobConfiguration(
        config_file_path=write_job_file({"data.datasets": datasets, "validation.path": "placeholder/v"})
    )
    configuration.replace_path_placeholders(directory)
    expected_datasets = {"a": "/mnt/text/wiki", "b": {"path": "/mnt/text/books"}, "c": "my/placeholder/x"}
    assert configuration.config["data"]["datasets"] == expected_datasets
    assert configuration.config["validation"]["path"] == "/mnt/text/v"
    assert configuration.get_name() == "test"


def test_placeholder_defaults_to_bertjob_path_variable(write_job_file, corpus_file, monkeypatch):
    monkeypatch.setenv("BERTJOB_PATH", str(corpus_file.parent))
    job = resolve_job_file(write_job_file({"data.datasets.text": "placeholder/"}))
    assert job.data.datasets["text"].path == str(corpus_file.parent)


def test_numeric_override_of_string_key_remains_string(write_job_file, tmp_path):
    (tmp_path / "2024.10").mkdir()
    overrides = ["recipe=2018", "name=007", "data.datasets.text=2024.10", "data.datasets.text.encoding=1252"]
    job = resolve_job_file(write_job_file({"recipe": "fast"}), *overrides)
    dataset = job.data.datasets["text"]
    assert (job.recipe, job.name) == ("2018", "007")
    assert (dataset.path, dataset.encoding) == (str(tmp_path / "2024.10"), "1252")


def test_override_shadowed_by_every_phase_is_rejected(write_job_file):
    path = write_job_file({"phases": [{"share": 0.5, "learning_rate": 1e-3}, {"share": 0.5, "learning_rate": 1e-4}]})
    assert "every phase overrides it" in run_expecting_input_error("prepare", path, "--set", "training.learning_rate=1")
    assert resolve_job_file(path, "phases.1.learning_rate=0.5").phases[1].learning_rate == 0.5


def test_trials_are_reproducible_and_use_separate_run_directories(write_job_file, tmp_path):
    path = write_job_file(
        {
            "training.learning_rate": {"log_uniform": [1e-5, 1e-1]},
            "training.seed": {"choice": [1, 2]},
            "training.global_batch_size": {"uniform": [2, 9]},
        }
    )

    def sample_training_config(trial):
        configuration = BertJobConfiguration(path)
        configuration.select_trial(trial)
        return configuration.resolve_job().training

    samples = [sample_training_config(trial) for trial in range(200)]
    assert samples[3] == sample_training_config(3)
    assert 80 < sum(sample.learning_rate < 1e-3 for sample in samples) < 120
    assert {sample.seed for sample in samples} == {1, 2}
    assert {sample.global_batch_size for sample in samples} == set(range(2, 10))
    assert "--trial" in run_expecting_input_error("pretrain", path)
    run_cli("pretrain", path, "--trial", 3)
    assert resolve_job_file(tmp_path / "runs/test/trial-3/job.json").training == samples[3]
