"""Commands for models: `evaluate`, `finetune`, `export` and `benchmark`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bertjob.cli.data import Column, CorpusPath, Encoding
from bertjob.cli.options import (
    AsJson,
    CacheDirectory,
    DataPath,
    Device,
    JobFile,
    OutputDirectory,
    Overrides,
    Trial,
    load_job,
    print_lines,
    print_result,
)


def run_evaluate(
    job_file: JobFile,
    model: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="Any transformers BERT. Default: the run's exported model.")
    ] = None,
    path: DataPath = None,
    output_dir: OutputDirectory = None,
    cache_dir: CacheDirectory = None,
    overrides: Overrides = None,
    trial: Trial = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Evaluate a BERT on the job's validation examples."""
    job, options = load_job(job_file, path, overrides, trial, output_dir=output_dir, cache_dir=cache_dir, device=device)
    from bertjob.tools.evaluate import evaluate_pretrained
    from bertjob.training.metrics import format_losses

    metrics = evaluate_pretrained(job, options, model or str(options.get_run_directory(job.name) / "model"))
    print_result(metrics, [f"{format_losses(metrics)} on {metrics['examples']} examples"], as_json)


def run_finetune(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name or a model directory.")],
    train: Annotated[Path, Option(metavar="FILE", help="The labeled training set: CSV, TSV, JSON Lines or Parquet.")],
    test: Annotated[
        Path | None,
        Option(metavar="FILE", help="The test set. Its texts are dropped from --train. Default: 10% of --train."),
    ] = None,
    column: Column = None,
    label: Annotated[str | None, Option(metavar="NAME", help="The label column, or its zero-based index.")] = None,
    encoding: Encoding = None,
    seeds: Annotated[int, Option(min=1, help="The number of fine-tuning runs, each with a different seed.")] = 3,
    epochs: Annotated[int, Option(min=1, help="The number of epochs per run.")] = 3,
    learning_rate: Annotated[float, Option(min=0, help="The peak learning rate.")] = 1e-4,
    batch_size: Annotated[int, Option(min=1, help="The number of rows per step.")] = 32,
    from_scratch: Annotated[
        bool,
        Option(
            "--from-scratch",
            help="Use only the model's architecture and tokenizer, with random parameters, as a baseline.",
        ),
    ] = False,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Fine-tune a classifier over several seeds, to measure the benefit of pretraining."""
    from bertjob.tools.input_data import read_labeled_rows

    training_rows = read_labeled_rows(train, column, label, encoding)
    test_rows = read_labeled_rows(test, column, label, encoding) if test else None
    from bertjob.tools.finetune import FineTuner

    fine_tuner = FineTuner(model, epochs, learning_rate, batch_size, from_scratch, device)
    metrics = fine_tuner.train_and_evaluate(training_rows, test_rows, seeds)
    template = "Accuracy {mean:.1%}, standard deviation {spread:.1%}; majority-class baseline {majority:.1%}"
    print_result(metrics, [template.format(**metrics)], as_json)


def run_export(
    checkpoint: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="A checkpoint, or a run directory to use its latest checkpoint.")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="The model directory to write.")],
) -> None:
    """Export a checkpoint as a stock transformers model directory."""
    from bertjob.runner.export import export_checkpoint

    exported_checkpoint = export_checkpoint(checkpoint.absolute(), output.absolute())
    print_lines([f"Exported {exported_checkpoint} to {output}"])


def run_benchmark_command(
    corpus: CorpusPath,
    model: Annotated[Literal["tiny", "mini", "base", "large"], Option(help="The model size.")] = "mini",
    length: Annotated[int, Option(min=8, max=512, help="The sequence length, in tokens.")] = 128,
    batch: Annotated[int, Option(min=1, help="The batch size, in examples.")] = 32,
    against: Annotated[str, Option(help="The baselines to time, comma-separated.")] = "stock,tuned,expert",
    tokenizer: Annotated[str, Option(metavar="NAME", help="The tokenizer.")] = "google-bert/bert-base-uncased",
    dropout: Annotated[
        float, Option(min=0, max=0.9, help="The hidden and attention dropout probability of all implementations.")
    ] = 0.1,
    precision: Annotated[
        Literal["auto", "fp32", "bf16"], Option(help="The precision of all implementations except stock.")
    ] = "auto",
    rounds: Annotated[int, Option(min=1, help="The number of rounds. Each round times every implementation once.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Compare the throughput of `bertjob pretrain` with the same model in transformers."""
    from bertjob.tools.benchmark import BenchmarkCase, format_benchmark, run_benchmark

    case = BenchmarkCase(model, length, batch, dropout, precision)
    result = run_benchmark(case, corpus, tokenizer, against.split(","), rounds)
    print_result(result, format_benchmark(result), as_json)
