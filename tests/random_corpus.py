"""Helpers for tests of splits: corpora of random words, each of which is one token."""

import random
from itertools import groupby
from pathlib import Path

from example_records import FIRST_WORD_ID, inspect_examples, restore_input_ids
from support import resolve_job_file, run_cli

from bertjob.data.pipeline import prepare_corpus
from bertjob.data.tokenizer import SPECIAL_TOKENS, load_job_tokenizer

WORD_IDS = range(FIRST_WORD_ID, 3000)


class RandomText(random.Random):
    """Generates sentences, which are lists of token ids, and documents, which are lists of sentences."""

    def make_sentence(self, min_length=8, max_length=24):
        return self.choices(WORD_IDS, k=self.randint(min_length, max_length))

    def make_documents(self, count, min_length=3, max_length=6):
        return [[self.make_sentence() for _ in range(self.randint(min_length, max_length))] for _ in range(count)]


def write_documents(path, documents, layout="blank_lines"):
    """Write `documents` to `path`, and return the options of a dataset that reads it with `layout`."""
    Path(path).parent.mkdir(exist_ok=True)
    lines = [[" ".join(f"w{token_id}" for token_id in sentence) for sentence in document] for document in documents]
    Path(path).write_text("\n\n".join(map("\n".join, lines)) + "\n")
    return {"path": path, "layout": layout}


def write_random_job(write_job_file, datasets, overrides=None):
    """Write a job for `datasets`, with `overrides`, and the vocabulary of `WORD_IDS`. Return the job's path."""
    Path("words.txt").write_text("\n".join([*SPECIAL_TOKENS, *(f"w{token_id}" for token_id in WORD_IDS)]))
    settings = {"bert_token_file": "words.txt", "data.datasets": datasets, "validation.examples": 2000}
    return write_job_file(settings, overrides or {})


def prepare_report(job_path):
    """Return the health report of the job at `job_path`."""
    return run_cli("prepare", job_path, "--json").parse_json()


def prepare_job_corpus(job_path):
    """Run `prepare` for the job at `job_path`, and return the corpus in its cache."""
    prepare_report(job_path)
    job = resolve_job_file(job_path)
    return prepare_corpus(job, load_job_tokenizer(job), Path("runs/prepared"), 1)


def read_spans(splits):
    """Return the token ids of each span of `splits`, as tuples."""
    return [tuple(split.store.tokens[start:end].tolist()) for split in splits for start, end in split.spans[:2].T]


def inspect_segments(job_path, example_count, split):
    """Return the runs of words between special tokens, in the first `example_count` examples of `split`."""
    return [
        tuple(group)
        for example in inspect_examples(job_path, example_count, "--split", split)
        for is_word, group in groupby(restore_input_ids(example), FIRST_WORD_ID.__le__)
        if is_word
    ]


def join_sentences(document):
    """Return the token ids of `document`, as a tuple."""
    return tuple(token_id for sentence in document for token_id in sentence)


def collect_ngrams(sequences, length):
    """Return the set of runs of `length` ids in `sequences`."""
    return {sequence[start : start + length] for sequence in sequences for start in range(len(sequence) - length + 1)}
