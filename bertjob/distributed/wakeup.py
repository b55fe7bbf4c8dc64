"""Resumes a rank that is stopped (SIGSTOP), so that it can receive the abort message and exit.

Launchers do not terminate a stopped rank, so it would otherwise outlive the launch.
"""

import fcntl
import os
import signal
import socket
from contextlib import suppress

from bertjob.distributed.topology import LOOPBACK_ADDRESS


def open_wakeup_socket(loopback_only: bool) -> socket.socket:
    """Return a UDP socket on a free port, bound to all interfaces unless `loopback_only`.

    The socket is never read. On Linux, a datagram to it makes the kernel send SIGCONT to this process.
    """
    wakeup_socket = socket.socket(type=socket.SOCK_DGRAM)
    wakeup_socket.bind((LOOPBACK_ADDRESS if loopback_only else "", 0))
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(wakeup_socket, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(wakeup_socket, fcntl.F_SETSIG, signal.SIGCONT)
        fcntl.fcntl(wakeup_socket, fcntl.F_SETFL, os.O_ASYNC)
    return wakeup_socket


def send_wakeup(address: str, port: int) -> None:
    """Send a datagram to the wakeup socket at `address` and `port`, ignoring network errors."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"wake", (address, port))
