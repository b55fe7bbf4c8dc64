"""Stores in which rank 0 publishes its address record for the other ranks.

A store may hold a stale record from a terminated launch. No server accepts that record's launch key.
"""

import re
import socket
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from bertjob.filesystem import write_text


class AddressStore(Protocol):
    """Holds one address record, which rank 0 writes and the other ranks poll."""

    def publish_address(self, address_record: str) -> None:
        """Make `address_record` readable by the other ranks."""

    def read_address(self) -> str | None:
        """Return the address record, or None if none has been published yet."""


class FileAddressStore:
    """An `AddressStore` in the file `path`, which must be on a shared filesystem."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def publish_address(self, address_record: str) -> None:
        """Write `address_record` to the file atomically."""
        write_text(self.path, address_record)

    def read_address(self) -> str | None:
        """Return the content of the file, or None if it cannot be read."""
        with suppress(OSError):
            list(self.path.parent.iterdir())  # invalidates NFS's negative lookup cache
            return self.path.read_text(errors="replace")
        return None


class TorchrunAddressStore:
    """An `AddressStore` in the `TCPStore` of torchrun's agent, at `host` and `port`."""

    KEY = "bertjob/master"

    def __init__(self, host: str, port: int, timeout_seconds: float) -> None:
        from torch.distributed import TCPStore

        self._store = TCPStore(host, port, timeout=timedelta(seconds=timeout_seconds))

    def publish_address(self, address_record: str) -> None:
        """Set `KEY` to `address_record`."""
        self._store.set(self.KEY, address_record)

    def read_address(self) -> str | None:
        """Return the value of `KEY`, or None if it is not set."""
        return self._store.get(self.KEY).decode() if self._store.check([self.KEY]) else None


class PmiAddressStore:
    """An `AddressStore` in MPICH's key-value store, accessed by the PMI-1 wire protocol on the socket `descriptor`.

    PMI's barrier has no timeout, so a background thread waits in it.
    """

    def __init__(self, descriptor: int, is_master: bool) -> None:
        self._stream = socket.socket(fileno=descriptor).makefile("rw")
        self._address_record: str | None = None
        self._send_command("init pmi_version=1 pmi_subversion=1")
        self._store_name = self._send_command("get_my_kvsname")["kvsname"]
        if not is_master:
            threading.Thread(target=self._fetch_after_barrier, daemon=True).start()

    def publish_address(self, address_record: str) -> None:
        """Put `address_record` in the store, and enter the barrier at which the other ranks wait for it."""
        self._send_command(f"put kvsname={self._store_name} key=master value={address_record}")
        threading.Thread(target=self._fetch_after_barrier, daemon=True).start()

    def read_address(self) -> str | None:
        """Return the address record, or None until all processes have passed the barrier."""
        return self._address_record

    def _send_command(self, command: str) -> dict[str, str]:
        """Send the PMI `command` and return the fields of the response."""
        print(f"cmd={command}", file=self._stream, flush=True)
        return dict(re.findall(r"(\w+)=(\S*)", self._stream.readline()))

    def _fetch_after_barrier(self) -> None:
        self._send_command("barrier_in")
        self._address_record = self._send_command(f"get kvsname={self._store_name} key=master").get("value")
        self._send_command("finalize")
