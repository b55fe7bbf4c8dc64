"""`bertjob doctor`: runs the rendezvous as a run would, and reports each rank's environment."""

import platform
import statistics
import time
import uuid
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from bertjob import __version__
from bertjob.config.options import LaunchOptions
from bertjob.config.schema import JobConfig
from bertjob.data.tokenizer import load_job_tokenizer
from bertjob.distributed.process_group import DistributedContext, LaunchPlan, init_distributed
from bertjob.errors import BertJobError
from bertjob.logging_utils import sanitize_text
from bertjob.model.backends import KernelConfig
from bertjob.model.loading import build_model_config
from bertjob.runner.memory_check import require_training_memory
from bertjob.training.autotune import plan_execution
from bertjob.training.kernel_selection import KernelSelection, KernelSelector

ALL_REDUCE_ELEMENTS = 8 << 20
ALL_REDUCE_REPEATS = 5


def run_diagnostics(plan: LaunchPlan, job: JobConfig | None, options: LaunchOptions) -> None:
    """Print the ranks of `plan`, the all-reduce bandwidth, and the kernels that `job` would use."""
    run_path = options.get_run_directory(job.name if job else "doctor")
    missing_directories = [path for path in (run_path, *run_path.parents) if not path.exists()]
    with init_distributed(plan, options, {}, run_path) as distributed:
        run_path.mkdir(parents=True, exist_ok=True)
        marker_file = run_path / f".doctor-{distributed.all_gather_json(uuid.uuid4().hex)[0]}"
        if distributed.rank == 0:
            marker_file.touch()
        distributed.barrier()
        rows = distributed.all_gather_json(_describe_rank(distributed, is_shared=marker_file in run_path.iterdir()))
        marker_file.unlink(missing_ok=True)
        with suppress(OSError):
            for path in missing_directories:
                path.rmdir()
        if distributed.rank == 0:  # before connecting the backends, which may be what fails
            _print_ranks(distributed, rows, run_path)
        distributed.connect_backends(options.timeout)
        all_reduce_summary = _benchmark_all_reduce(distributed)
        if distributed.rank == 0:
            print(f"All-reduce: {all_reduce_summary}")
        kernels = _select_kernels(job, options, distributed) if job else "pass a JOB to select them for its shapes"
        if distributed.rank == 0:
            print(f"Kernels: {kernels}")


def _select_kernels(job: JobConfig, options: LaunchOptions, distributed: DistributedContext) -> str:
    """Check that the model fits, run and cache the kernel selection of `pretrain`, and return its description."""
    tokenizer = load_job_tokenizer(job)
    config = build_model_config(job, tokenizer.vocab_size, tokenizer.pad_token_id)
    require_training_memory(job, config, distributed)
    if distributed.device.type == "cpu":
        return KernelSelection(KernelConfig()).format_summary()
    selector = KernelSelector(job, config, plan_execution(job, config, distributed), distributed)
    return selector.select_kernels(options.get_cache_directory(job.name)).format_summary()


def _describe_rank(distributed: DistributedContext, is_shared: bool) -> dict[str, str]:
    """Return this rank's row of the table. `is_shared` is whether it sees rank 0's run directory."""
    device, on_gpu = distributed.device, distributed.device.type == "cuda"
    row = {
        "rank": str(distributed.rank),
        "host": distributed.rank_info.host,
        "device": f"{device} {torch.cuda.get_device_name(device)}" if on_gpu else str(device),
        "threads": str(distributed.thread_count),
        "interface": distributed.interface or "?",
        "run directory": "shared" if is_shared else "separate",
        "bertjob": __version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": version("transformers"),
    }
    if on_gpu:
        row["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return row


def _print_ranks(distributed: DistributedContext, rows: list[dict[str, str]], run_path: Path) -> None:
    table = Table(*rows[0], box=None)
    for row in rows:
        table.add_row(*map(sanitize_text, row.values()))
    Console(markup=False, highlight=False, width=200).print(table)
    lines = [distributed.format_summary(), *distributed.list_network_variables()]
    if all(row["run directory"] == "shared" for row in rows):
        lines.append(f"All ranks see the same run directory, {run_path}")
    else:
        lines.append(f"Not all ranks see the same run directory, {run_path}: each node will keep a copy of the run")
    for package in ("bertjob", "torch", "transformers"):
        if len({row[package] for row in rows}) > 1:
            lines.append(f"Warning: the ranks have different versions of {package}")
    print(sanitize_text("\n".join(lines)), flush=True)


def _benchmark_all_reduce(distributed: DistributedContext) -> str:
    """Check the result of an all-reduce, and return its median time and bandwidth as text."""
    durations = []
    for _ in range(ALL_REDUCE_REPEATS):
        values = torch.ones(ALL_REDUCE_ELEMENTS, device=distributed.device)
        distributed.all_reduce_counts(0)  # so that the ranks start together
        start_time = time.perf_counter()
        total = distributed.all_reduce_sum(values)[-1].item()
        durations.append(time.perf_counter() - start_time)
        if total != distributed.world_size:
            raise BertJobError(f"An all-reduce of ones over {distributed.world_size} ranks returned {total}")
    if distributed.world_size == 1:
        return "not needed by a single rank"
    seconds, megabytes = statistics.median(durations), values.nbytes / 1e6
    bandwidth = f"{megabytes / seconds / 1000:.2f} GB/s"
    return f"{megabytes:.0f} MB in {seconds * 1000:.1f} ms ({bandwidth}) with {distributed.backend}"
