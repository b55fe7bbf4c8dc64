"""Launcher detection and the worker count, from environment variables recorded under the real launchers."""

import pytest

from bertjob.config.options import LaunchOptions
from bertjob.distributed.launchers import detect_launcher
from bertjob.distributed.topology import choose_worker_count
from bertjob.errors import InputError

SLURM_BATCH = (
    "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NNODES=2 SLURM_JOB_NODELIST=node[1-2] SLURM_NODELIST=node[1-2]"
)
SLURM_STEP = (
    f"{SLURM_BATCH} SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) "
    "SLURM_STEP_NODELIST=node[1-2]"
)
SLURM_SECOND_TASK = f"{SLURM_STEP} SLURM_PROCID=1 SLURM_NODEID=1"
SLURM_UNEVEN_NODES = (
    f"{SLURM_STEP} SLURM_PROCID=4 SLURM_NODEID=2 SLURM_STEP_NUM_TASKS=5 SLURM_STEP_TASKS_PER_NODE=2(x2),1 "
    "SLURM_STEP_NODELIST=r[2-3]g[07,09],cpu1"
)
OPEN_MPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_MCA_orte_precondition_transports=abc"
OPEN_MPI_FIRST_NODE = f"{SLURM_BATCH} SLURM_NTASKS=4 {OPEN_MPI} OMPI_COMM_WORLD_RANK=1"
OPEN_MPI_SECOND_NODE = (
    f"{SLURM_BATCH} SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NODELIST=node2 {OPEN_MPI} OMPI_COMM_WORLD_RANK=2"
)
TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=m MASTER_PORT=9"
NO_LAUNCHER = ("no launcher", 0, 1, 1, ())

# Each case is (variables, expected (name, rank, process_count, local_process_count, master_hosts)).
DETECTION_CASES = {
    "empty environment": ("", NO_LAUNCHER),
    "sbatch without srun": (f"{SLURM_BATCH} SLURM_NTASKS=4", NO_LAUNCHER),
    "sbatch without -n": (SLURM_BATCH, NO_LAUNCHER),
    "salloc": ("SLURM_JOB_ID=7 SLURM_NTASKS=4", NO_LAUNCHER),
    "srun on the second node": (
        f"{SLURM_BATCH} SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1 SLURM_STEP_NODELIST=node2",
        ("Slurm", 0, 1, 1, ("node2",)),
    ),
    "torchrun under srun": (f"{SLURM_SECOND_TASK} {TORCHRUN}", ("torchrun", 3, 4, 2, ("m",))),
    "mpirun in sbatch, first node": (OPEN_MPI_FIRST_NODE, ("Open MPI", 1, 4, 2, ("node1",))),
    "mpirun in sbatch, second node": (OPEN_MPI_SECOND_NODE, ("Open MPI", 2, 4, 2, ("node1",))),
    "mpiexec in sbatch": (
        f"{SLURM_SECOND_TASK} SLURM_NTASKS=4 PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
        ("MPICH", 3, 4, 2, ()),
    ),
    "srun --mpi=pmi2": (f"{SLURM_SECOND_TASK} PMI_RANK=1 PMI_SIZE=2 PMI_FD=9", ("Slurm", 1, 2, 1, ("node1",))),
    "uneven nodes": (SLURM_UNEVEN_NODES, ("Slurm", 4, 5, 1, ("r2g07",))),
    "Azure ML MPI": (
        f"{OPEN_MPI} OMPI_COMM_WORLD_RANK=2 AZ_BATCH_MASTER_NODE=master:6000",
        ("Open MPI", 2, 4, 2, ("master",)),
    ),
    "Azure ML PyTorch": (
        "AZUREML_RUN_ID=a RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1 MASTER_ADDR=m MASTER_PORT=6105",
        ("Azure ML", 5, 8, None, ("m",)),
    ),
}


def detect_from_variables(variables, **options):
    """Call `detect_launcher` on `variables`, a string of `NAME=value` assignments in which the last one wins."""
    environment = dict(assignment.split("=", 1) for assignment in variables.split())
    return detect_launcher(environment, LaunchOptions(**options))


@pytest.mark.parametrize("case", DETECTION_CASES)
def test_detect_launcher_reads_the_innermost_launcher(case):
    variables, expected = DETECTION_CASES[case]
    launcher = detect_from_variables(variables)
    actual = launcher.name, launcher.rank, launcher.process_count, launcher.local_process_count, launcher.master_hosts
    assert actual == expected
    assert launcher.master_port != 6000  # Azure Batch's port
    assert ("srun" in launcher.warning) == (case in ("sbatch without srun", "salloc"))


def test_launch_id_is_equal_on_all_nodes_and_changes_after_requeue():
    def detect_launch_id(variables):
        return detect_from_variables(variables).launch_id

    assert detect_launch_id(OPEN_MPI_FIRST_NODE) == detect_launch_id(OPEN_MPI_SECOND_NODE)
    assert detect_launch_id(SLURM_STEP) == detect_launch_id(SLURM_SECOND_TASK)
    assert detect_launch_id(SLURM_SECOND_TASK) != detect_launch_id(f"{SLURM_STEP} SLURM_RESTART_COUNT=1")


@pytest.mark.parametrize(
    ("variables", "options", "expected_error"),
    [
        ("RANK=2 WORLD_SIZE=2", {}, "rank 2 of 2 processes is out of range"),
        ("RANK=0", {}, "must both be set, but WORLD_SIZE is missing"),
        ("RANK=x WORLD_SIZE=2", {}, "RANK must be an integer, not 'x'"),
        (f"RANK=0 WORLD_SIZE=1 {SLURM_SECOND_TASK}", {}, "contradict Slurm"),
        (f"{TORCHRUN} LOCAL_RANK=2", {}, "LOCAL_WORLD_SIZE"),
        (TORCHRUN, {"rank": 0, "world_size": 2}, "contradict torchrun"),
        ("", {"rank": 1}, "must be passed together, but --world-size is missing"),
        ("", {"init_method": "env://"}, "needs MASTER_ADDR"),
        ("", {"init_method": "tcp://host"}, "tcp://HOST:PORT"),
        ("MASTER_PORT=70000", {}, "65535"),
    ],
)
def test_detect_launcher_rejects_invalid_or_contradictory_settings(variables, options, expected_error):
    with pytest.raises(InputError, match=expected_error):
        detect_from_variables(variables, **options)


@pytest.mark.parametrize(
    ("variables", "gpu_count", "devices", "expected_count"),
    [
        ("", 8, None, 8),
        ("", 8, 1, 1),
        ("", 0, 3, 3),
        (SLURM_STEP, 4, None, 4),
        (TORCHRUN, 2, None, 1),
        (SLURM_UNEVEN_NODES, 2, None, 1),
    ],
)
def test_worker_count_follows_launcher_gpus_and_devices_option(variables, gpu_count, devices, expected_count):
    launcher = detect_from_variables(variables)
    worker_count, description = choose_worker_count(launcher, LaunchOptions(devices=devices), gpu_count)
    assert worker_count == expected_count
    assert description.startswith("Multi-GPU" if expected_count > 1 else "Single device")
