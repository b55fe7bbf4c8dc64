"""Sentence splitting and cached tokenization, compared with transformers' tokenizer."""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
from example_records import inspect_examples, restore_input_ids
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BERT_HUB_NAME, read_metrics, run_cli
from transformers import AutoTokenizer

from bertjob.data.sentence_encoder import SentenceEncoder, split_sentences
from bertjob.data.tokenizer import load_tokenizer

EDGE_CASE_FRAGMENTS = [
    *" \t\r.!?,'\"\x00\x0b\x0c\x1c\x1f\x7f\x85\xa0\xad\u0301\u0323\u200b\u2028\u3000\ufeff\ufffd",
    *"。！《》中国語한İßΣς\u037e😀।",
    *["[MASK]", "[SEP]", "##ing", "Dr. ", "playing", "It ends. And", "x" * 60, "e.g. ", "3.14"],
]
ARBITRARY_FRAGMENTS = st.text(st.characters(codec="utf-8", exclude_characters="\n"), max_size=4)
PARAGRAPHS = st.lists(st.sampled_from(EDGE_CASE_FRAGMENTS) | ARBITRARY_FRAGMENTS, max_size=30).map("".join)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", [BERT_HUB_NAME, "google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased"]
)
def test_token_ids_match_the_reference_tokenizer(name):
    encoder = SentenceEncoder(load_tokenizer(name).definition)
    reference_tokenizer = AutoTokenizer.from_pretrained(name)

    def encode_reference(text):
        return reference_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    @settings(derandomize=True, max_examples=400, deadline=None, database=None)
    @given(PARAGRAPHS)
    def check_paragraph(paragraph):
        sentences = split_sentences(paragraph, "en")
        token_ids, sentence_ends = encoder.encode_sentences(sentences)
        assert token_ids.tolist() == encode_reference(paragraph)
        sentence_ids = [token_ids[start:end].tolist() for start, end in pairwise([0, *sentence_ends])]
        assert sentence_ids == list(map(encode_reference, sentences))

    check_paragraph()


def test_added_tokens_are_supported(vocab_file):
    transformers_tokenizer = load_tokenizer(str(vocab_file)).transformers_tokenizer
    transformers_tokenizer.add_tokens(["the river", "c++"])
    transformers_tokenizer.save_pretrained("added")
    token_ids, _ = SentenceEncoder(load_tokenizer("added").definition).encode_sentences(["by the river, c++ is"])
    assert transformers_tokenizer.convert_ids_to_tokens(token_ids.tolist()) == ["by", "the river", ",", "c++", "is"]


def test_literal_special_token_is_tokenized_as_text(write_job_file, token_to_id):
    documents = [f"The [MASK] is {index}.\nA [SEP] or [CLS] is {index}.\n\n" for index in range(30)]
    Path("literals.txt").write_text("".join(documents))
    for example in inspect_examples(write_job_file({"data.datasets.text": "literals.txt"}), 50):
        token_counts = Counter(restore_input_ids(example))
        assert [token_counts[token_to_id[token]] for token in ("[CLS]", "[SEP]", "[MASK]")] == [1, 2, 0]


def test_chinese_text_is_split_into_sentences_and_trains(write_job_file):
    sentences = ["今天天气很好。", "我们去公园吗？", "河边有很多人！", "他买了三本书。"]
    documents = [sentences[index % 4 :] + sentences * (1 + index) for index in range(12)]
    Path("zh.txt").write_text("\n\n".join(map("".join, documents)))
    run_cli("vocab", "zh.txt", "--output", "zh")
    job_path = write_job_file({"data.datasets.text": "zh.txt", "bert_token_file": "zh"})
    assert run_cli("prepare", job_path, "--json").parse_json()["sentences"] == sum(map(len, documents))
    run_cli("pretrain", job_path)
    assert read_metrics("runs/test")[-1]["step"] == 8
