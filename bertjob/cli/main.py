"""The `bertjob` typer application, and the table of its commands."""

import io
import re
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from bertjob import __version__
from bertjob.cli import azureml, data, models, runs
from bertjob.config.paths import require_local_path
from bertjob.logging_utils import log_to_console, run_and_report_errors, sanitize_text

# The options whose value may be a URL. The job's validation checks what `--set` and `--path` produce.
URL_OPTIONS = {"--init-method", "--set", "--path", "--column", "--label"}

# The function and the example arguments of each command, in the order of `--help`. typer uses a function's docstring as
# its help text and derives option names from its parameters, so those parameter names are public.
COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "init": (data.run_init, "my_texts --output job.json"),
    "pretrain": (runs.run_pretrain, "job.json --set training.learning_rate=5e-4"),
    "prepare": (data.run_prepare, "job.json"),
    "inspect": (data.run_inspect, "job.json --examples 3"),
    "vocab": (data.run_vocab, "my_texts --output my_tokenizer --size 30000"),
    "status": (runs.run_status, "runs/my-bert"),
    "report": (runs.run_report, "runs/my-bert runs/my-other-bert --output report.html"),
    "evaluate": (models.run_evaluate, "job.json --model google-bert/bert-base-uncased"),
    "finetune": (models.run_finetune, "runs/my-bert/model --train train.tsv --test dev.tsv"),
    "export": (models.run_export, "runs/my-bert/checkpoints/step-0001000 --output early-model"),
    "doctor": (runs.run_doctor, "--devices 2"),
    "benchmark": (models.run_benchmark_command, "my_texts --model mini --length 128 --batch 32"),
    "jobs": (data.run_jobs, "bert_large > job.json"),
    "schema": (data.run_schema, "> job.schema.json"),
}


class _SanitizingGroup(TyperGroup):
    """Sanitizes usage errors, which quote the arguments, before typer prints them."""

    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except Exception as error:  # typer does not export the base class of its usage errors
            if isinstance(message := getattr(error, "message", None), str):
                vars(error)["message"] = sanitize_text(message)
            raise


app = typer.Typer(
    cls=_SanitizingGroup,
    help="From raw text to a stock transformers BERT, with one job file.",
    epilog="Example: bertjob init my_texts --output job.json && bertjob pretrain job.json",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command_name, (command_function, example_arguments) in COMMANDS.items():
    app.command(command_name, epilog=f"Example: bertjob {command_name} {example_arguments}")(command_function)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bertjob {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _reject_url_arguments(arguments: list[str]) -> None:
    """Raise `InputError` for a URL in `arguments`, before it is normalized as a path or created as a directory."""
    for previous_argument, argument in pairwise(["", *arguments]):
        option, _, value = argument.partition("=") if argument.startswith("--") else (previous_argument, "", argument)
        if option not in URL_OPTIONS:
            require_local_path(value)


def _run_app() -> None:
    # torch.distributed.launch inserts --local-rank before the command. It also sets LOCAL_RANK, so drop the argument.
    arguments = [argument for argument in sys.argv[1:] if not re.fullmatch(r"--local[-_]rank=-?\d+", argument)]
    _reject_url_arguments(arguments)
    with log_to_console("info"):
        app(azureml.translate_arguments(arguments), prog_name="bertjob")


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a corpus may have characters that stdout cannot encode
    sys.exit(run_and_report_errors(_run_app))
