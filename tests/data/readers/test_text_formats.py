"""Every serialization of one corpus produces the same token store, and invalid input is reported by location."""

import bz2
import gzip
import json
import lzma
import textwrap

import pytest
from sample_corpus import (
    BERT_TEXT,
    DOCUMENTS,
    JSONL,
    MULTILINE_ROWS,
    SINGLE_LINE_ROWS,
    encode_reference_documents,
    prepare_store,
    read_documents,
    serialize_csv,
    serialize_parquet,
    write_file,
)
from support import run_expecting_input_error

WIKIEXTRACTOR_TEXT = "".join(
    '<doc id="1" url="u" title="A & B">\nA & B\n\n' + row.replace("\n", "\n\n") + "\n\n</doc>\n"
    for row in [*MULTILINE_ROWS, ""]
)
WIKITEXT_ROWS = [line for row in SINGLE_LINE_ROWS for line in ("", " = A title = \n", "", f" {row} \n")]
CONTENT_BY_FILE_NAME = {
    "bert.txt": BERT_TEXT,
    "bert.txt.gz": gzip.compress(BERT_TEXT.encode()),
    "bert.xz": lzma.compress(BERT_TEXT.encode()),
    "windows.txt": BERT_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "notepad.txt": BERT_TEXT.encode("utf-16"),
    "old-mac.txt": BERT_TEXT.replace("\n", "\r"),
    "spaces.txt": "\n\n" + BERT_TEXT.replace("\n\n", "\n \t\xa0\n\n") + "\n\n",
    "stray-nul.txt": BERT_TEXT.replace("said", "sa\0id", 1),
    "prose.txt": "\n\n".join(SINGLE_LINE_ROWS),
    "wrapped.txt": "\n\n".join(textwrap.fill(row, 60) for row in SINGLE_LINE_ROWS),
    "wiki_00": WIKIEXTRACTOR_TEXT,
    "wiki_00.bz2": bz2.compress(WIKIEXTRACTOR_TEXT.encode()),
    "wiki_01": JSONL,
    "rows.jsonl": JSONL.encode("utf-8-sig"),
    "gaps.jsonl": JSONL + '\n{"text": null}\n{"text": " "}\nnull\n',
    "capitals.jsonl": JSONL.replace('"text"', '"Text"'),
    "array.json": json.dumps([{"text": row} for row in MULTILINE_ROWS]),
    "pretty.json": json.dumps([{"text": row} for row in MULTILINE_ROWS], indent=2).encode("utf-16"),
    "strings.json": json.dumps(MULTILINE_ROWS),
    "commas.csv": serialize_csv(),
    "semicolons.csv": serialize_csv(";").encode("utf-8-sig"),
    "titled.csv": "Export of our texts\n\n" + serialize_csv(header=("ID", " TEXT ")) + ",\n\n",
    "one-column.csv": "text\n" + "".join('"' + row.replace('"', '""') + '"\n' for row in MULTILINE_ROWS),
    "quoted.tsv": serialize_csv("\t"),
    "bare.tsv": "id\ttext\n" + "".join(f"1\t{row}\n" for row in SINGLE_LINE_ROWS),
    "headerless.tsv": "".join(f"{row}\t1\n" for row in SINGLE_LINE_ROWS),
    "unicode-text.txt": serialize_csv("\t").encode("utf-16"),
    "rows.parquet": serialize_parquet([*MULTILINE_ROWS, None, ""]),
    "wikitext.parquet": serialize_parquet(WIKITEXT_ROWS),
}


@pytest.fixture(scope="module")
def expected_documents(vocab_file):
    return encode_reference_documents(vocab_file)


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_every_format_produces_the_same_documents_and_sentences(name, vocab_file, expected_documents):
    store = prepare_store(vocab_file, write_file(name, CONTENT_BY_FILE_NAME[name]))
    assert read_documents(store) == expected_documents
    assert len(store.sentences) - 1 == sum(map(len, DOCUMENTS))


def test_text_without_blank_lines_requires_a_layout(write_job_file, vocab_file, expected_documents):
    path = write_file("lines.txt", "\n".join(SINGLE_LINE_ROWS))
    assert '"layout"' in run_expecting_input_error("prepare", write_job_file({"data.datasets.text": path}))
    assert read_documents(prepare_store(vocab_file, path, layout="line")) == expected_documents
    all_token_ids = [token_id for document in expected_documents for token_id in document]
    assert read_documents(prepare_store(vocab_file, path, layout="file")) == [all_token_ids]


def test_table_of_grouped_sentences_requires_a_layout(write_job_file, vocab_file, expected_documents):
    path = write_file("lines.parquet", serialize_parquet(BERT_TEXT.split("\n")))
    assert '"layout"' in run_expecting_input_error("prepare", write_job_file({"data.datasets.text": path}))
    assert read_documents(prepare_store(vocab_file, path, layout="blank_lines")) == expected_documents


def test_configured_column_and_encoding_are_used(vocab_file, expected_documents):
    content = serialize_csv(header=("n", "Prosa")).replace("river", "rivér").encode("cp1252")
    store = prepare_store(vocab_file, write_file("latin.csv", content), column="prosa", encoding="cp1252")
    assert read_documents(store) == expected_documents


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.txt", b"one\n\ncaf\xe9\n", "a.txt, line 3: byte 0xe9"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "a.jsonl, line 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2: expected text"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "line 2: there is no column 'text' among 'txt'"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "a.json, line 3"),
        ("a.csv", "id,text\n1,a\n2,b, and c\n", "a.csv, line 3: 3 fields"),
        ("a.csv", 'id,text\n1,a\n2,"never closed\n3,b\n', "a.csv, line 3"),
        ("a.csv", "id,review\n1,a\n", "there is no column 'text' among 'id', 'review'"),
        ("wiki_00", WIKIEXTRACTOR_TEXT[:-20], "has no </doc>"),
        ("a.txt.gz", gzip.compress(BERT_TEXT.encode())[:-20], "a.txt.gz: cannot be read"),
        ("a.zip", b"PK\x03\x04", "archive"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        ("a.txt", " \n\n", "no text"),
        ("a.txt", "Это текст.\n\nИ это тоже.\n", "bertjob vocab"),
    ],
    ids=range(14),
)
def test_invalid_input_reports_the_location_and_cause(write_job_file, name, content, expected_message):
    job_path = write_job_file({"data.datasets.text": write_file(name, content)})
    assert expected_message in run_expecting_input_error("prepare", job_path)
