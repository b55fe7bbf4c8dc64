"""From raw text to a stock transformers BERT, with one job file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from bertjob.errors import BertJobError, InputError, Stopped

if TYPE_CHECKING:
    from bertjob.config.configuration import BertJobConfiguration

__version__ = "0.1.0"
__all__ = ["BertJobConfiguration", "BertJobError", "InputError", "Stopped", "pretrain"]


def __getattr__(name: str) -> Any:
    """Import `BertJobConfiguration` lazily, so that `bertjob --help` does not build the pydantic schema."""
    if name != "BertJobConfiguration":
        raise AttributeError(f"module 'bertjob' has no attribute {name!r}")
    from bertjob.config.configuration import BertJobConfiguration

    return BertJobConfiguration


def pretrain(configuration: "BertJobConfiguration", output_dir: str | Path | None = None, **options: Any) -> Path:
    """Run or resume the job in `configuration`, and return the directory of the exported model.

    `output_dir` is the run directory, and `options` are the other options of `bertjob pretrain`. Raise `InputError` for
    an invalid job or dataset, `Stopped` after an early stop, and `BertJobError` for any other recognized failure.
    """
    from bertjob.config.options import build_options
    from bertjob.logging_utils import log_to_console
    from bertjob.runner.launch import launch_task

    job = configuration.resolve_job()
    launch_options = build_options(output_dir=output_dir, **options)
    with log_to_console(launch_options.log_level):
        launch_task("pretrain", job, launch_options)
    return launch_options.get_run_directory(job.name) / "model"
