"""CoNLL files, books, WikiExtractor's entities and mixed encodings yield the text that they contain."""

import json
import textwrap

import pytest
from sample_corpus import BERT_TEXT, DOCUMENTS, read_text_documents, write_file
from support import run_cli

SENTENCES = ["Mara mends # nets .", "#rain fell in 1990 ."]
PARAGRAPHS = [" ".join(document[1 : 2 + index % 5]) for index, document in enumerate(DOCUMENTS)]
CONLLU_ROWS = [
    "# newdoc id = a",
    "# text = Il parle du port.",
    "1 Il il PRON _ _ 2 nsubj _ _",
    "2 parle parler VERB _ _ 0 root _ _",
    "3-4 du _ _ _ _ _ _ _ _",
    "3 de de ADP _ _ 5 case _ _",
    "4 le le DET _ _ 5 det _ _",
    "4.1 vide vide ADJ _ _ _ _ _ _",
    "5 port port NOUN _ _ 2 obl _ SpaceAfter=No",
    "6 . . PUNCT _ _ 2 punct _ _",
]


def serialize_conll(line_format, sentence_end="\n"):
    return "".join(
        "".join(line_format.format(word=word, index=index) + "\n" for index, word in enumerate(sentence.split(), 1))
        + sentence_end
        for sentence in SENTENCES
    )


@pytest.mark.parametrize("name", ["a.txt", "a.tsv", "a.conll"])
@pytest.mark.parametrize(
    "line_format",
    [
        "{word} NN B-NP O",
        "{word}\tO",
        "{word} NOUN",
        "{index}\t{word}\tI-LOC",
        "O\t{word}",
        "a/1 0 {index} {word} NN * -",
    ],
)
def test_conll_yields_only_the_words(name, line_format):
    content = serialize_conll(line_format, "\t\n").replace("\n", "\r\n")
    assert read_text_documents(write_file(name, content)) == [SENTENCES]


def test_conll_markers_and_the_layout_end_documents():
    path = write_file("a.txt", ("-DOCSTART- -X- -X- O\n\n" + serialize_conll("{word} NN B-NP O")) * 2)
    assert read_text_documents(path) == [SENTENCES] * 2
    assert read_text_documents(path, layout="file") == [SENTENCES * 2]
    assert read_text_documents(path, layout="line") == [[sentence] for sentence in SENTENCES * 2]


def test_conll_suffix_does_not_truncate_lines_of_text():
    assert read_text_documents(write_file("a.conll", BERT_TEXT)) == DOCUMENTS


def test_conllu_yields_the_surface_text():
    lines = [row if row.startswith("#") else row.replace(" ", "\t") for row in CONLLU_ROWS]
    assert read_text_documents(write_file("a.txt", ("\n".join(lines) + "\n\n") * 2)) == [["Il parle du port."]] * 2


@pytest.mark.parametrize(
    "content",
    [
        "apple\npear\n\nplum\n",
        "run VERB\ncat NOUN\n",
        "Sing O\nCry I\n\nSo deep\nwe sleep\n",
        "Ann\tO\nBo\tA\n\nCy\tB\n",
    ],
    ids=["words", "lexicon", "poem", "table"],
)
def test_other_short_lines_are_not_conll(content):
    assert read_text_documents(write_file("a.txt", content), layout="file") == [list(filter(None, content.split("\n")))]


def test_hard_wrapped_book_is_one_document(write_job_file):
    path = write_file("a.txt", "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in PARAGRAPHS))
    assert read_text_documents(path) == [PARAGRAPHS]
    assert run_cli("prepare", write_job_file({"data.datasets.text": path}), "--json").parse_json()["documents"] == 1
    assert read_text_documents(path, layout="blank_lines") == [[paragraph] for paragraph in PARAGRAPHS]


@pytest.mark.parametrize(
    "extra_paragraphs",
    [
        ["CHAPTER I."],
        ["第一章 港"],
        ["*** START OF THE PROJECT GUTENBERG EBOOK ***"],
        ["“Who is there?” she asked."] * 4,
    ],
    ids=["chapter", "chinese", "gutenberg", "dialogue"],
)
def test_book_with_a_paragraph_per_line_is_one_document(extra_paragraphs):
    paragraphs = extra_paragraphs + PARAGRAPHS
    assert read_text_documents(write_file("a.txt", "\n\n".join(paragraphs))) == [paragraphs]


def test_separate_documents_are_not_a_book():
    posts = ["Chapter 11 filings rose last year.", *PARAGRAPHS]
    assert read_text_documents(write_file("a.txt", "\n\n".join(posts))) == [[post] for post in posts]
    assert read_text_documents(write_file("a.txt", "Chapter 1\n\n" + BERT_TEXT)) == [["Chapter 1"], *DOCUMENTS]


def test_entities_are_unescaped_only_in_wikiextractor_output():
    escaped_text, text = "R &amp; D &lt;b&gt; &amp;lt; ?a=1&copy=2", "R & D <b> &lt; ?a=1&copy=2"
    assert read_text_documents(write_file("wiki_00", f'<doc id="1">\nT\n\n{escaped_text}\n</doc>\n')) == [[text]]
    record = {"id": "1", "revid": "2", "url": "u", "title": "T", "text": escaped_text}
    assert read_text_documents(write_file("wiki_01", json.dumps(record))) == [[text]]
    assert read_text_documents(write_file("a.jsonl", json.dumps({"text": escaped_text}))) == [[escaped_text]]


def test_configured_encoding_does_not_garble_unicode_files():
    encodings = "cp1252", "utf-8-sig", "utf-8", "utf-16", "utf-32"
    for encoding in encodings:
        write_file(f"texts/{encoding}.txt", "The café closed.".encode(encoding))
    assert read_text_documents("texts", encoding="cp1252") == [["The café closed."]] * len(encodings)
