"""Console logging, per-rank log files, progress bars, and formatting of durations and sizes."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from bertjob.errors import EXIT_STOPPED, Stopped, format_error
from bertjob.redaction import redact_secrets

if TYPE_CHECKING:
    from rich.console import Console

logger = logging.getLogger("bertjob")  # the parent of every module's logger

FILE_ONLY = {"file_only": True}  # pass as `extra` to keep a log record off the console
PROGRESS_LOG_INTERVAL_SECONDS = 10
# Also the line separators, and the bidirectional overrides that reorder the text after them.
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def sanitize_text(text: str) -> str:
    """Return `text` with secrets in URLs redacted, and control characters escaped so that a terminal ignores them."""
    return redact_secrets(CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0]).strip("'"), text))


class _SanitizingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return sanitize_text(super().format(record))


class _ConsoleHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar redirects it to print lines above the bar."""

    rank = 0

    def emit(self, record: logging.LogRecord) -> None:
        is_warning_or_error = record.levelno >= logging.WARNING
        if getattr(record, "file_only", False) or (self.rank != 0 and not is_warning_or_error):
            return
        rank_prefix = f"rank {self.rank}: " if self.rank != 0 else ""
        level_prefix = f"{record.levelname.capitalize()}: " if is_warning_or_error else ""
        with suppress(OSError):  # a closed pipe must not abort the run
            print(rank_prefix + level_prefix + sanitize_text(record.getMessage()), file=sys.stderr, flush=True)


_console_handler = _ConsoleHandler()
_buffer_handler = MemoryHandler(capacity=1000)  # buffers records until the rank, and thus the log file, is known


@contextmanager
def log_to_console(level: str) -> Iterator[None]:
    """Log records of `level` and above to stderr within the context, and close all handlers on exit."""
    logger.setLevel(level.upper())
    logger.propagate = False
    logger.handlers = [_console_handler, _buffer_handler]
    try:
        yield
    finally:
        for handler in logger.handlers:
            with suppress(OSError):
                handler.close()
        logger.handlers = []
        _buffer_handler.buffer.clear()


def set_console_rank(rank: int) -> None:
    """Set this process's `rank` for console output. Ranks other than 0 print only warnings and errors."""
    _console_handler.rank = rank


def log_to_file(path: Path, rank: int) -> TextIO:
    """Append buffered and future log records to the file at `path`, tagged with `rank`. Return the file's stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_SanitizingFormatter(f"%(asctime)s rank {rank} %(levelname)s %(message)s"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk is reported elsewhere
    _buffer_handler.setTarget(handler)
    _buffer_handler.flush()
    _buffer_handler.setTarget(None)  # or a later launch in this process would write to this file
    logger.handlers = [_console_handler, handler]
    assert handler.stream
    return handler.stream


@cache
def _get_console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False)


def should_show_progress_bars() -> bool:
    """Return whether progress bars are enabled: on rank 0, with a terminal, at log level `info` or `debug`."""
    return _console_handler.rank == 0 and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)


@contextmanager
def track_progress(description: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Yield a function `(amount, note=...)` that advances a progress bar from `completed` toward `total`.

    Where bars are disabled, it periodically logs `description` and the percentage, unless the caller passes `note`.
    """
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns: list[Any] = [description, BarColumn(), TaskProgressColumn(), "{task.fields[note]}", TimeRemainingColumn()]
    with Progress(
        *columns, console=_get_console(), disable=not should_show_progress_bars(), refresh_per_second=2
    ) as bar:
        task_id = bar.add_task(description, total=total, completed=completed, note="")
        last_log_time = time.monotonic()

        def advance_progress(amount: int, **fields: Any) -> None:
            nonlocal last_log_time
            bar.update(task_id, advance=amount, **fields)
            if bar.disable and not fields and time.monotonic() - last_log_time > PROGRESS_LOG_INTERVAL_SECONDS:
                logger.info("%s: %.0f%%", description, bar.tasks[0].percentage)
                last_log_time = time.monotonic()

        yield advance_progress


def format_duration(seconds: float) -> str:
    """Return `seconds` as text in the most readable unit, such as `45 s`, `2.5 min`, `3.0 h` or `4.2 days`."""
    minutes, hours = seconds / 60, seconds / 3600
    if hours >= 1.5:
        return f"{hours:.1f} h" if hours < 48 else f"{hours / 24:.1f} days"
    return f"{minutes:.1f} min" if seconds >= 90 else f"{seconds:.0f} s"


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` as text in decimal units: MB below 100 MB, otherwise GB."""
    return f"{byte_count / 1e9:.2f} GB" if byte_count >= 1e8 else f"{byte_count / 1e6:.1f} MB"


def run_and_report_errors(command: Callable[[], Any]) -> int:
    """Call `command`, print the message of any error to stderr, and return the exit status."""
    try:
        command()
    except (Exception, Stopped) as error:
        message, exit_status = format_error(error)
        if message:
            prefix = "" if exit_status == EXIT_STOPPED else "Error: "
            print(prefix + sanitize_text(message), file=sys.stderr)
        return exit_status
    return 0
