"""Rendezvous: rank 0 starts the control server and publishes its address, and the other ranks find it and connect.

The user does not need to configure an address or a port.
"""

import errno
import os
import socket
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bertjob.config.options import LaunchOptions
from bertjob.distributed.address_stores import AddressStore, FileAddressStore, PmiAddressStore, TorchrunAddressStore
from bertjob.distributed.control_server import ControlConnection, ControlServer
from bertjob.distributed.launchers import LauncherEnvironment
from bertjob.distributed.topology import LOOPBACK_ADDRESS, RankInfo, list_reachable_addresses
from bertjob.distributed.watchdog import Watchdog
from bertjob.errors import BertJobError, InputError
from bertjob.filesystem import compute_fingerprint

# An address record is "bertjob,LAUNCH_KEY,NETWORK_ID,PORT,ADDRESS,ADDRESS...".
ADDRESS_RECORD_PREFIX = "bertjob"
MAX_PUBLISHED_ADDRESSES = 8

DERIVED_PORT_RANGE = range(20000, 29000)  # below the ephemeral ports
DERIVED_PORT_COUNT = 4
LISTEN_BACKLOG = 4096

DEFAULT_JOIN_TIMEOUT_SECONDS = 300
CONNECT_TIMEOUT_SECONDS = 3
JOIN_RESPONSE_TIMEOUT_SECONDS = 10
RETRY_INTERVAL_SECONDS = 0.1
MAX_JOIN_RESPONSE_BYTES = 1 << 10


class Endpoint(NamedTuple):
    """A candidate address of the control server, and the launch key to present there."""

    host: str
    port: int
    launch_key: str


def run_rendezvous(
    launcher: LauncherEnvironment, rank_info: RankInfo, output_directory: Path, options: LaunchOptions
) -> tuple[Watchdog, list[RankInfo]]:
    """Join the launch as `rank_info`, and return this rank's watchdog and all ranks, ordered by global rank.

    Rank 0's address file is written in `output_directory`, unless `launcher.sync_file` is set.
    """
    join_timeout_seconds = options.join_timeout or min(options.timeout, DEFAULT_JOIN_TIMEOUT_SECONDS)
    is_master = (rank_info.launcher_rank, rank_info.worker_index) == (0, 0)
    default_path = output_directory / f".master-{compute_fingerprint(launcher.launch_id)}"
    file_store = FileAddressStore(Path(launcher.sync_file or default_path))
    is_address_known = launcher.master_port and (launcher.master_hosts or launcher.is_single_node)
    stores: list[AddressStore] = [] if is_address_known else [file_store]
    if launcher.sync_file:
        _check_sync_file(file_store)
    if launcher.agent_store_address and not launcher.is_single_node:
        stores.append(TorchrunAddressStore(*launcher.agent_store_address, join_timeout_seconds))
    if launcher.pmi_descriptor is not None and rank_info.worker_index == 0:
        stores.append(PmiAddressStore(launcher.pmi_descriptor, is_master))
    if is_master:
        watchdog = _start_server(launcher, rank_info, stores, options.timeout, join_timeout_seconds)
    else:
        watchdog = _find_server(launcher, rank_info, stores, options.timeout, join_timeout_seconds)
    ranks = watchdog.wait_for_ranks()
    if file_store in stores and rank_info.worker_index == 0:
        file_store.path.unlink(missing_ok=True)
    return watchdog, ranks


def get_host_identity() -> tuple[str, str, str]:
    """Return the host name, the id of the network namespace and the id of the machine.

    The name alone is ambiguous: containers may share a name but not a network, or CPU cores but not a name.
    """
    host = socket.gethostname()
    boot_id_path = Path("/proc/sys/kernel/random/boot_id")
    namespace_path = Path("/proc/self/ns/net")
    boot_id = boot_id_path.read_text() if boot_id_path.exists() else host
    namespace = os.readlink(namespace_path) if namespace_path.exists() else ""
    return host, compute_fingerprint([boot_id, namespace]), compute_fingerprint(boot_id)


def is_loopback_only(launcher: LauncherEnvironment) -> bool:
    """Return whether all processes of `launcher` can reach rank 0 on the loopback interface."""
    return launcher.is_single_node or launcher.master_hosts in [(LOOPBACK_ADDRESS,), ("localhost",)]


def open_listener(port: int, loopback_only: bool) -> socket.socket:
    """Return a TCP socket that listens on `port` (0 for a free one), on all interfaces unless `loopback_only`."""
    if loopback_only or not socket.has_dualstack_ipv6():
        return socket.create_server((LOOPBACK_ADDRESS if loopback_only else "", port), backlog=LISTEN_BACKLOG)
    return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=LISTEN_BACKLOG)


def _check_sync_file(file_store: FileAddressStore) -> None:
    """Reject a file with unrelated content, which the rendezvous would overwrite and delete."""
    content = file_store.read_address()
    if content and not content.startswith(ADDRESS_RECORD_PREFIX):
        raise InputError(
            f"--init-method: the sync file {file_store.path} exists and is not an address record. "
            "Pass a path that does not exist"
        )


def _derive_launch_key(launcher: LauncherEnvironment) -> str:
    """Return the key of a rank that connects to a candidate port without having read an address record."""
    return f"launch {launcher.launch_id}"


def _list_candidate_ports(launcher: LauncherEnvironment) -> list[int]:
    """Return the ports that every rank can compute from `launcher` alone, for nodes without a shared filesystem."""
    if launcher.master_port:
        return [launcher.master_port]
    if launcher.launch_id and launcher.master_hosts and not launcher.is_single_node:
        hashes = [int(compute_fingerprint([launcher.launch_id, index]), 16) for index in range(DERIVED_PORT_COUNT)]
        return [DERIVED_PORT_RANGE[port_hash % len(DERIVED_PORT_RANGE)] for port_hash in hashes]
    return []


