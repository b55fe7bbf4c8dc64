"""The client of the control server: one rank's heartbeats, JSON all-gather and exit on the first error."""

import faulthandler
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TextIO

from bertjob.distributed.control_server import (
    HEARTBEAT_INTERVAL_SECONDS,
    ControlConnection,
    ControlServer,
    format_disconnect_error,
    format_heartbeat_error,
)
from bertjob.distributed.topology import RankInfo
from bertjob.distributed.wakeup import send_wakeup
from bertjob.errors import EXIT_FAILED, EXIT_STOPPED, format_error
from bertjob.logging_utils import FILE_ONLY

logger = logging.getLogger(__name__)

ABORT_RESPONSE_TIMEOUT_SECONDS = 3
ABORT_CALLBACK_TIMEOUT_SECONDS = 2
# A launcher kills all ranks when one exits, so each waits for the others to write their logs.
CONSOLE_RANK_EXIT_DELAY_SECONDS = 0.2
OTHER_RANK_EXIT_DELAY_SECONDS = 0.5


class Watchdog:
    """Exits this process when any rank fails. It uses background threads, since a collective may block the main one.

    `server` is set only on rank 0, which closes it together with `connection`.
    """

    def __init__(
        self, connection: ControlConnection, rank_info: RankInfo, server: ControlServer | None, timeout_seconds: float
    ) -> None:
        self.rank_info = rank_info
        self.traceback_file: TextIO | None = None
        self.abort_callback: Callable[[str, int], None] | None = None
        self.logs_to_console = True  # after the rendezvous, only one rank on each node prints the error
        self._connection = connection
        self._server = server
        self._timeout_seconds = timeout_seconds
        self._gather_results: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._is_closed = False
        # Rank 0's host, pid and wakeup port are unknown until all ranks have joined.
        self._master_name = f"Rank 0 at {rank_info.master_address}"
        self._master_wakeup_port = 0
        self._exit_lock = threading.Lock()
        threading.Thread(target=self._receive_messages, daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def wait_for_ranks(self) -> list[RankInfo]:
        """Wait until all ranks have joined, and return them ordered by global rank."""
        ranks = [RankInfo(**fields) for fields in self._gather_results.get()]
        self._master_name = ranks[0].format_process(global_rank=0)
        self._master_wakeup_port = ranks[0].wakeup_port
        return ranks

    def all_gather_json(self, value: Any) -> list[Any]:
        """Send the JSON-serializable `value`, and return the values of all ranks in rank order."""
        self._connection.send_message(value=value)
        return self._gather_results.get()

    def close(self) -> None:
        """Wait for all ranks before disconnecting, since a launcher kills them at the first nonzero exit status."""
        self._connection.send_message(value=None)
        self._is_closed = True
        self._gather_results.get()
        self._connection.send_message(disconnect=True)
        self._connection.close()
        if self._server:
            self._server.close()

    def report_error_and_exit(self, error: BaseException) -> NoReturn:
        """Send `error` to the server, and exit with the launch's first error, of which `error` may be a consequence."""
        message, exit_status = format_error(error)
        self._connection.send_message(error=message, exit_status=exit_status)
        time.sleep(ABORT_RESPONSE_TIMEOUT_SECONDS)  # normally, `_receive_messages` exits the process meanwhile
        self._exit_process(message, exit_status)

    def _receive_messages(self) -> None:
        while (message := self._connection.receive_message()) is not None:
            if "abort" in message:
                self._exit_process(message["abort"], message["exit_status"])
            if "values" in message:
                self._gather_results.put(message["values"])
        if not self._is_closed:
            self.logs_to_console = True
            self._exit_process(format_disconnect_error(self._master_name), EXIT_FAILED)
        self._gather_results.put([])  # unblocks `close`

    def _send_heartbeats(self) -> None:
        """Send heartbeats until `close`, and exit the process if the server's heartbeats time out."""
        while not self._is_closed:
            idle_seconds = self._connection.send_heartbeat()
            if idle_seconds > self._timeout_seconds + 2 * HEARTBEAT_INTERVAL_SECONDS:
                self.logs_to_console = True
                message = format_heartbeat_error(self._master_name, self._timeout_seconds)
                self._connection.send_message(error=message, exit_status=EXIT_FAILED)
                send_wakeup(self.rank_info.master_address, self._master_wakeup_port)
                self._exit_process(message, EXIT_FAILED)
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)

    def _exit_process(self, message: str, exit_status: int) -> NoReturn:
        """Log `message`, dump the stack traces after a failure, and exit with `exit_status` without unwinding."""
        self._exit_lock.acquire()  # never released: the first thread to get here exits the process
        level = logging.WARNING if exit_status == EXIT_STOPPED else logging.ERROR
        logger.log(level, "%s", message, extra=None if self.logs_to_console else FILE_ONLY)
        with suppress(OSError):
            if exit_status == EXIT_FAILED and self.traceback_file:
                faulthandler.dump_traceback(self.traceback_file)
            sys.stdout.flush()
        if self.abort_callback:
            # In a thread, since the process must exit even if the callback raises or blocks on a stalled disk.
            thread = threading.Thread(target=self.abort_callback, args=(message, exit_status), daemon=True)
            thread.start()
            thread.join(ABORT_CALLBACK_TIMEOUT_SECONDS)
        time.sleep(CONSOLE_RANK_EXIT_DELAY_SECONDS if self.logs_to_console else OTHER_RANK_EXIT_DELAY_SECONDS)
        os._exit(exit_status)
