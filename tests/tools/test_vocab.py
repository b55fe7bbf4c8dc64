"""`bertjob vocab`."""

from pathlib import Path

import pytest
from make_corpus import as_bert_text
from support import DOCUMENTS, run_cli, run_expecting_input_error
from transformers import AutoTokenizer


@pytest.mark.parametrize(("options", "expected_token"), [([], "monday"), (["--cased"], "Monday")])
def test_vocab_trains_a_tokenizer_that_covers_the_corpus(corpus_file, options, expected_token):
    run_cli("vocab", corpus_file, "--output", "new", "--size", 500, *options)
    tokenizer = AutoTokenizer.from_pretrained("new")
    assert len(tokenizer) == 500 and tokenizer.tokenize("Monday") == [expected_token]
    assert tokenizer.unk_token not in tokenizer.tokenize(as_bert_text(DOCUMENTS))
    assert "already exists" in run_expecting_input_error("vocab", corpus_file, "--output", "new")


def test_vocab_extend_adds_the_words_that_save_the_most_tokens(vocab_file, token_to_id):
    Path("new.txt").write_text("Photosynthesis " * 20 + "xy " * 50 + "enzymes " * 3 + "the " * 99)
    run_cli("vocab", "new.txt", "--output", "extended", "--extend", vocab_file, "--size", 2)
    added_token_to_id = {"photosynthesis": len(token_to_id), "xy": len(token_to_id) + 1}
    assert AutoTokenizer.from_pretrained("extended").get_vocab() == token_to_id | added_token_to_id
