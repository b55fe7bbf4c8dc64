"""Options that several commands accept, and helpers to load a job and print a result."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bertjob.logging_utils import sanitize_text
from bertjob.redaction import redact_content

if TYPE_CHECKING:
    from bertjob.config.options import LaunchOptions
    from bertjob.config.schema import JobConfig

JobFile = Annotated[Path, Argument(metavar="JOB", help="A job file, or the name of a shipped job.")]
DataPath = Annotated[
    str | None,
    Option(
        "--path",
        metavar="DIR",
        help="The directory that a leading placeholder/ expands to. Default: $BERTJOB_PATH, otherwise data.",
    ),
]
OutputDirectory = Annotated[Path | None, Option(metavar="RUN", help="The run directory. Default: runs/NAME.")]
CacheDirectory = Annotated[
    Path | None,
    Option(metavar="DIR", help="The cache of tokenized corpora. Default: prepared, next to the run directory."),
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a job key by its dotted name. Repeatable.")
]
Trial = Annotated[
    int | None,
    Option(
        min=0,
        metavar="N",
        help="Sample the job's distributions for trial N, and use the subdirectory trial-N of the run directory.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="The device type. auto selects cuda if there is a GPU.")]


def load_job(
    job_file: Path, path: str | None, overrides: list[str] | None, trial: int | None, **option_values: Any
) -> "tuple[JobConfig, LaunchOptions]":
    """Return the validated job in `job_file`, and the launch options built from `option_values`.

    `path`, `overrides` and `trial` are the values of `--path`, `--set` and `--trial`.
    """
    from bertjob.config.configuration import BertJobConfiguration
    from bertjob.config.options import build_options

    configuration = BertJobConfiguration(job_file)
    for assignment in overrides or []:
        configuration.apply_override(assignment)
    if trial is not None:
        configuration.select_trial(trial)
    if path is not None:
        configuration.replace_path_placeholders(path)
    job = configuration.resolve_job()
    options = build_options(**option_values)
    if trial is not None:
        trial_directories = {
            "output_dir": options.get_run_directory(job.name) / f"trial-{trial}",
            "cache_dir": options.get_cache_directory(job.name),
        }
        options = options.model_copy(update=trial_directories)
    return job, options


def print_lines(lines: list[str]) -> None:
    """Print `lines` to stdout, with control characters escaped and URL credentials redacted."""
    print(sanitize_text("\n".join(lines)))


def print_result(result: dict[str, Any], lines: list[str], as_json: bool) -> None:
    """Print `result` as JSON if `as_json` is true, otherwise its human-readable `lines`."""
    if as_json:
        print(json.dumps(redact_content(result)))
    else:
        print_lines(lines)
