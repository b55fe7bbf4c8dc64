"""Stop requests: SIGTERM, SIGINT, SIGUSR1 and the exit of the launcher."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bertjob.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@contextmanager
def handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` for `STOP_SIGNALS` within the block. Python allows this only in the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = STOP_SIGNALS if is_main_thread else ()
    previous_handlers = {stop_signal: signal.signal(stop_signal, handler) for stop_signal in handled_signals}
    try:
        yield
    finally:
        for stop_signal, previous_handler in previous_handlers.items():
            signal.signal(stop_signal, previous_handler)


class StopRequest:
    """Records a request to stop the run.

    Before training starts there is nothing to checkpoint, so a signal raises `Stopped`. Once `is_deferred` is set, a
    signal only sets a flag, which the training loop polls with `get_reason`.
    """

    def __init__(self) -> None:
        self.is_deferred = False
        self.follows_parent = False  # whether the exit of the parent process is a stop request
        self._parent_pid = os.getppid()
        self._signal_name: str | None = None

    def handle_signal(self, signal_number: int, frame: Any) -> None:
        """Record `signal_number`, and raise `Stopped` for the first signal unless `is_deferred` is set."""
        is_first_signal = self._signal_name is None
        self._signal_name = signal.Signals(signal_number).name
        if is_first_signal and not self.is_deferred:
            raise Stopped(f"Stopped by {self._signal_name} before training started. Run the same command to resume")

    def get_reason(self) -> str | None:
        """Return what requested the stop, such as `SIGTERM`, or None if nothing has."""
        if self.follows_parent and os.getppid() != self._parent_pid:
            return "the launcher's exit"
        return self._signal_name
