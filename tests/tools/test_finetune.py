"""`bertjob finetune`."""

import random
from pathlib import Path

import pytest
from make_corpus import TRADES, as_bert_text, make_documents
from sample_corpus import write_file
from support import run_cli, run_expecting_input_error

from bertjob.tools.finetune import separate_rows
from bertjob.tools.input_data import read_labeled_rows

QUICK_OPTIONS = "--seeds=1", "--epochs=1", "--json"


@pytest.mark.parametrize(
    ("file_name", "row_format", "header"),
    [
        ("a.tsv", "{}\t{}", ""),
        ("a.csv", '"{}";{}', "Sentence;Label\n"),
        ("a.jsonl", '{{"text": "{}", "label": {}}}', ""),
    ],
)
def test_finetune_learns_a_keyword_classification_task(reference_run, file_name, row_format, header):
    sentences = as_bert_text(make_documents(80, seed=9)).split("\n")
    rows = [(sentence, int(trade == "baker")) for sentence in sentences for trade in TRADES if trade in sentence]
    for name, selected_rows in {file_name: rows[::2], f"test-{file_name}": rows[1::2]}.items():
        Path(name).write_text(header + "\n".join(row_format.format(*row) for row in selected_rows))
    data_options = "--train", file_name, "--test", f"test-{file_name}"
    training_options = "--seeds=2", "--epochs=8", "--learning-rate=3e-3", "--batch-size=16"
    metrics = run_cli("finetune", reference_run / "model", *data_options, *training_options, "--json").parse_json()
    assert len(metrics["accuracies"]) == 2 and metrics["mean"] > 0.98 > metrics["majority"]


def test_labels_that_differ_only_in_case_are_one_class(reference_run):
    path = write_file("a.csv", "text,label\nIt rose.,pos\nIt shut.,neg\nShe agreed.,Pos\nRain fell., NEG\n")
    metrics = run_cli("finetune", reference_run / "model", "--train", path, *QUICK_OPTIONS).parse_json()
    assert metrics["labels"] == ["neg", "pos"]


def test_training_rows_that_are_in_the_test_set_are_dropped_and_reported(reference_run):
    write_file("train.csv", "text,label\nIt rose.,1\nIt shut.,0\nShe agreed.,1\nshe  AGREED.,0\n")
    write_file("test.csv", "text,label\nShe agreed.,1\nRain fell.,0\n")
    command = "finetune", reference_run / "model", "--train", "train.csv", *QUICK_OPTIONS, "--test"
    result = run_cli(*command, "test.csv")
    assert result.parse_json().items() >= {"training_rows": 2, "test_rows": 2, "dropped_rows": 2}.items()
    assert "Dropped 2 rows of --train" in result.stderr
    assert "Every text of --train is also in --test" in run_expecting_input_error(*command, "train.csv")


def test_held_out_rows_have_no_copy_in_the_training_rows():
    rng = random.Random(0)
    rows = [(rng.choice(["row {}", "ROW  {}"]).format(rng.randrange(100)), rng.choice("ab")) for _ in range(1000)]
    training_rows, test_rows = separate_rows(rows, None)
    training_ids, test_ids = ({text.split()[1] for text, _ in side} for side in (training_rows, test_rows))
    assert len(test_ids) == 11 and training_ids.isdisjoint(test_ids)
    assert sorted(training_rows + test_rows) == sorted(rows)


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.tsv", "0\tbad\n1\tgood\n0\tdull\n", (None, None)),
        ("a.tsv", "x\tbad\t0\ny\tgood\t1\nz\tdull\t0\n", ("1", "2")),
        ("a.csv", "Export,\n,\nLabel,Text\n0.0,bad\n1.0,good\n,\n0,dull\n", (None, None)),
        ("a.csv", "text,label\nbad,0\ngood,1\ndull,0\n", ("0", "1")),
        ("a.csv", "stars,review\n0,bad\n1,good\n0,dull\n", ("review", "stars")),
    ],
    ids=range(5),
)
def test_labeled_rows_exclude_titles_and_the_header(name, content, columns):
    rows = read_labeled_rows(Path(write_file(name, content)), *columns, None)
    assert rows == [("bad", "0"), ("good", "1"), ("dull", "0")]


@pytest.mark.parametrize("label", ["", "NaN", "#DIV/0!"])
def test_missing_label_is_not_a_class(label):
    path = write_file("a.csv", f"text,label\nbad,0\ngood,1\ndull,{label}\n")
    assert "missing a text or a label" in run_expecting_input_error("finetune", "model", "--train", path)


@pytest.mark.parametrize("options", [(), ("--column=0", "--label=1"), ("--column=review",)])
def test_unrecognized_header_is_not_a_labeled_row(options):
    path = write_file("a.csv", "review,mood\nbad,0\ngood,1\ndull,0\n")
    assert "--column" in run_expecting_input_error("finetune", "model", "--train", path, *options)
