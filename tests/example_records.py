"""Helpers for tests of examples: corpora in which every token is unique, and the records that `inspect` prints."""

from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support import run_cli

from bertjob.data.tokenizer import SPECIAL_TOKENS

# The vocabulary of a numbered corpus.
CLS_ID, SEP_ID, MASK_ID = 2, 3, 4
FIRST_WORD_ID = 5
VOCAB_SIZE = 70_000

_rng = np.random.default_rng(0)
CORPUS_SHAPES = {  # the sentence lengths of each document
    "typical": [_rng.integers(4, 30, _rng.integers(10, 60)).tolist() for _ in range(40)],
    "one long document": [_rng.integers(4, 30, 4000).tolist()],
    "one sentence each": [[length] for length in _rng.integers(5, 20, 2000).tolist()],
    "one long line": [[30_000]],
    "four documents": [[9] * 30] * 4,
    "many single words": [[1]] * 300 + [[8, 8]] * 700,
}


class NumberedCorpus(NamedTuple):
    """A corpus whose token ids increase by one from each word to the next."""

    job_path: Path
    document_index_by_id: dict[int, int]
    sentence_start_ids: set[int]


def write_numbered_corpus(write_job_file, shape, overrides=None):
    """Write a corpus with the sentence lengths in `shape`, its vocabulary, and a job with `overrides`."""
    words = [f"w{token_id}" for token_id in range(FIRST_WORD_ID, VOCAB_SIZE)]
    Path("words.txt").write_text("\n".join([*SPECIAL_TOKENS, *words]))
    token_ids = count(FIRST_WORD_ID)
    document_texts, document_index_by_id, sentence_start_ids = [], {}, set()
    for document_index, sentence_lengths in enumerate(shape):
        sentences = [[next(token_ids) for _ in range(length)] for length in sentence_lengths]
        lines = [" ".join(f"w{token_id}" for token_id in sentence) + "\n" for sentence in sentences]
        document_texts.append("".join(lines))
        document_index_by_id |= {token_id: document_index for sentence in sentences for token_id in sentence}
        sentence_start_ids |= {sentence[0] for sentence in sentences}
    Path("numbered.txt").write_text("\n".join(document_texts))
    settings = {
        "bert_token_file": "words.txt",
        "data.max_seq_length": 64,
        "data.datasets.text": {"path": "numbered.txt", "layout": "blank_lines"},
        "validation.examples": 500,
    }
    return NumberedCorpus(write_job_file(settings, overrides or {}), document_index_by_id, sentence_start_ids)


def inspect_examples(job_path, example_count, *options):
    """Return the records of the first `example_count` examples of the job at `job_path`."""
    return run_cli("inspect", job_path, "--examples", example_count, "--json", *options).parse_json_lines()


def restore_input_ids(example):
    """Return the token ids of the record `example` before masking."""
    pairs = zip(example["input_ids"], example["labels"], strict=True)
    return [token_id if label < 0 else label for token_id, label in pairs]


def split_segments(example):
    """Return the token ids between the special tokens of `example`, which is from a numbered corpus."""
    token_ids = restore_input_ids(example)
    assert token_ids[0] == CLS_ID and token_ids[-1] == SEP_ID
    return [list(group) for is_separator, group in groupby(token_ids[1:], SEP_ID.__eq__) if not is_separator]


def collect_word_ids(examples):
    """Return the set of token ids in the segments of `examples`."""
    return {token_id for example in examples for segment in split_segments(example) for token_id in segment}
