"""The sampler's determinism and dataset mixing."""

from pathlib import Path

import numpy as np
import pytest
from example_records import inspect_examples, restore_input_ids

from bertjob import BertJobConfiguration
from bertjob.data.pipeline import prepare_data
from bertjob.data.tokenizer import load_tokenizer


def test_example_depends_only_on_its_index_and_the_seed(write_job_file, corpus_file):
    Path("more.txt").write_text(corpus_file.read_text().replace("the", "a"))
    job_path = write_job_file({"data.datasets.more": "more.txt"})
    job = BertJobConfiguration(job_path).resolve_job()
    sampler = prepare_data(job, load_tokenizer(job.bert_token_file), Path("cache"), 1).samplers[0]
    assert [sampler.sample_examples(index, 1).to_record(0) for index in range(20)] == inspect_examples(job_path, 20)
    assert inspect_examples(job_path, 20) != inspect_examples(job_path, 20, "--set", "training.seed=4294967338")
    assert inspect_examples(job_path, 9, "--split=validation") == inspect_examples(
        job_path, 9, "--split=validation", "--set=training.seed=1", "--set=data.masked_lm_prob=0.4"
    )


@pytest.mark.parametrize(("weights", "expected_fraction"), [((None, None), 0.2), ((1, 3), 0.75)])
def test_datasets_mix_by_size_or_by_weight(write_job_file, token_to_id, weights, expected_fraction):
    datasets = {}
    for word, document_count, weight in zip(("river", "market"), (200, 50), weights, strict=True):
        documents = [f"{word} {index:03}.\n{word} {word}." for index in range(document_count)]
        Path(f"{word}.txt").write_text("\n\n".join(documents))
        datasets[word] = {"path": f"{word}.txt", "weight": weight}
    examples = inspect_examples(write_job_file({"data.datasets": datasets}), 2000)
    market_fraction = np.mean([restore_input_ids(example)[1] == token_to_id["market"] for example in examples])
    assert market_fraction == pytest.approx(expected_fraction, abs=0.03)
