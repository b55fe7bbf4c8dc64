"""Two simulated hosts, as network namespaces that reach only each other, and a Slurm cluster on them."""

import os
import shutil
import subprocess
from contextlib import contextmanager

from support import Process, skip_unless, wait_until

REQUIRED_PROGRAMS = ("ip", "mpirun.openmpi", "mpiexec.mpich", "slurmctld", "slurmd", "munged")
HOST_ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}


class SimulatedHosts:
    """Runs commands on the hosts of `HOST_ADDRESSES`. Its scripts and configuration files are in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.namespace_prefix = f"bertjob{os.getpid()}"
        self.exec_script = directory / "exec-on-host"
        self.rsh_script = directory / "rsh"
        self.environment = {
            "OMPI_ALLOW_RUN_AS_ROOT": 1,
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
            "OMPI_MCA_plm_rsh_agent": self.rsh_script,
            "OMPI_MCA_rmaps_base_oversubscribe": 1,
            "SLURM_CONF": directory / "slurm.conf",
        }
        (directory / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        # `exec-on-host HOST COMMAND...` enters the network namespace, and sets the host name and /etc/hosts.
        self.exec_script.write_text(
            "#!/bin/sh\nexport HOST=$1; shift\n"
            f"exec ip netns exec {self.namespace_prefix}$HOST unshare --uts sh -ec 'hostname $HOST\n"
            f"mount --bind {directory}/hosts-$HOST /etc/hosts\n"
            f"mount --bind {directory}/nsswitch.conf /etc/nsswitch.conf\n"
            'exec "$@"\' exec-on-host "$@"\n'
        )
        # The remote shell for MPI launchers. Like ssh, it forwards no environment variables.
        self.rsh_script.write_text(
            "#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\nhost=$1; shift\n"
            f'exec env -i HOME="$HOME" PATH=/usr/sbin:/usr/bin:/sbin:/bin {self.exec_script} "$host" sh -c "$*"\n'
        )
        for script in (self.exec_script, self.rsh_script):
            script.chmod(0o755)
        self.write_hosts_files(hostname_is_loopback=False)

    def write_hosts_files(self, hostname_is_loopback):
        """Write each host's /etc/hosts. With `hostname_is_loopback`, its name resolves to 127.0.1.1, as on Debian."""
        for host in HOST_ADDRESSES:
            addresses = HOST_ADDRESSES | {"localhost": "127.0.0.1"}
            if hostname_is_loopback:
                addresses[host] = "127.0.1.1"
            lines = [f"{address} {name}\n" for name, address in addresses.items()]
            (self.directory / f"hosts-{host}").write_text("".join(lines))

    def start_process(self, host, *command, environment=None):
        """Start `command` on `host` with the additional variables in `environment`, and return its `Process`."""
        return Process(self.exec_script, host, *command, env=self.environment | (environment or {}))

    def run_command(self, *command):
        """Run `command` on node1, assert that it succeeds, and return its output."""
        return self.start_process("node1", *command).wait_for_exit().strip()


@contextmanager
def create_hosts(directory):
    """Create two network namespaces joined by a veth pair, and yield their `SimulatedHosts` in `directory`."""
    has_requirements = os.geteuid() == 0 and all(map(shutil.which, REQUIRED_PROGRAMS))
    skip_unless(has_requirements, f"needs root and {', '.join(REQUIRED_PROGRAMS)}")
    hosts = SimulatedHosts(directory)
    namespaces = [hosts.namespace_prefix + host for host in HOST_ADDRESSES]
    ip_commands = [f"netns add {namespace}" for namespace in namespaces]
    ip_commands.append(f"link add eth0 netns {namespaces[0]} type veth peer name eth0 netns {namespaces[1]}")
    for namespace, address in zip(namespaces, HOST_ADDRESSES.values(), strict=True):
        ip_commands += [
            f"-n {namespace} {action}"
            for action in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
        ]
    try:
        for ip_command in ip_commands:
            skip_unless(subprocess.run(["ip", *ip_command.split()]).returncode == 0, "needs network namespaces")
        yield hosts
    finally:
        for namespace in namespaces:
            subprocess.run(["ip", "netns", "delete", namespace])


def write_slurm_config(directory):
    """Write the configuration files of a two-node Slurm cluster in `directory`, and create its state directories."""
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"node1({HOST_ADDRESSES['node1']})",
        "SlurmUser": "root",
        "AuthInfo": f"socket={directory}/munge.sock,cred_expire=10",
        "StateSaveLocation": directory / "state",
        "SlurmdSpoolDir": directory / "%n",
        "SlurmctldPidFile": directory / "controller.pid",
        "SlurmdPidFile": directory / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "ReturnToService": 2,
        "PartitionName": "all Nodes=ALL Default=YES MaxTime=INFINITE State=UP",
    }
    lines = [f"NodeName={host} NodeAddr={address} CPUs=4\n" for host, address in HOST_ADDRESSES.items()]
    lines += [f"{key}={value}\n" for key, value in settings.items()]
    (directory / "slurm.conf").write_text("".join(lines))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for name in ("state", *HOST_ADDRESSES):
        (directory / name).mkdir()


def start_munge(directory):
    """Start Slurm's authentication daemon with a new key and a socket in `directory`, and return its `Process`."""
    key_path = directory / "munge.key"
    key_path.write_bytes(os.urandom(128))
    key_path.chmod(0o600)
    return Process(
        "munged",
        "--foreground",
        "--force",
        f"--key-file={key_path}",
        f"--socket={directory}/munge.sock",
        f"--pid-file={directory}/munge.pid",
        f"--seed-file={directory}/munge.seed",
    )


@contextmanager
def run_slurm_cluster(hosts):
    """Run Slurm's daemons on `hosts` within the block, which starts once both nodes are idle."""

    def has_two_idle_nodes():
        sinfo = hosts.start_process("node1", "sinfo", "-h", "-t", "idle", "-o", "%D")
        return sinfo.wait_for_exit(None).strip() == "2"

    write_slurm_config(hosts.directory)
    daemons = [start_munge(hosts.directory)]
    try:
        wait_until((hosts.directory / "munge.sock").exists, *daemons)
        daemons += [hosts.start_process("node1", "slurmctld", "-D", "-c")]
        daemons += [hosts.start_process(host, "slurmd", "-D", "-N", host) for host in HOST_ADDRESSES]
        wait_until(has_two_idle_nodes, *daemons)
        yield
    finally:
        for daemon in daemons:
            daemon.kill()
