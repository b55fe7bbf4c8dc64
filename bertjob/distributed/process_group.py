"""Initialization of torch.distributed, and the collectives. A single process is a group of world size 1."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import loky
import torch
import torch.distributed as dist
from torch import Tensor

from bertjob.config.options import LaunchOptions
from bertjob.distributed import nccl_environment, topology
from bertjob.distributed.gpu_support import require_supported_gpu
from bertjob.distributed.launchers import LauncherEnvironment, detect_launcher, read_restart_info
from bertjob.distributed.rendezvous import get_host_identity, is_loopback_only, open_listener, run_rendezvous
from bertjob.distributed.topology import RankInfo
from bertjob.distributed.wakeup import open_wakeup_socket
from bertjob.distributed.watchdog import Watchdog
from bertjob.distributed.workers import Worker, get_current_worker
from bertjob.errors import InputError, Stopped
from bertjob.logging_utils import set_console_rank

logger = logging.getLogger(__name__)

# Collectives time out this much later than heartbeats, because only the heartbeat error names the unresponsive rank.
COLLECTIVE_TIMEOUT_MARGIN_SECONDS = 3


@dataclass(frozen=True)
class LaunchPlan:
    """What this process knows about the launch before the rendezvous."""

    launcher: LauncherEnvironment
    gpu_count: int  # visible GPUs; 0 for a run on the CPU
    worker_count: int
    mode_description: str  # the reason for `worker_count`, for the log
    worker: Worker | None  # set if `run_workers` started this process

    @property
    def starts_workers(self) -> bool:
        """Whether this process supervises worker subprocesses instead of being a rank."""
        return self.worker_count > 1 and self.worker is None

    @property
    def has_launcher(self) -> bool:
        """Whether a known launcher or `run_workers` started this process."""
        return bool(self.worker) or self.launcher.name in ("torchrun", "Open MPI", "MPICH", "Slurm")


def plan_launch(options: LaunchOptions) -> LaunchPlan:
    """Detect the launcher and the GPUs, and return them with the worker count that follows from `options`."""
    launcher = detect_launcher(os.environ, options)
    gpu_count = torch.cuda.device_count() if options.device != "cpu" else 0
    if options.device == "cuda" and not gpu_count:
        raise InputError(f"--device cuda, but torch {torch.__version__} detects no GPU on {socket.gethostname()}")
    worker_count, mode_description = topology.choose_worker_count(launcher, options, gpu_count)
    return LaunchPlan(launcher, gpu_count, worker_count, mode_description, get_current_worker())


class DistributedContext:
    """This process's rank, device and thread count, and the collectives over all `ranks`.

    `all_gather_json` and `barrier` use the control connection of `watchdog`, which is None for a single rank. The
    tensor collectives use torch.distributed, and are no-ops before `connect_backends`.
    """

    def __init__(self, plan: LaunchPlan, ranks: list[RankInfo], watchdog: Watchdog | None) -> None:
        topology.check_ranks_match(ranks)
        self.plan = plan
        self.ranks = ranks
        self.watchdog = watchdog
        self.rank = ranks.index(watchdog.rank_info) if watchdog else 0
        self.world_size = len(ranks)
        self.rank_info = ranks[self.rank]
        self.local_ranks = [rank_info for rank_info in ranks if rank_info.network_id == self.rank_info.network_id]
        self.thread_count = topology.compute_thread_count(ranks, self.rank, loky.cpu_count(), os.environ)
        self.interface = topology.find_route_interface(ranks, self.rank, topology.list_interfaces())
        self.device = torch.device(f"cuda:{topology.assign_gpu_indices(ranks)[self.rank]}" if plan.gpu_count else "cpu")
        self.backend = "nccl" if plan.gpu_count else "gloo"
        self.restart_info = read_restart_info(os.environ)
        self.is_connected = False
        self._cpu_group: Any = None  # a gloo group if the default group uses NCCL; None selects the default group

    @property
    def is_single_node(self) -> bool:
        """Whether all ranks run on this node."""
        return len(self.local_ranks) == self.world_size

    def format_summary(self) -> str:
        """Return one log line with this rank's host, pid, launcher, device, backend and thread count."""
        node_count = len({rank_info.network_id for rank_info in self.ranks})
        nodes = "1 node" if node_count == 1 else f"{node_count} nodes"
        return (
            f"Rank {self.rank} of {self.world_size} on {self.rank_info.host}, process {self.rank_info.pid} "
            f"({nodes}, {self.plan.launcher.name}): {self.device}, {self.backend}, {self.thread_count} CPU threads. "
            f"{self.plan.mode_description}"
        )

    def list_network_variables(self) -> list[str]:
        """Return the effective NCCL and gloo settings as `NAME=value` lines, with secrets masked."""
        return nccl_environment.list_nccl_and_gloo_variables(os.environ)

    def set_traceback_file(self, file: TextIO) -> None:
        """Have the watchdog write this rank's stack traces to `file` when any rank fails or times out."""
        if self.watchdog:
            self.watchdog.traceback_file = file

    def set_abort_callback(self, callback: Callable[[str, int], None]) -> None:
        """Have the watchdog call `callback(message, exit_status)` with the first error before it ends this process."""
        if self.watchdog:
            self.watchdog.abort_callback = callback

    def all_gather_json(self, value: Any) -> list[Any]:
        """Return every rank's JSON-serializable `value`, in rank order. There is no timeout while they are alive."""
        return self.watchdog.all_gather_json(value) if self.watchdog else [value]

    def barrier(self) -> None:
        """Wait for all ranks, without a timeout while they are alive."""
        self.all_gather_json(None)

    def connect_backends(self, timeout_seconds: float) -> None:
        """Call `init_process_group` with `timeout_seconds` if there is more than one rank."""
        if self.world_size > 1:
            self.init_process_group(timeout_seconds)

    def init_process_group(self, timeout_seconds: float) -> None:
        """Initialize NCCL or gloo through a `TCPStore` on a free port. `timeout_seconds` is the heartbeat timeout."""
        timeout = timedelta(seconds=timeout_seconds + COLLECTIVE_TIMEOUT_MARGIN_SECONDS)
        is_master = self.rank == 0
        # Without a bound socket, a TCPStore would listen on every interface.
        listener = open_listener(0, loopback_only=self.is_single_node) if is_master else None
        port = self.all_gather_json(listener.getsockname()[1] if listener else None)[0]
        descriptor = listener.detach() if listener else None
        store = dist.TCPStore(
            self.rank_info.master_address, port, self.world_size, is_master, timeout, master_listen_fd=descriptor
        )
        gpu = self.device if self.plan.gpu_count else None
        dist.init_process_group(
            self.backend, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout, device_id=gpu
        )
        self._cpu_group = dist.new_group(backend="gloo", timeout=timeout) if gpu else None
        self.is_connected = True

    def all_reduce_counts(self, *counts: int) -> list[int]:
        """Return the sum of each of `counts` over all ranks. This uses gloo, so it does not synchronize with a GPU."""
        if not self.is_connected:
            return list(counts)
        totals = torch.tensor(counts)
        dist.all_reduce(totals, group=self._cpu_group)
        return totals.tolist()

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks in place, and return it."""
        if self.is_connected:
            dist.all_reduce(values)
        return values

    def broadcast_tensors(self, tensors: Iterable[Tensor], source_rank: int) -> None:
        """Overwrite each of `tensors` in place with its value on `source_rank`."""
        if self.is_connected:
            for tensor in tensors:
                dist.broadcast(tensor, source_rank)


def create_single_process_context(options: LaunchOptions) -> DistributedContext:
    """Return a context of world size 1 on the first device that `options` allow, whichever launcher is in use."""
    gpu_count = plan_launch(options).gpu_count
    plan = LaunchPlan(LauncherEnvironment(), gpu_count, worker_count=1, mode_description="", worker=None)
    distributed = DistributedContext(plan, [_build_rank_info(plan, shared_settings={})], watchdog=None)
    if plan.gpu_count:
        require_supported_gpu(distributed.device)
    return distributed


@contextmanager
def init_distributed(
    plan: LaunchPlan, options: LaunchOptions, shared_settings: dict[str, Any], output_directory: Path
) -> Iterator[DistributedContext]:
    """Run the rendezvous, configure this process and yield its context. An exception in the block aborts all ranks.

    `shared_settings` must be equal on all ranks. `output_directory` receives rank 0's address file and NCCL's traces.
    """
    rank_info = _build_rank_info(plan, shared_settings)
    launcher = (plan.worker or Worker()).apply_launch_id(plan.launcher)
    with ExitStack() as stack:
        watchdog, ranks = None, [rank_info]
        if rank_info.process_count * rank_info.worker_count > 1:
            wakeup_socket = stack.enter_context(open_wakeup_socket(is_loopback_only(launcher)))
            rank_info = replace(rank_info, wakeup_port=wakeup_socket.getsockname()[1])
            watchdog, ranks = run_rendezvous(launcher, rank_info, output_directory, options)
        try:
            distributed = DistributedContext(plan, ranks, watchdog)
            _configure_process(distributed, output_directory, stack)
            yield distributed
        except BaseException as error:
            is_collective_stop = isinstance(error, Stopped) and error.is_collective
            if watchdog and not is_collective_stop:
                watchdog.report_error_and_exit(error)
            raise
        finally:
            if watchdog:
                watchdog.close()
            if dist.is_initialized():
                dist.destroy_process_group()


def _build_rank_info(plan: LaunchPlan, shared_settings: dict[str, Any]) -> RankInfo:
    worker = plan.worker or Worker()
    host, network_id, machine_id = get_host_identity()
    return RankInfo(
        launcher_rank=plan.launcher.rank,
        process_count=plan.launcher.process_count,
        worker_index=worker.index,
        worker_count=worker.count,
        shared_settings=shared_settings,
        host=host,
        network_id=network_id,
        machine_id=machine_id,
        cpu_ids=sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(loky.cpu_count())),
        gpu_uuids=[str(torch.cuda.get_device_properties(index).uuid) for index in range(plan.gpu_count)],
        pid=os.getpid(),
    )


def _configure_process(distributed: DistributedContext, output_directory: Path, stack: ExitStack) -> None:
    """Set console logging, environment variables, threads and the GPU. `stack` restores the variables and stream."""
    set_console_rank(distributed.rank)
    if distributed.watchdog:
        distributed.watchdog.logs_to_console = distributed.rank_info == distributed.local_ranks[0]
    if distributed.plan.launcher.warning:
        logger.warning("%s", distributed.plan.launcher.warning)
    logs_directory = output_directory / "logs"
    stack.enter_context(
        nccl_environment.set_nccl_and_gloo_variables(distributed.is_single_node, distributed.interface, logs_directory)
    )
    torch.set_num_threads(distributed.thread_count)
    if distributed.plan.gpu_count:
        torch.cuda.set_device(distributed.device)
        require_supported_gpu(distributed.device)
        # A CUDA graph cannot be captured on the default stream, and DDP stays on the stream that it starts on.
        stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
