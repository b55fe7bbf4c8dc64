"""MLM masking: the probabilities of the BERT paper, and whole-word and span units."""

import re
from collections import Counter
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pytest
from example_records import (
    CORPUS_SHAPES,
    FIRST_WORD_ID,
    MASK_ID,
    collect_word_ids,
    inspect_examples,
    restore_input_ids,
    split_segments,
    write_numbered_corpus,
)
from multilingual_text import SENTENCES, write_corpus
from support import run_cli

from bertjob.data.tokenizer import SPECIAL_TOKENS


def count_maskable_tokens(pair_examples):
    return sum(len(example["labels"]) - 3 for example in pair_examples)


def classify_replacement(token_id, label):
    if token_id == MASK_ID:
        return "mask"
    if token_id == label:
        return "unchanged"
    return "random" if token_id >= FIRST_WORD_ID else "special"


def test_examples_are_full_shuffled_and_masked_as_in_the_bert_paper(write_job_file):
    corpus = write_numbered_corpus(write_job_file, CORPUS_SHAPES["typical"])
    token_count = len(corpus.document_index_by_id)
    examples = inspect_examples(corpus.job_path, 4 * token_count // 61)
    assert np.mean([len(example["input_ids"]) for example in examples]) > 0.9 * 64
    assert len(collect_word_ids(examples)) > 0.9 * token_count
    assert all(segment[0] in corpus.sentence_start_ids for example in examples for segment in split_segments(example))
    first_ids = [restore_input_ids(example)[1] for example in examples]
    assert abs(np.corrcoef(first_ids[:-1], first_ids[1:])[0, 1]) < 0.1
    assert len({tuple(example["labels"]) for example in examples}) == len(examples)

    targets = [
        (token_id, label)
        for example in examples
        for token_id, label in zip(example["input_ids"], example["labels"], strict=True)
        if label >= 0
    ]
    assert len(targets) / count_maskable_tokens(examples) == pytest.approx(0.15, abs=0.005)
    assert min(label for _, label in targets) >= FIRST_WORD_ID
    replacement_counts = Counter(classify_replacement(token_id, label) for token_id, label in targets)
    fractions = {replacement: count / len(targets) for replacement, count in replacement_counts.items()}
    assert fractions == pytest.approx({"mask": 0.8, "unchanged": 0.1, "random": 0.1}, abs=0.012)


@pytest.mark.parametrize("strategy", ["whole_word", "span"])
def test_subwords_of_a_word_are_masked_together(write_job_file, token_to_id, strategy):
    continuation_ids = {token_id for token, token_id in token_to_id.items() if token.startswith("##")}
    examples = inspect_examples(write_job_file({"data.masking": strategy, "data.max_seq_length": 128}), 400)
    span_lengths = []
    for example in examples:
        token_ids = restore_input_ids(example)
        is_target = [label >= 0 for label in example["labels"]]
        for position in range(2, len(token_ids)):
            if token_ids[position] in continuation_ids and token_ids[position - 1] != token_to_id["[SEP]"]:
                assert is_target[position] == is_target[position - 1]
        span_lengths += [len(list(group)) for is_masked, group in groupby(is_target) if is_masked]
    assert sum(span_lengths) / count_maskable_tokens(examples) == pytest.approx(0.15, abs=0.02)
    assert (np.mean(span_lengths) > 3) == (strategy == "span")


@pytest.mark.parametrize("strategy", ["whole_word", "span"])
@pytest.mark.parametrize("language", ["chinese", "japanese", "thai"])
def test_words_without_spaces_are_masked_whole(write_job_file, language, strategy):
    sentences = SENTENCES[language]
    characters = sorted(set("".join(sentences)) - {"|"})
    tokens = [*SPECIAL_TOKENS, *characters, *(f"##{character}" for character in characters)]
    Path("characters.txt").write_text("\n".join(tokens))
    settings = {"bert_token_file": "characters.txt", "data.masking": strategy, "data.max_seq_length": 128}
    job_path = write_job_file(settings, {"data.datasets.text": write_corpus(sentences)})
    patterns = {sentence.replace("|", ""): sentence.split("|") for sentence in sentences}
    partly_masked_count = 0
    for example in inspect_examples(job_path, 100):
        text = "".join(tokens[token_id][-1] for token_id in restore_input_ids(example))  # one character per token
        for match in re.finditer("|".join(patterns), text):
            is_target = iter(label >= 0 for label in example["labels"][match.start() : match.end()])
            words = [set(islice(is_target, len(word))) for word in patterns[match[0]]]
            assert all(len(word) == 1 for word in words), match[0]
            partly_masked_count += {True} in words and {False} in words
    assert partly_masked_count > 50


@pytest.mark.parametrize("strategy", ["token", "whole_word", "span"])
def test_unknown_token_is_never_a_target(write_job_file, token_to_id, strategy):
    documents = [f"the ж river {index} ж." if index % 2 else "ж " * (200 + index) for index in range(40)]
    Path("unknown.txt").write_text("\n\n".join(documents))
    settings = {"data.masking": strategy, "data.max_unknown_rate": 1, "data.next_sentence": False}
    job_path = write_job_file(settings, {"data.datasets.text": "unknown.txt", "training.global_batch_size": 1})
    labels = [set(example["labels"]) - {-100} for example in inspect_examples(job_path, 100)]
    assert set() in labels and any(labels)
    assert not set().union(*labels) & {token_to_id[token] for token in SPECIAL_TOKENS}
    run_cli("pretrain", job_path)