def _open_master_listener(launcher: LauncherEnvironment) -> socket.socket:
    """Listen on the first available candidate port, or else on any free port unless one was configured."""
    loopback_only = is_loopback_only(launcher)
    for port in _list_candidate_ports(launcher):
        try:
            return open_listener(port, loopback_only)
        except OSError as error:
            if launcher.master_port:
                is_in_use = error.errno == errno.EADDRINUSE
                reason = "is already in use" if is_in_use else f"cannot be opened ({error.strerror})"
                raise InputError(
                    f"The master port {port} on {socket.gethostname()} {reason}. Choose another port, or omit "
                    "MASTER_PORT and --master-port so that rank 0 selects a free one"
                ) from None
    return open_listener(0, loopback_only)


def _start_server(
    launcher: LauncherEnvironment,
    rank_info: RankInfo,
    stores: list[AddressStore],
    timeout_seconds: float,
    join_timeout_seconds: float,
) -> Watchdog:
    """On rank 0, start the control server, publish its address in `stores` and connect to it."""
    listener = _open_master_listener(launcher)
    launch_key = uuid.uuid4().hex
    launch_keys = [launch_key, _derive_launch_key(launcher)]
    server = ControlServer(listener, launch_keys, launcher.process_count, timeout_seconds, join_timeout_seconds)
    host, port = listener.getsockname()[:2]
    addresses = [] if host == LOOPBACK_ADDRESS else list_reachable_addresses()[:MAX_PUBLISHED_ADDRESSES]
    address_record = ",".join([ADDRESS_RECORD_PREFIX, launch_key, rank_info.network_id, str(port), *addresses])
    for store in stores:
        store.publish_address(address_record)
    return _connect_to_server(Endpoint(LOOPBACK_ADDRESS, port, launch_key), rank_info, server, timeout_seconds)


def _find_server(
    launcher: LauncherEnvironment,
    rank_info: RankInfo,
    stores: list[AddressStore],
    timeout_seconds: float,
    join_timeout_seconds: float,
) -> Watchdog:
    """On the other ranks, retry every candidate endpoint until one accepts or `join_timeout_seconds` have passed."""
    deadline = time.monotonic() + join_timeout_seconds
    errors_by_address: dict[str, str] = {}
    while time.monotonic() < deadline:
        for endpoint in _iterate_endpoints(launcher, rank_info, stores):
            try:
                return _connect_to_server(endpoint, rank_info, None, timeout_seconds)
            except OSError as error:
                errors_by_address[f"{endpoint.host}:{endpoint.port}"] = error.strerror or str(error)
        time.sleep(RETRY_INTERVAL_SECONDS)
    attempts = [f"{address} ({reason})" for address, reason in errors_by_address.items()]
    attempts += [f"the file {store.path}" for store in stores if isinstance(store, FileAddressStore)]
    raise BertJobError(
        f"{rank_info.format_process()} did not reach the master, rank 0, within {join_timeout_seconds:g} s "
        f"(--join-timeout). It tried {', '.join(attempts)}. If rank 0 is running, pass its address to every rank with "
        "--master-addr and --master-port (or MASTER_ADDR and MASTER_PORT), or pass --init-method file://PATH on a "
        "shared filesystem"
    )


def _iterate_endpoints(
    launcher: LauncherEnvironment, rank_info: RankInfo, stores: list[AddressStore]
) -> Iterator[Endpoint]:
    """Yield the endpoints published in `stores`, then those that follow from `launcher` alone."""
    for store in stores:
        address_record = store.read_address()
        if not address_record or not address_record.startswith(ADDRESS_RECORD_PREFIX):
            continue
        if (
            isinstance(store, PmiAddressStore)
            and rank_info.worker_count > 1
            and isinstance(stores[0], FileAddressStore)
        ):
            stores[0].publish_address(address_record)  # for this process's other workers, which have no PMI socket
        _, launch_key, network_id, port, *addresses = address_record.split(",")
        unique_hosts = dict.fromkeys([*launcher.master_hosts, *addresses])
        for host in [LOOPBACK_ADDRESS] if network_id == rank_info.network_id else unique_hosts:
            yield Endpoint(host, int(port), launch_key)
    for host in [LOOPBACK_ADDRESS] if launcher.is_single_node else launcher.master_hosts:
        for candidate_port in _list_candidate_ports(launcher):
            yield Endpoint(host, candidate_port, _derive_launch_key(launcher))


def _connect_to_server(
    endpoint: Endpoint, rank_info: RankInfo, server: ControlServer | None, timeout_seconds: float
) -> Watchdog:
    """Send a join request to `endpoint` and return the watchdog, or raise `OSError`. Only rank 0 passes `server`."""
    tcp_socket = socket.create_connection((endpoint.host, endpoint.port), timeout=CONNECT_TIMEOUT_SECONDS)
    rank_info = replace(
        rank_info, local_address=tcp_socket.getsockname()[0], master_address=tcp_socket.getpeername()[0]
    )
    connection = ControlConnection(tcp_socket)
    connection.send_message(launch_key=endpoint.launch_key, rank_info=vars(rank_info))
    tcp_socket.settimeout(JOIN_RESPONSE_TIMEOUT_SECONDS)
    response = connection.receive_message(MAX_JOIN_RESPONSE_BYTES) or {}
    if "accepted" not in response:
        connection.close()
        raise ConnectionError(response.get("rejected", "another program is using that port"))
    tcp_socket.settimeout(None)
    return Watchdog(connection, rank_info, server, timeout_seconds)
