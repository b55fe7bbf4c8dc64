"""Fixtures shared by all tests."""

import json
import os
import re
import shutil
import string
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel, and their models are tiny

import pytest
import shards
from make_corpus import as_bert_text
from support import DOCUMENTS, FP32_NO_DROPOUT, Process, run_cli, write_job


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Run each test in a temporary working directory, and kill its subprocesses afterward."""
    monkeypatch.chdir(tmp_path)
    previous_process_count = len(Process.instances)
    yield
    for process in Process.instances[previous_process_count:]:
        process.kill()


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    """A text file that contains `DOCUMENTS`."""
    path = tmp_path_factory.mktemp("corpus") / "chronicles.txt"
    path.write_text(as_bert_text(DOCUMENTS))
    return path


@pytest.fixture(scope="session")
def vocab_file(tmp_path_factory):
    """A `vocab.txt` for `DOCUMENTS`. Its special token ids differ from Google's, to expose hard-coded ids."""
    words = sorted(set(re.findall(r"\b[a-z]{2,}\b", as_bert_text(DOCUMENTS))))
    characters = [prefix + character for character in string.ascii_lowercase + string.digits for prefix in ("", "##")]
    path = tmp_path_factory.mktemp("vocabulary") / "vocab.txt"
    tokens = [*string.punctuation, "[MASK]", "[SEP]", *characters, "[PAD]", *words, "[CLS]", "[UNK]"]
    path.write_text("\n".join(tokens) + "\n")
    return path


@pytest.fixture(scope="session")
def token_to_id(vocab_file):
    """The id of each token in `vocab_file`."""
    return {token: token_id for token_id, token in enumerate(vocab_file.read_text().split())}


@pytest.fixture
def write_job_file(tmp_path, corpus_file, vocab_file):
    """A function that writes the test job, with dicts of changes by dotted key, and returns the file's path."""

    def write_modified_job(*change_sets, name="job.json"):
        changes = {key: value for change_set in change_sets for key, value in change_set.items()}
        return write_job(tmp_path / name, corpus_file, vocab_file, changes)

    return write_modified_job


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory, corpus_file, vocab_file):
    """The run directory of `write_job_file(FP32_NO_DROPOUT)`, trained to completion in one CPU process."""
    directory = tmp_path_factory.mktemp("reference")
    job_file = write_job(directory / "job.json", corpus_file, vocab_file, FP32_NO_DROPOUT)
    run_cli("pretrain", job_file, "--output-dir", directory / "run", "--device=cpu")
    return directory / "run"


@pytest.fixture
def azureml_job(token_to_id, vocab_file):
    """Write `bert.json`, with exactly AzureML-BERT's keys, and its shards. Return each pair's label by input ids."""
    pairs = shards.make_pairs(token_to_id, 130)
    pairs_by_shard = {"train/0.bin": pairs[:60], "train/1.bin": pairs[60:120], "held_out/0.bin": pairs[120:]}
    for shard_path, shard_pairs in pairs_by_shard.items():
        Path(shard_path).parent.mkdir(exist_ok=True)
        shards.write_azureml(shard_path, shard_pairs)
    shutil.copytree(vocab_file.parent, "vocab")
    content = {
        "name": "bing-bert-small",
        "bert_token_file": "bert-base-uncased",
        "bert_model_file": "bert-base-uncased",
        "bert_model_config": {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 64,
            "hidden_act": "gelu",
            "hidden_dropout_prob": 0.1,
            "attention_probs_dropout_prob": 0.1,
            "max_position_embeddings": 512,
            "type_vocab_size": 2,
            "vocab_size_or_config_json_file": 119547,
            "initializer_range": 0.02,
        },
        "data": {"datasets": {"wiki_pretrain_dataset": "placeholder/512/wiki_pretrain"}},
        "training": {
            "warmup_proportion": 0.1,
            "learning_rate": 4e-4,
            "decay_rate": 0.9,
            "decay_step": 5,
            "total_training_steps": 20,
            "num_epochs": 250,
            "num_workers": 0,
        },
        "validation": {"path": "placeholder/validation_512_only"},
    }
    Path("bert.json").write_text(json.dumps(content))
    return {
        tuple(token_to_id[token] for token in ["[CLS]", *first_segment, "[SEP]", *second_segment, "[SEP]"]): label
        for first_segment, second_segment, label in pairs
    }
