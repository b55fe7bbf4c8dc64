"""Loading a tokenizer from a `vocab.txt`."""

from pathlib import Path

import pytest
from support import run_expecting_input_error
from transformers import AutoTokenizer

from bertjob.data.tokenizer import SPECIAL_TOKENS, load_tokenizer


@pytest.mark.parametrize(
    ("vocabulary", "expected_tokens"),
    [(["cafe"], ["cafe"]), (["cafe", "Café"], ["Café"]), (["cafe", "café"], ["café"])],
)
def test_casing_and_accents_are_inferred_from_the_vocabulary(vocabulary, expected_tokens):
    Path("vocab.txt").write_bytes("\r\n".join([*vocabulary, *SPECIAL_TOKENS, "[unused0]", ""]).encode("utf-8-sig"))
    load_tokenizer("vocab.txt").save_pretrained(Path("saved"))
    assert AutoTokenizer.from_pretrained("saved").tokenize("Café") == expected_tokens


def test_invalid_vocab_file_reports_every_error(write_job_file):
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\nb\na\n")
    message = run_expecting_input_error("prepare", write_job_file({"bert_token_file": "vocab.txt"}))
    assert "[MASK] is missing" in message and "line 7 repeats 'a' from line 5" in message
