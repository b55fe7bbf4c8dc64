"""Launcher detection: rank, world size and master address, as pure functions of environment variables and options."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from urllib.parse import urlsplit

from bertjob.config.options import LaunchOptions
from bertjob.errors import InputError

Environment = Mapping[str, str]

GENERIC_LAUNCHER_NAME = "RANK and WORLD_SIZE"  # torch's variables, set by an unidentified launcher or by the user
MAX_PORT = 65535


@dataclass(frozen=True)
class LauncherEnvironment:
    """What the launcher reports about this process.

    `rank` and the counts refer to launched processes, each of which may start several workers. None means unknown.
    """

    name: str = "no launcher"
    rank: int = 0
    process_count: int = 1
    local_process_count: int | None = 1
    node_count: int | None = None
    launch_id: str = ""  # equal in all processes of this launch, and unique to it
    master_hosts: tuple[str, ...] = ()  # candidates for rank 0's host
    master_port: int | None = None
    agent_store_address: tuple[str, int] | None = None  # torchrun's TCPStore, which occupies MASTER_PORT
    pmi_descriptor: int | None = None  # the socket to MPICH's process manager
    sync_file: str | None = None  # from --init-method file://PATH
    warning: str = ""

    @property
    def is_single_node(self) -> bool:
        """Whether all processes are known to run on this node."""
        return self.process_count in (1, self.local_process_count)

    @property
    def has_one_process_per_node(self) -> bool:
        """Whether this is the only process on its node, and no other node is known to have more."""
        return self.local_process_count == 1 and self.node_count in (None, self.process_count)


@dataclass(frozen=True)
class RestartInfo:
    """Distinguishes an automatic restart or requeue of a command from a manual rerun."""

    agent_id: str  # constant across torchrun's restarts within one allocation
    submission_id: str  # constant across requeues too
    restart_count: int
    requeue_count: int


def detect_launcher(environment: Environment, options: LaunchOptions) -> LauncherEnvironment:
    """Return the innermost launcher that `environment` shows, combined with the rank and address in `options`.

    An inner launcher inherits the outer one's variables, so the rank and all counts are taken from a single launcher.
    """
    detectors = (_detect_torch_launcher, _detect_open_mpi, _detect_mpich, _detect_slurm)  # innermost first
    candidates = [candidate for detect in detectors if (candidate := detect(environment))]
    if len(candidates) > 1 and candidates[0].name == GENERIC_LAUNCHER_NAME:
        inner, outer = candidates[:2]
        if (inner.rank, inner.process_count) == (outer.rank, outer.process_count):
            candidates.pop(0)
        elif inner.process_count <= outer.process_count:
            raise InputError(
                f"RANK={inner.rank} and WORLD_SIZE={inner.process_count} contradict {outer.name}, which started this "
                f"process as rank {outer.rank} of {outer.process_count}. Unset them"
            )
    launcher = candidates[0] if candidates else _create_default_launcher(environment)
    launcher = _apply_rank_options(launcher, options)
    _check_rank_range(launcher)
    return _resolve_master_address(launcher, environment, options)


def read_restart_info(environment: Environment) -> RestartInfo:
    """Return the restart and requeue state that torchrun, Slurm or Azure ML recorded in `environment`."""
    # A torchrun agent keeps one log directory for all its attempts: DIRECTORY/attempt_N/LOCAL_RANK/error.json.
    error_file_parents = PurePath(environment.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return RestartInfo(
        agent_id=str(error_file_parents[2]) if len(error_file_parents) > 3 else "",
        submission_id=environment.get("SLURM_JOB_ID") or environment.get("AZUREML_RUN_ID", ""),
        restart_count=_read_integer(environment, "TORCHELASTIC_RESTART_COUNT") or 0,
        # Azure ML has no counter, but it reruns a job's command only after a preemption.
        requeue_count=_read_integer(environment, "SLURM_RESTART_COUNT") or int("AZUREML_RUN_ID" in environment),
    )


def _read_integer(environment: Environment, variable: str) -> int | None:
    """Return the value of `variable` as an integer, or None if it is unset or empty."""
    try:
        return int(environment[variable]) if environment.get(variable) else None
    except ValueError:
        raise InputError(f"{variable} must be an integer, not {environment[variable]!r}") from None


def _read_rank_and_count(environment: Environment, rank_variable: str, count_variable: str) -> tuple[int, int]:
    rank = _read_integer(environment, rank_variable)
    process_count = _read_integer(environment, count_variable)
    if rank is None or process_count is None:
        missing_variable = rank_variable if rank is None else count_variable
        raise InputError(f"{rank_variable} and {count_variable} must both be set, but {missing_variable} is missing")
    return rank, process_count


def _read_first_slurm_node(environment: Environment, variable: str) -> tuple[str, ...]:
    """Return the first host of the node list in `variable`: `("gpu07",)` for `gpu[07-09,12],cpu1`, `()` if unset."""
    first_node = re.sub(r"\[(\w+)[^]]*]", r"\1", environment.get(variable, "")).partition(",")[0]
    return (first_node,) if first_node else ()


def _detect_torch_launcher(environment: Environment) -> LauncherEnvironment | None:
    """Detect torchrun, Azure ML's PyTorch launcher, or anything else that sets `RANK` and `WORLD_SIZE`."""
    if not environment.get("RANK"):
        return None
    local_rank = _read_integer(environment, "LOCAL_RANK")
    local_process_count = _read_integer(environment, "LOCAL_WORLD_SIZE")
    if local_process_count and (local_rank or 0) >= local_process_count:
        raise InputError(f"LOCAL_RANK={local_rank} contradicts LOCAL_WORLD_SIZE={local_process_count}")
    if "TORCHELASTIC_RUN_ID" in environment:
        name = "torchrun"
    elif "AZUREML_RUN_ID" in environment:
        name = "Azure ML"
    else:
        name = GENERIC_LAUNCHER_NAME
    rank, process_count = _read_rank_and_count(environment, "RANK", "WORLD_SIZE")
    return LauncherEnvironment(
        name,
        rank,
        process_count,
        local_process_count=local_process_count,
        node_count=_read_integer(environment, "GROUP_WORLD_SIZE"),
        launch_id=environment.get("TORCHELASTIC_RUN_ID", ""),
    )


