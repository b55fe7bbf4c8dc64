"""A table yields its text column under any titles, column order and cell values, or is rejected."""

import csv
import io
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_corpus import read_text_documents, write_file
from support import run_cli, run_expecting_input_error

from bertjob.data.readers import json_tables
from bertjob.errors import AmbiguousInputError, InputError

SENTENCES = [
    "The river rose in March and the town was flooded.",
    "A small shop opened near the station, beside the bank.",
    "She said that the plan would work; it did not.",
    "Rain fell for three days in the hills.",
]
UNSPACED_SENTENCES = ["三月に川が増水して町は水浸しになった", "车站附近新开了一家小商店", "ฝนตกหนักติดต่อกันสามวันบนภูเขา"]
UNUSUAL_TEXTS = ['"Stop," he said, and we all did.', 'The screen of it is 15"', "One line here.\nAnd, then, one more."]
UNUSUAL_CELLS = ["text", "Text", "body", "content", "", "a,b", "x;y", '"', "1,5", "12", "sentence", "two words"]
TITLES = [["Export"], ["Content"], ["All the reviews that we had received by March"], ["Exported", "2024-01-01"], []]


def serialize_table(suffix, rows, delimiter=","):
    """Return `rows`, of which the first is the header, in the format of `suffix`."""
    if suffix in ("csv", "tsv"):
        stream = io.StringIO()
        csv.writer(stream, delimiter="\t" if suffix == "tsv" else delimiter).writerows(rows)
        return stream.getvalue()
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if suffix in ("json", "jsonl"):
        return json.dumps(records) if suffix == "json" else "\n".join(map(json.dumps, records))
    table, stream = pa.Table.from_pylist(records), io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, stream)
    else:
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
    return stream.getvalue()


def read_rows(name, content, **options):
    return [text for [text] in read_text_documents(write_file(name, content), **options)]


def generate_table(rng):
    """Return the suffix, the content and the texts of a random table, and the name of its text column."""
    texts = rng.choices(SENTENCES + UNSPACED_SENTENCES + UNUSUAL_TEXTS, k=rng.randint(2, 30))
    text_name = rng.choice(["text", "Text", "body", "review"])
    other_columns = {
        "id": [str(index) for index in range(len(texts))],
        "type": rng.choices(UNUSUAL_CELLS, k=len(texts)),
        "document": [f"a{index}.pdf" for index in range(len(texts))],
        "label": rng.choices(["text", "image"], k=len(texts)),
    }
    columns = [(text_name, texts), *rng.sample(list(other_columns.items()), rng.randint(0, 4))]
    rng.shuffle(columns)
    rows = list(zip(*([name, *cells] for name, cells in columns), strict=True))
    suffix = rng.choice(["csv", "csv", "csv", "tsv", "tsv", "jsonl", "json", "parquet", "arrow"])
    if suffix in ("csv", "tsv"):
        padded_width = rng.choice([0, len(columns)])
        titles = rng.sample(TITLES, rng.randint(0, 3))
        if len(columns) == 1:  # nothing distinguishes a second name from a text of one word
            titles = [title for title in titles if title != ["Content"]]
        rows = [title + [""] * (padded_width - len(title)) for title in titles] + rows
    return suffix, serialize_table(suffix, rows, rng.choice(",;|")), texts, text_name


def test_random_tables_yield_their_texts_or_are_rejected():
    table_count = 600
    accepted_count = 0
    for seed in range(table_count):
        suffix, content, texts, text_name = generate_table(random.Random(seed))
        assert read_rows(f"a.{suffix}", content, column=text_name) == texts, (seed, content)
        try:
            assert read_rows(f"a.{suffix}", content) == texts, (seed, content)
            accepted_count += 1
        except InputError as error:
            assert '"column"' in str(error), (seed, content)
    assert accepted_count > 0.5 * table_count


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "arrow"])
@pytest.mark.parametrize("texts", [SENTENCES, UNSPACED_SENTENCES], ids=["spaced", "unspaced"])
def test_column_of_identifiers_beside_prose_is_read_only_if_configured(write_job_file, suffix, texts):
    file_names = [f"a{index}.pdf" for index in range(len(texts))]
    content = serialize_table(suffix, [("document", "review"), *zip(file_names, texts, strict=True)])
    job_path = write_job_file({"data.datasets.text": write_file(f"a.{suffix}", content)})
    assert "The columns are 'document', 'review'" in run_expecting_input_error("prepare", job_path)
    with pytest.raises(AmbiguousInputError) as error_info:
        read_rows(f"a.{suffix}", content)
    assert error_info.value.suggested_options == {"column": "review"}
    assert read_rows(f"a.{suffix}", content, column="document") == file_names


