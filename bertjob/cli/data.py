"""Commands for jobs and their data: `prepare`, `inspect`, `vocab`, `init`, `jobs` and `schema`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from bertjob.cli.options import (
    AsJson,
    CacheDirectory,
    DataPath,
    JobFile,
    OutputDirectory,
    Overrides,
    Trial,
    load_job,
    print_lines,
    print_result,
)
from bertjob.errors import InputError

if TYPE_CHECKING:
    from bertjob.config.schema import JobConfig
    from bertjob.data.pipeline import PreparedData

CorpusPath = Annotated[str, Argument(metavar="CORPUS", help="The text: a file, a directory or a glob.")]
Layout = Annotated[
    Literal["auto", "blank_lines", "line", "file", "wikitext"],
    Option(help="The document boundary, as in a dataset's layout key."),
]
Column = Annotated[str | None, Option(metavar="NAME", help="The text column of a table, or its zero-based index.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text encoding, if it is not UTF-8.")]


def _prepare_job_data(**arguments: Any) -> "tuple[JobConfig, PreparedData]":
    """Return the job that `load_job` builds from `arguments`, and its prepared data."""
    job, options = load_job(**arguments)
    import loky

    from bertjob.data import pipeline
    from bertjob.data.tokenizer import load_job_tokenizer

    tokenizer = load_job_tokenizer(job)
    return job, pipeline.prepare_data(job, tokenizer, options.get_cache_directory(job.name), loky.cpu_count())


def run_prepare(
    job_file: JobFile,
    path: DataPath = None,
    output_dir: OutputDirectory = None,
    cache_dir: CacheDirectory = None,
    overrides: Overrides = None,
    trial: Trial = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize the job's datasets, and print their health report."""
    _, data = _prepare_job_data(
        job_file=job_file, path=path, overrides=overrides, trial=trial, output_dir=output_dir, cache_dir=cache_dir
    )
    from bertjob.data.health import format_health_report

    print_result(data.health, format_health_report(data.health), as_json)


def run_inspect(
    job_file: JobFile,
    examples: Annotated[int, Option(min=1, metavar="N", help="The number of examples to show.")] = 5,
    split: Annotated[Literal["train", "validation"], Option(help="The split to show.")] = "train",
    path: DataPath = None,
    output_dir: OutputDirectory = None,
    cache_dir: CacheDirectory = None,
    overrides: Overrides = None,
    trial: Trial = None,
    as_json: AsJson = False,
) -> None:
    """Show the run's first examples, exactly as the model receives them."""
    job, data = _prepare_job_data(
        job_file=job_file, path=path, overrides=overrides, trial=trial, output_dir=output_dir, cache_dir=cache_dir
    )
    from bertjob.tools.inspect_examples import iterate_example_records, print_decoded_examples

    records = iterate_example_records(job, data, examples, split)
    if as_json:
        for record in records:
            print(json.dumps(record))
    else:
        print_decoded_examples(records, data.corpus.tokenizer)


def run_vocab(
    corpus: CorpusPath,
    output: Annotated[Path, Option(metavar="DIR", help="The tokenizer directory to write.")],
    size: Annotated[
        int | None,
        Option(
            min=1,
            max=1_000_000,
            metavar="N",
            help="The vocabulary size (default: 30,000), or with --extend, the tokens to add (default: 1,000). "
            "A default grows if the corpus's characters need more.",
        ),
    ] = None,
    cased: Annotated[bool, Option("--cased", help="Preserve case. Accents and other marks are always kept.")] = False,
    extend: Annotated[
        str | None,
        Option(metavar="TOKENIZER", help="Extend this tokenizer with the words that save the most tokens."),
    ] = None,
    column: Column = None,
    encoding: Encoding = None,
) -> None:
    """Train a WordPiece tokenizer on a corpus, or extend one."""
    from bertjob.tools.input_data import build_dataset_config
    from bertjob.tools.vocab import write_tokenizer

    dataset = build_dataset_config(corpus, "file", column, encoding)
    print(write_tokenizer(dataset, output, size, cased, extend))


def run_init(
    corpus: CorpusPath,
    output: Annotated[Path, Option(metavar="JOB", help="The job file to write.")] = Path("job.json"),
    adapt: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Continue pretraining this BERT, a hub name or a directory, instead of starting from scratch.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The tokenizer. Default: BERT's if it suits the text, otherwise a newly trained one."
        ),
    ] = None,
    hours: Annotated[
        float | None,
        Option(min=0.001, help="The approximate training time budget. Default: 0.25 on a CPU, 12 on GPUs."),
    ] = None,
    layout: Layout = "auto",
    column: Column = None,
    encoding: Encoding = None,
) -> None:
    """Write a runnable job file, sized for a corpus and this machine."""
    from bertjob.tools.input_data import build_dataset_config

    dataset = build_dataset_config(corpus, layout, column, encoding)
    if output.exists():
        raise InputError(f"{output} already exists; specify another --output")
    if any(path.resolve().is_relative_to(Path(corpus).resolve()) for path in (output, Path.cwd())):
        raise InputError(
            f"--output {output} or the working directory is inside the corpus {corpus}, so the job file or its runs "
            "would be read as training text. Work outside that directory"
        )
    from bertjob.tools.init import write_job

    print_lines(write_job(dataset, output, adapt, tokenizer, hours))


def run_jobs(name: Annotated[str | None, Argument(metavar="[NAME]", help="The job to print.")] = None) -> None:
    """List the shipped jobs, or print one to copy."""
    from bertjob.config.configuration import list_shipped_jobs

    job_paths = list_shipped_jobs()
    if name and name not in job_paths:
        raise InputError(f"Unknown job {name!r}. The shipped jobs are {', '.join(job_paths)}")
    print(job_paths[name].read_text().rstrip() if name else "\n".join(job_paths))


def run_schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    from bertjob.config.schema import build_json_schema

    print(json.dumps(build_json_schema(), indent=2))