def _detect_open_mpi(environment: Environment) -> LauncherEnvironment | None:
    if "OMPI_COMM_WORLD_RANK" not in environment:
        return None
    rank, process_count = _read_rank_and_count(environment, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # If mpirun's host runs any rank, it runs rank 0. In a batch job, that host is the job's first node.
    mpirun_uri = re.search(r"tcp://([\d.,]+)", environment.get("OMPI_MCA_orte_hnp_uri", ""))
    mpirun_addresses = mpirun_uri[1].split(",") if mpirun_uri else []
    return LauncherEnvironment(
        "Open MPI",
        rank,
        process_count,
        local_process_count=_read_integer(environment, "OMPI_COMM_WORLD_LOCAL_SIZE"),
        node_count=_read_integer(environment, "OMPI_MCA_orte_num_nodes"),
        launch_id=environment.get("OMPI_MCA_orte_precondition_transports") or environment.get("PMIX_NAMESPACE", ""),
        master_hosts=(*_read_first_slurm_node(environment, "SLURM_JOB_NODELIST"), *mpirun_addresses),
    )


def _detect_mpich(environment: Environment) -> LauncherEnvironment | None:
    if "PMI_RANK" not in environment or "MPI_LOCALRANKID" not in environment:  # srun --mpi=pmi2 sets only the first
        return None
    rank, process_count = _read_rank_and_count(environment, "PMI_RANK", "PMI_SIZE")
    return LauncherEnvironment(
        "MPICH",
        rank,
        process_count,
        local_process_count=_read_integer(environment, "MPI_LOCALNRANKS"),
        pmi_descriptor=_read_integer(environment, "PMI_FD"),
    )


def _detect_slurm(environment: Environment) -> LauncherEnvironment | None:
    if "SLURM_PROCID" not in environment or "SLURM_STEP_NUM_TASKS" not in environment:  # a batch script has no step
        return None
    rank, process_count = _read_rank_and_count(environment, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    # The task counts are run-length encoded: "2(x3),1" expands to [2, 2, 2, 1].
    encoded_counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks_per_node = [int(count) for count, repeats in encoded_counts for _ in range(int(repeats or 1))]
    node_index = _read_integer(environment, "SLURM_NODEID") or 0
    return LauncherEnvironment(
        "Slurm",
        rank,
        process_count,
        local_process_count=tasks_per_node[node_index] if 0 <= node_index < len(tasks_per_node) else None,
        node_count=len(tasks_per_node) or None,
        launch_id=".".join(environment.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")),
        master_hosts=_read_first_slurm_node(environment, "SLURM_STEP_NODELIST"),
    )


def _create_default_launcher(environment: Environment) -> LauncherEnvironment:
    """Describe a process that no launcher started, with a warning if Slurm allocated more than one task."""
    task_count = _read_integer(environment, "SLURM_NTASKS") or 1
    if task_count > 1:
        return LauncherEnvironment(
            warning=f"Slurm allocated {task_count} tasks, but only this one runs. Put srun before the command"
        )
    return LauncherEnvironment()


def _apply_rank_options(launcher: LauncherEnvironment, options: LaunchOptions) -> LauncherEnvironment:
    """Apply `--rank` and `--world-size`, which must agree with a `launcher` that started several processes."""
    if options.rank is None and options.world_size is None:
        return launcher
    if options.rank is None or options.world_size is None:
        missing_option = "--rank" if options.rank is None else "--world-size"
        raise InputError(f"--rank and --world-size must be passed together, but {missing_option} is missing")
    if launcher.process_count == 1:
        return LauncherEnvironment(
            "--rank and --world-size", options.rank, options.world_size, local_process_count=None
        )
    if (options.rank, options.world_size) != (launcher.rank, launcher.process_count):
        raise InputError(
            f"--rank {options.rank} --world-size {options.world_size} contradict {launcher.name}, which started "
            f"this process as rank {launcher.rank} of {launcher.process_count}. Omit both options"
        )
    return launcher


def _check_rank_range(launcher: LauncherEnvironment) -> None:
    local_count = launcher.local_process_count
    is_rank_valid = 0 <= launcher.rank < launcher.process_count
    is_local_count_valid = 1 <= (local_count or 1) <= launcher.process_count
    if not (is_rank_valid and is_local_count_valid):
        local_detail = f", with {local_count} on this node," if local_count else ""
        raise InputError(
            f"{launcher.name}: rank {launcher.rank} of {launcher.process_count} processes{local_detail} is out of range"
        )


def _resolve_master_address(
    launcher: LauncherEnvironment, environment: Environment, options: LaunchOptions
) -> LauncherEnvironment:
    """Return `launcher` with rank 0's address. `options` override `environment`, which overrides the detected hosts."""
    host = environment.get("MASTER_ADDR")
    port = _read_integer(environment, "MASTER_PORT")
    if options.init_method == "env://" and not (host and port):
        raise InputError(f"--init-method env:// needs MASTER_ADDR and MASTER_PORT, but they are {host!r} and {port!r}")
    if host and port and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        launcher = replace(launcher, agent_store_address=(host, port))
        host, port = None, None
    host = options.master_addr or host
    if options.master_port is not None:
        port = options.master_port
    if options.init_method not in (None, "env://"):
        if options.master_addr or options.master_port:
            raise InputError(
                f"--init-method {options.init_method} already locates the master. Omit --master-addr and --master-port"
            )
        if options.init_method.startswith("file://"):
            return replace(launcher, sync_file=options.init_method.removeprefix("file://"), master_hosts=())
        host, port = _parse_tcp_url(options.init_method)
    if port is not None and not 1 <= port <= MAX_PORT:
        raise InputError(
            f"The master port (--master-port, --init-method or MASTER_PORT) must be from 1 to {MAX_PORT}, not {port}"
        )
    # AZ_BATCH_MASTER_NODE is HOST:PORT, but that port belongs to Azure Batch.
    host = host or environment.get("AZ_BATCH_MASTER_NODE", "").partition(":")[0]
    return replace(launcher, master_hosts=(host,) if host else launcher.master_hosts, master_port=port)


def _parse_tcp_url(url: str) -> tuple[str, int]:
    if not re.fullmatch(r"tcp://(\[[\w:.%]+]|[\w.-]+):\d+/?", url):
        raise InputError(f"--init-method must be env://, tcp://HOST:PORT or file://PATH, not {url!r}")
    return str(urlsplit(url).hostname), int(url.rstrip("/").rpartition(":")[2])
