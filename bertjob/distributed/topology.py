"""Each rank's device, CPU threads and network interface, as pure functions of the ranks' `RankInfo`."""

import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from bertjob.config.options import LaunchOptions
from bertjob.distributed.launchers import Environment, LauncherEnvironment
from bertjob.errors import InputError

LOOPBACK_ADDRESS = "127.0.0.1"
VIRTUAL_INTERFACE_PREFIXES = ("lo", "docker", "veth", "virbr")


@dataclass(frozen=True)
class RankInfo:
    """What one rank reports at the rendezvous, before it has a global rank."""

    launcher_rank: int  # assigned by the launcher
    process_count: int
    worker_index: int  # among the workers that one launched process starts
    worker_count: int
    shared_settings: dict[str, Any]  # must be equal on all ranks
    host: str
    network_id: str  # equal for ranks that share a loopback interface
    machine_id: str  # equal for ranks that share CPU cores
    cpu_ids: list[int]  # the affinity mask
    gpu_uuids: list[str]  # of the visible GPUs; empty for a run on the CPU
    pid: int
    local_address: str = LOOPBACK_ADDRESS  # this rank's end of the control connection
    master_address: str = LOOPBACK_ADDRESS  # rank 0's end
    wakeup_port: int = 0

    def __str__(self) -> str:
        return f"rank {self._process_label} on {self.host}"

    @property
    def _process_label(self) -> str:
        return (
            f"{self.launcher_rank} (worker {self.worker_index})" if self.worker_count > 1 else str(self.launcher_rank)
        )

    def format_process(self, global_rank: int | None = None) -> str:
        """Return a name such as `Rank 1 on node2 (pid 4312)`, with the launcher's rank if `global_rank` is None."""
        label = self._process_label if global_rank is None else global_rank
        return f"Rank {label} on {self.host} (pid {self.pid})"


def choose_worker_count(launcher: LauncherEnvironment, options: LaunchOptions, gpu_count: int) -> tuple[int, str]:
    """Return how many ranks this process runs with `gpu_count` visible GPUs, and a log message with the reason."""
    if options.devices:
        if 0 < gpu_count < options.devices:
            raise InputError(f"--devices {options.devices}, but only {gpu_count} GPUs are visible to this process")
        worker_count = options.devices
        reason = f"set by --devices {options.devices}"
    elif gpu_count > 1 and launcher.has_one_process_per_node:
        worker_count = gpu_count
        reason = f"this is the only process on its node, and {gpu_count} GPUs are visible (--devices 1 overrides)"
    elif launcher.process_count > 1:
        worker_count = 1
        reason = f"{launcher.name} started {launcher.process_count} processes"
    else:
        worker_count = 1
        reason = "one GPU is visible" if gpu_count else "running on the CPU"
    mode = "Multi-GPU mode" if worker_count > 1 else "Single device per process"
    return worker_count, f"{mode}: {reason}"


def check_ranks_match(ranks: list[RankInfo]) -> None:
    """Raise `InputError` unless all `ranks` have the same shared settings, and all or none of them have a GPU."""
    master = ranks[0]
    for rank_info in ranks:
        actual, expected = rank_info.shared_settings, master.shared_settings
        differing_keys = sorted(key for key in actual | expected if actual.get(key) != expected.get(key))
        if differing_keys:
            differences = ", ".join(
                f"{key} ({actual.get(key, 'default')} and {expected.get(key, 'default')})" for key in differing_keys
            )
            raise InputError(f"The ranks have different jobs: {rank_info} and {master} differ in {differences}")
        if bool(rank_info.gpu_uuids) != bool(master.gpu_uuids):
            raise InputError(
                f"Only one of {master} and {rank_info} has a GPU. Allocate one to every rank, or pass --device cpu"
            )


def assign_gpu_indices(ranks: list[RankInfo]) -> list[int]:
    """Return the CUDA device index of each of `ranks`, or raise `InputError` if two would use the same GPU.

    Ranks with the same visible GPUs are assigned round-robin, so a rank that Slurm bound to one GPU gets index 0.
    """
    gpu_indices: list[int] = []
    ranks_by_gpu: dict[str, RankInfo] = {}
    for rank, rank_info in enumerate(ranks):
        visible_gpus = rank_info.gpu_uuids
        gpu_index = sum(previous.gpu_uuids == visible_gpus for previous in ranks[:rank]) % len(visible_gpus)
        assigned_rank = ranks_by_gpu.setdefault(visible_gpus[gpu_index], rank_info)
        if assigned_rank is not rank_info:
            raise InputError(
                f"{assigned_rank} and {rank_info} would share a GPU, which NCCL does not allow. Start one rank for "
                f"each GPU ({len(visible_gpus)} visible here), or pass --device cpu"
            )
        gpu_indices.append(gpu_index)
    return gpu_indices


def compute_thread_count(ranks: list[RankInfo], rank: int, cpu_quota: int, environment: Environment) -> int:
    """Return the CPU thread count of `rank`: the user's `OMP_NUM_THREADS`, or else an equal part of its cores.

    The cores, capped at the container's `cpu_quota`, are divided among the `ranks` with the same machine and affinity.
    """
    requested = environment.get("OMP_NUM_THREADS", "")
    # torchrun sets OMP_NUM_THREADS=1 whenever it starts several processes.
    is_torchrun_default = (
        requested == "1" and "TORCHELASTIC_RUN_ID" in environment and environment.get("LOCAL_WORLD_SIZE", "1") != "1"
    )
    if requested.isdecimal() and int(requested) and not is_torchrun_default:
        return int(requested)
    machine_id, cpu_ids = ranks[rank].machine_id, ranks[rank].cpu_ids
    sharing_rank_count = sum(other.machine_id == machine_id and other.cpu_ids == cpu_ids for other in ranks)
    return max(min(len(cpu_ids), cpu_quota) // sharing_rank_count, 1)


def list_interfaces() -> dict[str, list[str]]:
    """Return the IP addresses of each network interface that is up, by interface name."""
    states = psutil.net_if_stats()
    return {
        interface: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for interface, entries in psutil.net_if_addrs().items()
        if interface not in states or states[interface].isup
    }


def list_reachable_addresses() -> list[str]:
    """Return the addresses at which other hosts may reach this one: physical interfaces first, then IPv4 first.

    The host name is not used, because it may resolve to 127.0.1.1.
    """
    candidates = [
        (interface.startswith(VIRTUAL_INTERFACE_PREFIXES), ipaddress.ip_address(address))
        for interface, addresses in list_interfaces().items()
        for address in addresses
    ]
    candidates.sort(key=lambda candidate: (candidate[0], candidate[1].version))
    return [str(address) for _, address in candidates if not (address.is_loopback or address.is_link_local)]


def find_route_interface(ranks: list[RankInfo], rank: int, interfaces: Mapping[str, list[str]]) -> str | None:
    """Return the name in `interfaces` through which `rank` reaches the other `ranks`, or None if none matches."""
    remote_ranks = [rank_info for rank_info in ranks if rank_info.network_id != ranks[0].network_id]
    if ranks[rank] in remote_ranks:
        address = ranks[rank].local_address
    elif remote_ranks:  # on rank 0's node, use the address that another node connected to
        address = remote_ranks[0].master_address
    else:
        address = LOOPBACK_ADDRESS
    return next((interface for interface, addresses in interfaces.items() if address in addresses), None)
