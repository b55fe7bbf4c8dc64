"""The control plane: every rank keeps a TCP connection to a server in rank 0, and they exchange JSON lines.

It covers what collectives cannot. It names the ranks that never join, waits without a timeout while data is prepared,
detects a process's exit immediately even under NCCL, and broadcasts the first error to every rank. `watchdog.py` is
the client.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

from bertjob.distributed.topology import RankInfo
from bertjob.distributed.wakeup import send_wakeup
from bertjob.errors import EXIT_BAD_INPUT, EXIT_FAILED

HEARTBEAT_INTERVAL_SECONDS = 0.5
MAX_MESSAGE_BYTES = 1 << 28
MAX_JOIN_REQUEST_BYTES = 1 << 20
WorkerId = tuple[int, int]  # (process rank, worker index); sorting these yields the order of the global ranks


def format_disconnect_error(process_name: str) -> str:
    """Return the error message for the process `process_name`, whose connection closed without a disconnect message."""
    return (
        f"{process_name} exited unexpectedly: its control connection closed. It was killed, ran out of memory, "
        "or NCCL timed out. Check that host's kernel log"
    )


def format_heartbeat_error(process_name: str, timeout_seconds: float) -> str:
    """Return the error message for the process `process_name`, which sent no heartbeat for `timeout_seconds`."""
    return f"{process_name} is unresponsive or unreachable: no heartbeat for {timeout_seconds:g} s (--timeout)"


class ControlConnection:
    """One end of a control connection.

    Idle time is counted in heartbeats sent, not by the clock, so that suspending all ranks does not cause a timeout.
    """

    def __init__(self, tcp_socket: socket.socket) -> None:
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = tcp_socket
        self._idle_interval_count = 0
        self._reader = tcp_socket.makefile("rb")
        self._send_lock = threading.Lock()

    def send_message(self, **message: Any) -> None:
        """Send `message` as one JSON line. Errors are ignored, since `receive_message` reports a lost connection."""
        with self._send_lock, suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive_message(self, max_bytes: int = MAX_MESSAGE_BYTES) -> dict[str, Any] | None:
        """Return the next message, or None if the peer disconnected or sent no JSON object within `max_bytes`."""
        try:
            message = json.loads(self._reader.readline(max_bytes))
        except (OSError, ValueError):
            return None
        self._idle_interval_count = 0
        return message if isinstance(message, dict) else None

    def send_heartbeat(self) -> float:
        """Send a heartbeat, and return the seconds since the peer's last message."""
        self.send_message(heartbeat=True)
        self._idle_interval_count += 1
        return self._idle_interval_count * HEARTBEAT_INTERVAL_SECONDS

    def close(self) -> None:
        """Close the socket, which also unblocks a thread in `receive_message`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class ControlServer:
    """Serves the ranks of `process_count` launched processes on `listener`, from background threads in rank 0.

    A client must present one of `launch_keys`, which excludes the ranks of other launches.
    """

    def __init__(
        self,
        listener: socket.socket,
        launch_keys: list[str],
        process_count: int,
        timeout_seconds: float,
        join_timeout_seconds: float,
    ) -> None:
        self._listener = listener
        self._launch_keys = launch_keys
        self._process_count = process_count
        self._timeout_seconds = timeout_seconds
        self._join_timeout_seconds = join_timeout_seconds
        self._lock = threading.RLock()
        self._ranks: dict[WorkerId, RankInfo] = {}
        self._connections: dict[WorkerId, ControlConnection] = {}
        self._gathered_values: dict[WorkerId, Any] = {}
        self._has_all_ranks = False
        self._is_stopped = False
        threading.Thread(target=self._accept_connections, daemon=True).start()
        threading.Thread(target=self._monitor_timeouts, daemon=True).start()

    def close(self) -> None:
        """Stop accepting connections and reporting errors."""
        self._is_stopped = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                client_socket, _ = self._listener.accept()
                connection = ControlConnection(client_socket)
                threading.Thread(target=self._serve_client, args=(connection,), daemon=True).start()

    def _serve_client(self, connection: ControlConnection) -> None:
        join_request = connection.receive_message(MAX_JOIN_REQUEST_BYTES) or {}
        with self._lock:
            if join_request.get("launch_key") not in self._launch_keys or self._has_all_ranks:
                connection.send_message(rejected="it belongs to another launch")
                return connection.close()
            rank_info = RankInfo(**join_request["rank_info"])
            connection.send_message(accepted=True)
            worker_id = self._register_rank(rank_info, connection)
            if self._connections.get(worker_id) is not connection:  # it conflicts, and the launch is aborted
                return None
        while (message := connection.receive_message()) is not None:
            with self._lock:
                if "disconnect" in message:
                    del self._connections[worker_id]
                    return connection.close()
                if "error" in message:
                    self._abort_launch(message["error"], message["exit_status"], worker_id)
                elif "value" in message:
                    self._gather_value(worker_id, message["value"])
        self._abort_launch(format_disconnect_error(self._format_process(worker_id)), EXIT_FAILED)

    def _register_rank(self, rank_info: RankInfo, connection: ControlConnection) -> WorkerId:
        """Add `rank_info` to the launch and return its id. Broadcast the list of ranks once the last has joined."""
        worker_id = rank_info.launcher_rank, rank_info.worker_index
        if rank_info.process_count != self._process_count or worker_id in self._ranks:
            if duplicate := self._ranks.get(worker_id):
                conflict = f"has the same rank as a process on {duplicate.host}"
            else:
                conflict = f"expects {rank_info.process_count} processes"
            message = f"Inconsistent launch of {self._process_count} processes: {rank_info} {conflict}"
            connection.send_message(abort=message, exit_status=EXIT_BAD_INPUT)
            self._abort_launch(message, EXIT_BAD_INPUT)
            return worker_id
        self._ranks[worker_id] = rank_info
        self._connections[worker_id] = connection
        if not self._list_missing_ranks():
            self._has_all_ranks = True
            self._broadcast_message(values=[vars(self._ranks[joined_id]) for joined_id in sorted(self._ranks)])
        return worker_id

    def _list_missing_ranks(self) -> list[str]:
        """Return a label, such as `2` or `2 (worker 1)`, for each rank that has not joined."""
        worker_counts = {rank_info.launcher_rank: rank_info.worker_count for rank_info in self._ranks.values()}
        return [
            f"{launcher_rank} (worker {worker_index})" if worker_index else str(launcher_rank)
            for launcher_rank in range(self._process_count)
            for worker_index in range(worker_counts.get(launcher_rank, 1))
            if (launcher_rank, worker_index) not in self._ranks
        ]

    def _format_process(self, worker_id: WorkerId) -> str:
        global_rank = sorted(self._ranks).index(worker_id) if self._has_all_ranks else None
        return self._ranks[worker_id].format_process(global_rank)

    def _gather_value(self, worker_id: WorkerId, value: Any) -> None:
        """Record one rank's `value` for an all-gather, and broadcast all values once every rank has sent one."""
        self._gathered_values[worker_id] = value
        if len(self._gathered_values) == len(self._ranks):
            values, self._gathered_values = self._gathered_values, {}
            self._broadcast_message(values=[values[sender_id] for sender_id in sorted(values)])

    def _broadcast_message(self, **message: Any) -> None:
        # Rank 0 comes last: the message may make it exit, which would stop this server.
        for worker_id in sorted(self._connections, reverse=True):
            self._connections[worker_id].send_message(**message)

    def _abort_launch(self, message: str, exit_status: int, source_id: WorkerId | None = None) -> None:
        """Make all ranks exit with `message` and `exit_status`, unless an earlier error already did.

        `source_id` is the rank that reported the error, if any.
        """
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                prefix = f"{self._format_process(source_id)}: " if source_id else ""
                self._broadcast_message(abort=prefix + message, exit_status=exit_status)
                for rank_info in self._ranks.values():
                    send_wakeup(rank_info.local_address, rank_info.wakeup_port)

    def _monitor_timeouts(self) -> None:
        """Send heartbeats, and abort the launch when a rank exceeds the heartbeat timeout or the join timeout."""
        join_deadline = time.monotonic() + self._join_timeout_seconds
        while not self._is_stopped:
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)
            with self._lock:
                for worker_id, connection in self._connections.items():
                    idle_seconds = connection.send_heartbeat()
                    if idle_seconds > self._timeout_seconds:
                        message = format_heartbeat_error(self._format_process(worker_id), self._timeout_seconds)
                        self._abort_launch(message, EXIT_FAILED)
                if not self._has_all_ranks and time.monotonic() > join_deadline:
                    self._abort_launch(self._format_join_error(), EXIT_FAILED)

    def _format_join_error(self) -> str:
        missing_ranks = ", rank ".join(self._list_missing_ranks())
        return (
            f"Rank {missing_ranks} of {self._process_count} did not join the rendezvous on {socket.gethostname()} "
            f"(pid {os.getpid()}) within {self._join_timeout_seconds:g} s (--join-timeout). Check the output of each "
            "missing rank. If it cannot reach rank 0, pass --master-addr and --master-port to every rank"
        )
