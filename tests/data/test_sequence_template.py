"""Datasets, masking, the sampler and the health report follow the tokenizer's template, whatever its lengths."""

from itertools import groupby
from pathlib import Path

import pytest
import shards
from example_records import CORPUS_SHAPES, FIRST_WORD_ID, restore_input_ids, write_numbered_corpus

from bertjob import BertJobConfiguration
from bertjob.data.pipeline import prepare_data
from bertjob.data.sampler import sample_training_tokens
from bertjob.data.tokenizer import SequenceTemplate, load_tokenizer

# The ids are those of a numbered corpus's special tokens, and neither template starts with its [CLS].
TEMPLATES = {
    "roberta": SequenceTemplate(prefix=(0,), separator=(1, 1), suffix=(1,)),
    "two tokens each": SequenceTemplate(prefix=(3, 0), separator=(1, 2), suffix=(2, 0)),
}
for_each_template = pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)


def prepare_data_with_template(job_path, template):
    job = BertJobConfiguration(job_path).resolve_job()
    tokenizer = load_tokenizer(job.bert_token_file)
    tokenizer.template = template
    return prepare_data(job, tokenizer, Path("cache"), 1)


def sample_records(data, example_count):
    examples = data.samplers[0].sample_examples(0, example_count)
    return [examples.to_record(index) for index in range(example_count)]


def split_word_runs(token_ids):
    return [list(group) for is_word, group in groupby(token_ids, FIRST_WORD_ID.__le__) if is_word]


@for_each_template
@pytest.mark.parametrize("strategy", ["token", "span"])
def test_sentence_pairs_follow_the_template(write_job_file, template, strategy):
    corpus = write_numbered_corpus(write_job_file, CORPUS_SHAPES["typical"], {"data.masking": strategy})
    records = sample_records(prepare_data_with_template(corpus.job_path, template), 500)
    assert max(len(record["input_ids"]) for record in records) == 64
    for record in records:
        token_ids = restore_input_ids(record)
        first, second = split_word_runs(token_ids)
        first_segment, second_segment = [*template.prefix, *first, *template.separator], [*second, *template.suffix]
        assert token_ids == first_segment + second_segment
        assert record["token_type_ids"] == [0] * len(first_segment) + [1] * len(second_segment)
        for segment in (first, second):
            assert segment == list(range(segment[0], segment[-1] + 1))
            assert segment[0] in corpus.sentence_start_ids
        assert record["next_sentence_label"] or second[0] == first[-1] + 1
        target_ids = [label for label in record["labels"] if label >= 0]
        assert min(target_ids) >= FIRST_WORD_ID
        assert len(target_ids) == max(round(0.15 * (len(first) + len(second))), 1)


@for_each_template
def test_concatenated_examples_follow_the_template(write_job_file, template):
    overrides = {"data.next_sentence": False, "data.masked_lm_prob": 0.5}
    corpus = write_numbered_corpus(write_job_file, CORPUS_SHAPES["one sentence each"], overrides)
    data = prepare_data_with_template(corpus.job_path, template)
    assert data.samplers[0].max_target_count == (64 - len(template.prefix) - len(template.suffix)) // 2
    epoch_word_ids = set()
    for record in sample_records(data, data.samplers[0].dataset_sizes[0]):
        token_ids = restore_input_ids(record)
        first_document, *other_documents = split_word_runs(token_ids)
        content = first_document + [
            token_id for document in other_documents for token_id in (template.suffix[-1], *document)
        ]
        assert token_ids == [*template.prefix, *content, *template.suffix]
        assert len(token_ids) in (63, 64)
        assert min(label for label in record["labels"] if label >= 0) >= FIRST_WORD_ID
        epoch_word_ids |= {token_id for token_id in content if token_id >= FIRST_WORD_ID}
    assert len(epoch_word_ids) == data.health["datasets"]["text"]["tokens"]
    assert epoch_word_ids <= set(sample_training_tokens(data.corpus, 1_000_000).tolist())


def test_pretokenized_pairs_are_truncated_to_fit_a_two_token_separator(write_job_file, token_to_id):
    cls_id, sep_id, the_id, river_id = (token_to_id[token] for token in ("[CLS]", "[SEP]", "the", "river"))
    pairs = [(["the"] * 10 + list(f"{index:02}"), ["river"] * 3, index % 2) for index in range(60)]
    shards.write_azureml("shard", pairs)
    job_path = write_job_file({"data.datasets.text": "shard", "data.max_seq_length": 12})
    data = prepare_data_with_template(job_path, SequenceTemplate((cls_id,), (sep_id, sep_id), (sep_id,)))
    for record in sample_records(data, 50):
        assert restore_input_ids(record) == [cls_id, *[the_id] * 5, sep_id, sep_id, *[river_id] * 3, sep_id]
    assert "text has examples of up to 19 tokens, which max_seq_length truncates to 12" in data.health["notes"]