def test_data_cell_is_not_taken_for_the_header(write_job_file):
    content = serialize_table("csv", [("id", "type", "message"), *((1, "text", text) for text in SENTENCES)])
    job_path = write_job_file({"data.datasets.text": write_file("chat.csv", content)})
    assert "among 'id', 'type', 'message'" in run_expecting_input_error("prepare", job_path)
    with pytest.raises(AmbiguousInputError) as error_info:
        read_rows("chat.csv", content)
    assert read_rows("chat.csv", content, **error_info.value.suggested_options) == SENTENCES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", serialize_table("csv", [[text] for text in ["text", *SENTENCES]], ";")),
        ("a.csv", serialize_table("csv", [[text] for text in ["text", *SENTENCES]])),
        ("a.csv", "\n".join(SENTENCES)),
        ("a.csv", "My export\n\n" + "\n".join(["text", *SENTENCES])),
        ("a.csv", "sep=;\n" + serialize_table("csv", [("price", "text"), *(("1,5", t) for t in SENTENCES)], ";")),
        ("a.csv", serialize_table("csv", [("", "text"), *enumerate(SENTENCES)])),
        ("a.csv", serialize_table("csv", [("text", "How did you like it?"), *((t, 5) for t in SENTENCES)])),
        ("a.csv", serialize_table("csv", [("text", text) for text in SENTENCES])),
        ("a.csv", "id, text\n" + "".join(f'1, "{text}"\n' for text in SENTENCES)),
        ("a.csv", "# Exported: 2024-01-01\n" + "\n".join(["text", *SENTENCES])),
        ("a.csv", "Reviews, as of March\n" + serialize_table("csv", [("id", "text"), *enumerate(SENTENCES)])),
        ("a.tsv", serialize_table("tsv", [("Export", ""), *zip(SENTENCES, ["", "NaN", 1, 0], strict=True)])),
        ("a.tsv", serialize_table("csv", [(text, 1) for text in SENTENCES], ";")),
        ("a.txt", serialize_table("tsv", [("sentence", "label"), *((text, 1) for text in SENTENCES)])),
        ("a.json", "".join(json.dumps({"text": text}, indent=1) for text in SENTENCES)),
    ],
    ids=range(15),
)
def test_tables_as_programs_save_them_are_read(name, content):
    assert read_rows(name, content) == SENTENCES


def test_stray_quotes_do_not_merge_rows(write_job_file):
    texts = ['"The river rose in March.', "A shop opened.", 'The screen is 15"', "Rain fell."]
    content = "text\tlabel\n" + "".join(f"{text}\tpos\n" for text in texts)
    assert read_rows("a.tsv", content) == texts
    assert read_rows("a.tsv", 'text\tsize\n"It rose.\t1\nIt fell.\t15"\n') == ['"It rose.', "It fell."]
    job_path = write_job_file({"data.datasets.text": write_file("a.csv", content.replace("\t", ","))})
    assert "a.csv, line 2: a quote here and one in line 4" in run_expecting_input_error("prepare", job_path)


def test_two_columns_with_the_same_name_require_an_index():
    content = serialize_table("csv", [("text", "text"), *zip(SENTENCES[::-1], SENTENCES, strict=True)])
    with pytest.raises(AmbiguousInputError, match="more than one column"):
        read_rows("a.csv", content)
    assert read_rows("a.csv", content, column=1) == SENTENCES


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_rows_after_the_sample_are_read_once(suffix):
    texts = [f"{SENTENCES[0]} {index}" for index in range(700)]
    assert read_rows(f"a.{suffix}", serialize_table(suffix, [("title", "text"), *(("x", t) for t in texts)])) == texts


def test_json_array_does_not_depend_on_where_reads_end(monkeypatch):
    records = [{"n": [-1.5e10, None, True, float("-inf")], "text": f'{text} \U0001f600 "\\'} for text in SENTENCES]
    for character_count in range(1, 120):
        monkeypatch.setattr(json_tables, "READ_CHARACTERS", character_count)
        assert read_rows("a.json", json.dumps(records, indent=1)) == [record["text"] for record in records]


@pytest.mark.parametrize(("quoting", "expected_count"), [("none", 4), ("csv", 2)])
def test_quoting_settles_stray_quotes(write_job_file, quoting, expected_count):
    rows = ['1,"the baker walks to the river', "2,the cobbler needs leather", '3,the board is 12"', "4,the mill is old"]
    Path("stray.csv").write_text("\n".join(["id,text", *rows]))
    job_file = write_job_file({"data.datasets.text": "stray.csv", "data.next_sentence": False})
    assert "line 2: a quote here and one in line 4" in run_expecting_input_error("prepare", job_file)
    report = run_cli("prepare", job_file, "--json", f"--set=data.datasets.text.quoting={quoting}").parse_json()
    assert report["documents"] == expected_count
