"""Real launchers on one and two simulated hosts. Every launch must reproduce the single-process loss curve."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from example_records import restore_input_ids
from hosts import create_hosts, run_slurm_cluster
from support import (
    FP32_NO_DROPOUT,
    ROOT,
    UNLIMITED_STEPS,
    approx_loss_curve,
    list_checkpoints,
    read_last_step,
    read_log,
    read_loss_curve,
    read_metrics,
    read_pid,
    run_cli,
    wait_until,
)

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster")]
RUN_PATH = Path("runs/test")
PRETRAIN_COMMAND = "bertjob pretrain job.json --device cpu"
MPICH_COMMAND = "mpiexec.mpich -launcher rsh -launcher-exec {rsh}"
LONG_RUN = {"training.total_training_steps": 400, "training.validation_steps": 400, "training.checkpoint_steps": 400}

# Each case is (world size, node count, launcher command). The pretrain command replaces "{}", or else is appended.
LAUNCH_CASES = {
    "torchrun": (2, 1, "torchrun --standalone --nproc-per-node 2 -m"),
    "torch.distributed.launch": (2, 1, "python -m torch.distributed.launch --nproc-per-node 2 -m"),
    "Open MPI": (2, 1, "mpirun.openmpi -n 2"),
    "MPICH": (2, 1, "mpiexec.mpich -n 2"),
    "srun": (2, 1, "srun -N1 -n2 -w node2"),
    "Open MPI 2+1": (3, 2, "mpirun.openmpi -H node1:2,node2:1 -n 3 -x PATH"),
    "MPICH 2+1": (3, 2, f"{MPICH_COMMAND} -hosts node1,node2 -n 3"),
    "srun 2+1": (3, 2, "srun -N2 -n3 --mpi=pmi2"),
    "torchrun under srun": (
        2,
        2,
        "srun -N2 -n2 torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29400 -m",
    ),
    "mpirun in sbatch": (2, 2, "sbatch --wait -N2 -n2 --wrap 'mpirun.openmpi {}'"),
    "sbatch without srun": (1, 1, "sbatch --wait -N2 -n4 --wrap '{}'"),
}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with create_hosts(tmp_path_factory.mktemp("hosts")) as hosts, run_slurm_cluster(hosts):
        yield hosts


@pytest.fixture
def debian_hosts(hosts):
    """Hosts on which the local host name resolves to 127.0.1.1, as it does by default on Debian."""
    hosts.write_hosts_files(hostname_is_loopback=True)
    yield hosts
    hosts.write_hosts_files(hostname_is_loopback=False)


def start_shell_command(hosts, command, host="node1", **environment):
    """Start `command` in bash on `host`, with "{rsh}" replaced by the remote shell script, and return its `Process`."""
    command = command.replace("{rsh}", str(hosts.rsh_script))
    return hosts.start_process(host, "bash", "-c", f"exec {command}", environment=environment)


def start_on_each_host(hosts, *commands):
    """Start the first of `commands` on node1 and the second on node2, and return their processes."""
    return [start_shell_command(hosts, command, f"node{index + 1}") for index, command in enumerate(commands)]


def assert_matches_reference(reference_run, world_size, node_count, run_path=RUN_PATH):
    """Assert that the run has the loss curve of `reference_run`, and that each rank logged the expected topology."""
    assert read_loss_curve(run_path) == approx_loss_curve(reference_run)
    assert len(list(run_path.glob("logs/rank-*.log"))) == world_size
    for rank in range(world_size):
        log_text = read_log(run_path, rank)
        assert f"Rank {rank} of {world_size} " in log_text
        assert f"({node_count} node" in log_text
        assert "NCCL_DEBUG=WARN" in log_text
        assert f"GLOO_SOCKET_IFNAME={'lo' if node_count == 1 else 'eth0'}\n" in log_text
        assert f"NCCL_SOCKET_IFNAME={'lo' if node_count == 1 else '^lo,docker,veth,virbr'}\n" in log_text
    assert not list(run_path.glob(".master-*"))


def list_checkpoint_steps(run_path):
    return [int(path.name.removeprefix("step-")) for path in list_checkpoints(run_path)]


def has_exited(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def submit_sbatch_script(hosts):
    """Submit `scripts/slurm.sbatch`, wait for its first training step, and return the Slurm job id."""
    script = ROOT / "scripts/slurm.sbatch"
    job_id = hosts.run_command("sbatch", "--parsable", "-N2", "-n2", script, "job.json", "--restart", "--device=cpu")
    wait_until(lambda: read_last_step(RUN_PATH))
    return job_id


def read_job_field(hosts, job_id, field):
    """Return the value of `field` in the output of `scontrol show job`."""
    return hosts.run_command("scontrol", "show", "job", job_id).partition(f" {field}=")[2].split()[0]


@pytest.mark.parametrize("case", LAUNCH_CASES)
def test_standard_launcher_command_matches_single_process(hosts, write_job_file, reference_run, case):
    world_size, node_count, launcher_command = LAUNCH_CASES[case]
    write_job_file(FP32_NO_DROPOUT)
    template = launcher_command if "{}" in launcher_command else launcher_command + " {}"
    start_shell_command(hosts, template.replace("{}", PRETRAIN_COMMAND)).wait_for_exit()
    assert_matches_reference(reference_run, world_size, node_count)


def test_torchrun_script_runs_uneven_nodes_whose_hostnames_resolve_to_loopback(
    debian_hosts, write_job_file, reference_run
):
    write_job_file(FP32_NO_DROPOUT)
    commands = [
        f"env RANKS_PER_NODE={rank_count} {ROOT}/scripts/torchrun.sh 2 {node_rank} node1 job.json --device cpu"
        for node_rank, rank_count in enumerate([2, 1])
    ]
    for process in start_on_each_host(debian_hosts, *commands):
        process.wait_for_exit()
    assert_matches_reference(reference_run, world_size=3, node_count=2)


def test_mpirun_script_with_two_devices_per_host_checkpoints_on_sigterm(debian_hosts, write_job_file):
    write_job_file(FP32_NO_DROPOUT, LONG_RUN)
    command = f"env MPIRUN=mpirun.openmpi {ROOT}/scripts/mpirun.sh node1,node2 job.json --device cpu --devices 2"
    process = start_shell_command(debian_hosts, command)
    wait_until(lambda: read_last_step(RUN_PATH) >= 8, process)
    process.popen.terminate()
    process.wait_for_exit(75)
    last_step = read_last_step(RUN_PATH)
    assert list_checkpoint_steps(RUN_PATH) == [last_step]
    assert "Rank 3 of 4 on node2" in read_log(RUN_PATH, 3)
    assert "Multi-GPU mode" in read_log(RUN_PATH, 3)
    run_cli("pretrain", "job.json", "--output-dir=single_process", "--stop-at-step", last_step, status=75)
    assert read_loss_curve(RUN_PATH) == pytest.approx(read_loss_curve("single_process"), rel=1e-3)


def test_concurrent_launches_do_not_join_each_other(debian_hosts, write_job_file, reference_run):
    write_job_file(FP32_NO_DROPOUT)
    launcher_commands = {
        "mpich": f"{MPICH_COMMAND} -hosts node1,node2 -n 2",
        "open_mpi": "mpirun.openmpi -H node1,node2 -x PATH",
    }
    processes = [
        start_shell_command(debian_hosts, f"{launcher_command} {PRETRAIN_COMMAND} --output-dir {run_name}")
        for run_name, launcher_command in launcher_commands.items()
    ]
    for process in processes:
        process.wait_for_exit()
    for run_name in launcher_commands:
        assert_matches_reference(reference_run, world_size=2, node_count=2, run_path=Path(run_name))


def test_hosts_with_separate_run_directories_resume_from_latest_checkpoint(debian_hosts, write_job_file, reference_run):
    write_job_file(FP32_NO_DROPOUT)
    pretrain = f"exec {PRETRAIN_COMMAND} --output-dir $(hostname)/run"
    start_shell_command(debian_hosts, f"srun -N2 -n2 sh -c '{pretrain} --stop-at-step 3'").wait_for_exit(75)
    run_cli("pretrain", "job.json", "--output-dir=node2/run", "--stop-at-step=5", status=75)
    start_shell_command(debian_hosts, f"mpirun.openmpi -H node1,node2 -x PATH sh -c '{pretrain}'").wait_for_exit()
    assert "node2/run/checkpoints/step-0000005" in read_log("node1/run")
    for host in ("node1", "node2"):
        assert read_loss_curve(f"{host}/run") == approx_loss_curve(reference_run)
        assert Path(host, "prepared").is_dir()
        assert Path(host, "run/model").is_dir()


def test_different_data_on_two_hosts_is_rejected(hosts, write_job_file, corpus_file):
    write_job_file()
    for host in ("node1", "node2"):
        Path(f"{host}.txt").write_text(corpus_file.read_text() + host)
    pretrain = f"exec {PRETRAIN_COMMAND} --set data.datasets.text=$(hostname).txt"
    process = start_shell_command(hosts, f"{MPICH_COMMAND} -hosts node1,node2 -n 2 sh -c '{pretrain}'")
    assert "on node2 have different files: the data's fingerprint" in process.wait_for_exit(None)
    assert not read_metrics(RUN_PATH)


@pytest.mark.parametrize("init_method", ["tcp://node1:29600", "file://$PWD/sync"])
def test_manually_assigned_ranks_join_through_init_method(hosts, write_job_file, reference_run, init_method):
    write_job_file(FP32_NO_DROPOUT)
    Path("sync").write_text("bertjob,stale-launch-key,other-network,29601,10.77.0.1")
    commands = [f"{PRETRAIN_COMMAND} --rank {rank} --world-size 2 --init-method {init_method}" for rank in (0, 1)]
    for process in start_on_each_host(hosts, *commands):
        process.wait_for_exit()
    assert_matches_reference(reference_run, world_size=2, node_count=2)


def test_single_node_listens_only_on_loopback_and_killed_rank_aborts_all(hosts, write_job_file):
    write_job_file(UNLIMITED_STEPS)
    process = start_shell_command(hosts, f"{PRETRAIN_COMMAND} --devices 2")
    wait_until(lambda: read_last_step(RUN_PATH), process)
    pids = [read_pid(RUN_PATH, rank) for rank in (0, 1)]
    listening_addresses = [
        line.split()[4]
        for line in hosts.run_command("ss", "-Hltunp").splitlines()
        if any(f"pid={pid}," in line for pid in pids)
    ]
    assert listening_addresses
    assert all(address.startswith(("127.0.0.1:", "[::1]:")) for address in listening_addresses)
    os.kill(pids[1], signal.SIGKILL)
    expected_error = f"Rank 1 on node1 (pid {pids[1]}) exited unexpectedly"
    assert expected_error in process.wait_for_exit(1)
    assert not any(map(psutil.pid_exists, pids))
    assert expected_error in run_cli("status", RUN_PATH).stdout


@pytest.mark.parametrize(
    ("launcher_command", "signal_number", "signaled_rank", "expected_error"),
    [
        ("srun -N2 -n2", signal.SIGKILL, 0, "Rank 0 on node1 (pid {pid}) exited unexpectedly: its control connection"),
        (
            f"{MPICH_COMMAND} -hosts node1,node2 -n 2",
            signal.SIGSTOP,
            1,
            "Rank 1 on node2 (pid {pid}) is unresponsive or unreachable: no heartbeat for 15 s",
        ),
        (
            "srun -N2 -n2",
            signal.SIGSTOP,
            0,
            "Rank 0 on node1 (pid {pid}) is unresponsive or unreachable: no heartbeat for 15 s",
        ),
    ],
    ids=["killed", "stopped", "master stopped"],
)
def test_killed_or_stopped_rank_is_reported_on_the_other_host(
    hosts, write_job_file, launcher_command, signal_number, signaled_rank, expected_error
):
    write_job_file(UNLIMITED_STEPS)
    process = start_shell_command(hosts, f"{launcher_command} {PRETRAIN_COMMAND} --timeout 15 --join-timeout 5m")
    wait_until(lambda: read_last_step(RUN_PATH), process)
    pids = [read_pid(RUN_PATH, rank) for rank in (0, 1)]
    os.kill(pids[signaled_rank], signal_number)
    start_time = time.monotonic()
    process.wait_for_exit(None)
    assert process.popen.returncode
    wait_until(lambda: all(map(has_exited, pids)), timeout_seconds=30)
    print(f"All ranks exited after {time.monotonic() - start_time:.1f} s")
    other_rank_log = read_log(RUN_PATH, 1 - signaled_rank)
    assert expected_error.format(pid=pids[signaled_rank]) in other_rank_log
    assert "most recent call first" in other_rank_log


def test_master_port_in_use_is_rejected(hosts, write_job_file):
    write_job_file()
    Path("listen.py").write_text(
        "import socket, time\n"
        "listener = socket.create_server(('', 29602))\n"
        "print('listening', flush=True)\n"
        "time.sleep(300)\n"
    )
    listener = hosts.start_process("node1", sys.executable, "listen.py")
    wait_until(lambda: "listening" in listener.output, listener)
    master = start_shell_command(hosts, PRETRAIN_COMMAND, RANK=0, WORLD_SIZE=2, MASTER_ADDR="node1", MASTER_PORT=29602)
    assert "port 29602 on node1 is already in use" in master.wait_for_exit(2)


def test_join_timeout_reports_missing_ranks_and_unreachable_master(hosts, write_job_file):
    write_job_file()
    command = f"{PRETRAIN_COMMAND} --world-size 3 --master-addr node1 --join-timeout 2"
    master, client = start_on_each_host(
        hosts, f"{command} --rank 0 --master-port 29603", f"{command} --rank 1 --master-port 29604"
    )
    assert "Rank 1, rank 2 of 3 did not join the rendezvous on node1" in master.wait_for_exit(1)
    assert "node1:29604 (Connection refused)" in client.wait_for_exit(1)
    assert "--master-addr" in client.output


def test_ranks_with_different_jobs_are_rejected(hosts, write_job_file):
    write_job_file()
    commands = [f"{PRETRAIN_COMMAND} --rank {rank} --world-size 2 --set training.seed={rank}" for rank in (0, 1)]
    for process in start_on_each_host(hosts, *commands):
        assert "rank 1 on node2 and rank 0 on node1 differ in training.seed (1 and " in process.wait_for_exit(2)


def test_doctor_reports_each_rank_and_separate_run_directories(hosts):
    command = "srun -N2 -n2 sh -c 'exec bertjob doctor --device cpu --output-dir $(hostname)'"
    output = start_shell_command(hosts, command).wait_for_exit()
    rows = [line.split() for line in output.splitlines() if " cpu " in line and " eth0 " in line]
    assert [(row[0], row[1], row[5]) for row in rows] == [("0", "node1", "shared"), ("1", "node2", "separate")]
    assert "Not all ranks see" in output
    assert "GB/s" in output
    assert not os.listdir()


def test_sbatch_script_requeues_on_sigusr1_and_completes(hosts, write_job_file):
    write_job_file(LONG_RUN)
    job_id = submit_sbatch_script(hosts)
    hosts.run_command("scancel", "--signal=USR1", job_id)
    wait_until(lambda: read_job_field(hosts, job_id, "JobState") == "PENDING")
    # Slurm holds the job until its previous credential expires. If it started sooner, the node could reject it.
    wait_until(lambda: read_job_field(hosts, job_id, "JobState") in ("COMPLETED", "FAILED"))
    assert read_job_field(hosts, job_id, "JobState") == "COMPLETED"
    assert read_job_field(hosts, job_id, "Restarts") == "1"
    output = Path(f"slurm-{job_id}.out").read_text()
    assert "Stopped by SIGUSR1" in output
    assert "Resuming" in output
    assert [record["step"] for record in read_metrics(RUN_PATH, "train")] == list(range(1, 401))


def test_sbatch_script_checkpoints_on_scancel_and_does_not_requeue(hosts, write_job_file):
    write_job_file(UNLIMITED_STEPS, {"training.checkpoint_steps": 10**6})
    job_id = submit_sbatch_script(hosts)
    hosts.run_command("scancel", job_id)
    wait_until(lambda: read_job_field(hosts, job_id, "JobState") not in ("RUNNING", "COMPLETING"))
    assert read_job_field(hosts, job_id, "JobState") == "CANCELLED"
    assert read_job_field(hosts, job_id, "Restarts") == "0"
    assert list_checkpoint_steps(RUN_PATH) == [read_last_step(RUN_PATH)]


def test_azureml_job_runs_under_mpirun_and_resumes_in_one_process(hosts, azureml_job):
    flags = (
        "--config_file bert.json --train_path train --validation_path held_out --tokenizer_path vocab --output_dir run "
        "--train_batch_size 4 --gradient_accumulation_steps 2 --max_seq_length 48 --log_steps 1 --fp16 False"
    )
    command = f"mpirun.openmpi -n 2 bertjob pretrain {flags} --no_cuda True --epochs 1"
    start_shell_command(hosts, command).wait_for_exit(75)
    assert read_last_step("run") == 8  # one shard of 60 examples, at a global batch size of 8
    assert "num_epochs has no effect" in run_cli("pretrain", *flags.split()).stderr
    records = read_metrics("run", "train")
    examples = run_cli("inspect", "run/job.json", "--examples=160", "--json").parse_json_lines()
    assert records[-1]["tokens"] == sum(len(example["labels"]) for example in examples)
    expected_learning_rates = [2e-4, *(4e-4 * 0.9 ** (step / 5) for step in range(19))]
    assert [record["lr"] for record in records] == pytest.approx(expected_learning_rates)
    for example in examples:
        assert azureml_job[tuple(restore_input_ids(example))] == example["next_sentence_label"]
