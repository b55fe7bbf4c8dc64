"""The tokenizers that `init` and `vocab` train or choose cover their corpus and keep its words apart."""

import json
import random
import re
import unicodedata
from pathlib import Path

import pytest
from multilingual_text import SENTENCES, write_corpus
from support import BERT_HUB_NAME, run_cli, run_expecting_input_error
from tokenizers import Tokenizer
from transformers import AutoTokenizer, pipeline

from bertjob.data.tokenizer import load_tokenizer

ALPHABETS = [  # letters, and marks that may follow them
    ("aeoncß", "\u0301\u0300\u0303\u0323\u0327"),
    ("иеіг", "\u0306\u0308"),
    ("αεο", "\u0301"),
    ("कखफलम", "ािुूे्ं़"),
    ("কখগ", "ুূ্"),
    ("கசப", "்ீ"),
    ("กขคม", "ิีุู่้"),
    ("ကခဂ", "ို်"),
    ("ཀཁག", "ིུ"),
    ("かきはカハ", "\u3099\u309a"),
    ("كتبا", "\u064e\u064f\u0654\u200c"),
    ("שבל", "\u05b8\u05bc"),
    ("කරය", "\u0dca\u200d"),
    ("가각간나", ""),
    ("山川水火", ""),
]


def read_tokenizer_name(job_path="job.json"):
    return json.loads(Path(job_path).read_text())["bert_token_file"]


@pytest.mark.parametrize("seed", range(4))
def test_distinct_words_get_distinct_ids(seed):
    rng = random.Random(seed)
    words = set()
    for letters, marks in rng.sample(ALPHABETS, rng.randint(7, len(ALPHABETS))):
        for _ in range(60):
            clusters = [rng.choice(letters) + rng.choice(["", *marks]) for _ in range(rng.randint(1, 3))]
            words.add(unicodedata.normalize("NFC" if seed % 2 else "NFD", "".join(clusters)))
    Path("words.txt").write_text(" ".join(sorted(words)))
    run_cli("vocab", "words.txt", "--output", "new", *rng.choice([[], ["--cased"]]))
    tokenizer = AutoTokenizer.from_pretrained("new")
    encodings = {tuple(tokenizer.encode(word)) for word in words}
    assert len(encodings) == len(words)
    assert not any(tokenizer.unk_token_id in token_ids for token_ids in encodings)


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("hindi", ["फूल", "फल"]),
        ("japanese", ["かぎ", "かき"]),
        ("thai", ["ข้าว", "ข่าว", "ขาว"]),
        ("french", ["pêche", "péché"]),
        ("chinese", ["学生", "医生"]),
    ],
)
def test_init_trains_a_model_that_fills_masks(language, words):
    # A Thai document has no spaces, and is longer than WordPiece's limit for a word.
    corpus = write_corpus(SENTENCES[language], "" if language == "thai" else " ", sentence_count=12)
    run_cli("init", corpus, "--hours", 0.001)
    assert json.loads(Path("job.json").read_text())["data"]["deduplicate"] == "near"
    settings = ["total_training_steps=2", "global_batch_size=4", "compile=false"]
    options = [f"--set=training.{setting}" for setting in settings]
    run_cli("pretrain", "job.json", "--output-dir=run", "--set=data.masking=whole_word", *options)
    fill_mask = pipeline("fill-mask", "run/model")
    tokenizer = fill_mask.tokenizer
    assert len({tuple(tokenizer.encode(word)) for word in words}) == len(words)
    text = Path(corpus).read_text()
    assert "".join(tokenizer.tokenize(text)).replace("##", "") == "".join(text.lower().split())
    assert fill_mask(f"{words[0]} [MASK]")[0]["sequence"].replace(" ", "").startswith(words[0])


def test_vocabulary_grows_to_cover_a_large_alphabet():
    rng = random.Random(0)
    characters = [chr(0x4E00 + index) for index in range(3000)]
    corpus = write_corpus(["".join(rng.choices(characters, k=30)) + "。" for _ in range(300)])
    run_cli("init", corpus, "--hours", 0.001)
    assert "[UNK]" not in AutoTokenizer.from_pretrained(read_tokenizer_name()).tokenize(Path(corpus).read_text())

    message = run_expecting_input_error("vocab", corpus, "--output", "small", "--size", 1000)
    size = int(re.search(r"take (\d+) tokens", message)[1])
    run_cli("vocab", corpus, "--output", "small", "--size", size)
    tokenizer = AutoTokenizer.from_pretrained("small")
    tokens = tokenizer.tokenize(Path(corpus).read_text())
    assert len(tokenizer) <= size and tokens.count("[UNK]") <= 0.001 * len(tokens)


def test_extension_adds_the_missing_characters(vocab_file):
    Path("new.txt").write_text("the река море озеро мост")
    run_cli("vocab", "new.txt", "--output", "extended", "--extend", vocab_file)
    assert "[UNK]" not in AutoTokenizer.from_pretrained("extended").tokenize("the река море озеро мост")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("last_document", "expected_name"),
    [
        ("The end.", BERT_HUB_NAME),
        ("Send a résumé.", "google-bert/bert-base-cased"),
        (" ".join(SENTENCES["hindi"]) * 3, "job-tokenizer"),
    ],
    ids=["plain", "accents", "hindi"],
)
def test_init_chooses_a_published_tokenizer_only_if_it_keeps_the_text(last_document, expected_name):
    Path("corpus.txt").write_text("We walk to the market in the morning.\n\n" * 1000 + last_document)
    run_cli("init", "corpus.txt", "--hours", 0.001)
    assert read_tokenizer_name().endswith(expected_name)


def test_init_ignores_saved_padding_and_truncation(vocab_file):
    load_tokenizer(str(vocab_file)).save_pretrained(Path("padded"))
    backend = Tokenizer.from_file("padded/tokenizer.json")
    backend.enable_padding(length=128)
    backend.enable_truncation(128)
    backend.save("padded/tokenizer.json")
    Path("corpus.txt").write_text("the river\n\n" * 50 + "the river " * 200)
    assert "about 500 tokens" in run_cli("init", "corpus.txt", "--tokenizer", "./padded", "--hours", 0.001).stdout


def test_joiners_and_long_words_survive_training_and_extension():
    words = ["نامه\u200cای", "نامهای", "acgt" * 80]
    run_cli("vocab", write_corpus(words), "--output", "new")
    run_cli("vocab", write_corpus(["река"]), "--output", "extended", "--extend", "./new")
    tokenizer = AutoTokenizer.from_pretrained("extended")
    for word in [*words, "река"]:
        assert "".join(tokenizer.tokenize(word)).replace("##", "") == word
