"""Helpers for tests of input: one small corpus in several serializations, and its token stores."""

import csv
import io
import json
from itertools import groupby, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from make_corpus import as_bert_text, make_documents

from bertjob.config.schema import DatasetConfig
from bertjob.data.pipeline import prepare_token_store
from bertjob.data.readers.format_detection import is_pretokenized, read_paragraphs
from bertjob.data.readers.input_files import list_input_files
from bertjob.data.tokenizer import load_tokenizer

DOCUMENTS = [['"Hello; it is me," said one.', *document] for document in make_documents(14, lengths=(4, 12))]
BERT_TEXT = as_bert_text(DOCUMENTS)
MULTILINE_ROWS = ["\n".join(document) for document in DOCUMENTS]
SINGLE_LINE_ROWS = [" ".join(document) for document in DOCUMENTS]
JSONL = "".join(json.dumps({"id": index, "text": row}) + "\n" for index, row in enumerate(MULTILINE_ROWS))


def serialize_csv(delimiter=",", header=("id", "text")):
    """Return the corpus as delimited text, with an index column."""
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([header, *enumerate(MULTILINE_ROWS)])
    return stream.getvalue()


def serialize_parquet(rows):
    """Return a Parquet file with `rows` in its text column."""
    stream = io.BytesIO()
    pq.write_table(pa.table({"title": ["x"] * len(rows), "text": rows}), stream)
    return stream.getvalue()


def write_file(name, content):
    """Write `content`, which is text or bytes, to the relative path `name`, and return `name`."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def prepare_store(vocab_file, path=None, worker_count=1, **source_options):
    """Return the token store of the dataset at `path`."""
    source = DatasetConfig(path=path and str(Path(path).absolute()), **source_options)
    return prepare_token_store(source, load_tokenizer(str(vocab_file)), Path("cache"), worker_count)


def read_documents(store):
    """Return the token ids of each document in `store`."""
    return [store.tokens[start:end].tolist() for start, end in pairwise(store.documents)]


def read_text_documents(path, **source_options):
    """Return the paragraphs of each document that the readers yield for the dataset at `path`."""
    documents = []
    for file in list_input_files(DatasetConfig(path=str(Path(path).absolute()), **source_options)):
        assert not is_pretokenized(file)
        groups = groupby(read_paragraphs(file), lambda paragraph: paragraph is None)
        documents += [[paragraph.strip() for paragraph in group] for is_end, group in groups if not is_end]
    return documents


def encode_reference_documents(vocab_file):
    """Return the token ids of each of `DOCUMENTS`, according to transformers."""
    reference_tokenizer = load_tokenizer(str(vocab_file)).transformers_tokenizer
    return [reference_tokenizer.encode(row, add_special_tokens=False) for row in MULTILINE_ROWS]
