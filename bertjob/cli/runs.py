"""Commands that launch and inspect runs: `pretrain`, `doctor`, `status` and `report`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
from bertjob.logging_utils import log_to_console

Devices = Annotated[
    int | None,
    Option(metavar="N", help="Start N local ranks. Default: one per GPU, if this is the only process on its node."),
]
Rank = Annotated[int | None, Option(metavar="N", help="This process's rank, if no launcher sets it.")]
WorldSize = Annotated[int | None, Option(metavar="N", help="The number of processes, if no launcher sets it.")]
MasterAddress = Annotated[
    str | None, Option(metavar="HOST", help="Rank 0's address. Default: $MASTER_ADDR, otherwise discovered.")
]
MasterPort = Annotated[
    int | None, Option(metavar="PORT", help="Rank 0's port. Default: $MASTER_PORT, otherwise a free port.")
]
InitMethod = Annotated[
    str | None, Option(metavar="URL", help="The rendezvous URL: env://, tcp://HOST:PORT or file://PATH.")
]
Timeout = Annotated[
    str | None, Option(metavar="TIME", help="Abort all ranks if one is unresponsive for this long. Default: 10m.")
]
JoinTimeout = Annotated[
    str | None,
    Option(metavar="TIME", help="The timeout for all ranks to join. Default: 5m, or --timeout if it is shorter."),
]


def run_pretrain(
    job_file: JobFile,
    path: DataPath = None,
    output_dir: OutputDirectory = None,
    cache_dir: CacheDirectory = None,
    overrides: Overrides = None,
    trial: Trial = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Run all checks, time a few steps and print the plan.")] = False,
    stop_at_step: Annotated[
        int | None, Option(metavar="N", help="Checkpoint and stop at step N, with exit status 75.")
    ] = None,
    time_limit: Annotated[
        str | None,
        Option(metavar="TIME", help="Checkpoint and stop after this duration: seconds, 45m, 3h50m or 3:50:00."),
    ] = None,
    restart: Annotated[bool, Option("--restart", help="Archive the existing run and start from scratch.")] = False,
    from_checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="Initialize a new run from a checkpoint. Its settings may differ.")
    ] = None,
    deterministic: Annotated[
        bool, Option("--deterministic", help="Make results bitwise reproducible on a GPU too.")
    ] = False,
    log_level: Annotated[str, Option(metavar="LEVEL", help="debug, info, warning or error.")] = "info",
    device: Device = "auto",
    devices: Devices = None,
    rank: Rank = None,
    world_size: WorldSize = None,
    master_addr: MasterAddress = None,
    master_port: MasterPort = None,
    init_method: InitMethod = None,
    timeout: Timeout = None,
    join_timeout: JoinTimeout = None,
    batch_per_rank: Annotated[
        int | None, Option(metavar="N", help="Set the global batch size to N times the world size of the first launch.")
    ] = None,
    stop_after_shards: Annotated[
        int | None,
        Option(metavar="N", help="Checkpoint and stop after as many examples as N average input files have."),
    ] = None,
) -> None:
    """Prepare, train, validate, checkpoint and export. The same command resumes a run.

    AzureML-BERT's flags, such as --config_file, are also accepted.
    """
    arguments = locals().copy()  # must come first, while the parameters are the only locals
    start_time = time.time()
    job, options = load_job(**arguments)
    from bertjob.runner.launch import launch_task

    with log_to_console(options.log_level):
        launch_task("pretrain", job, options, start_time)


def run_doctor(
    job_file: Annotated[
        Path | None, Argument(metavar="[JOB]", help="A job whose run directory and kernels to check.")
    ] = None,
    path: DataPath = None,
    output_dir: OutputDirectory = None,
    cache_dir: CacheDirectory = None,
    overrides: Overrides = None,
    device: Device = "auto",
    devices: Devices = None,
    rank: Rank = None,
    world_size: WorldSize = None,
    master_addr: MasterAddress = None,
    master_port: MasterPort = None,
    init_method: InitMethod = None,
    timeout: Timeout = None,
    join_timeout: JoinTimeout = None,
) -> None:
    """Check a cluster's ranks, devices, all-reduce and kernels. Use the launcher that will start the run."""
    option_values = {name: value for name, value in locals().items() if name not in ("job_file", "path", "overrides")}
    from bertjob.config.options import build_options
    from bertjob.runner.launch import launch_task

    if job_file:
        job, options = load_job(job_file, path, overrides, trial=None, **option_values)
    else:
        job, options = None, build_options(**option_values)
    with log_to_console(options.log_level):
        launch_task("doctor", job, options)


def run_status(
    run_path: Annotated[Path, Argument(metavar="RUN", help="A run directory.")], as_json: AsJson = False
) -> None:
    """Show a run's state (running, stopped, failed or finished), its progress and its first error."""
    from bertjob.tools.status import format_status, get_status

    status = get_status(run_path)
    print_result(status, format_status(status), as_json)


def run_report(
    run_paths: Annotated[list[Path], Argument(metavar="RUN...", help="One run directory, or several to compare.")],
    output: Annotated[Path, Option(metavar="FILE", help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Write a self-contained HTML report: metric curves, corpus health, predictions and differences between runs."""
    from bertjob.tools.report import write_report

    write_report(run_paths, output)
    print_lines([str(output)])
