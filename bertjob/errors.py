"""Exceptions with a user-facing message, and their exit statuses."""

import errno
import os
import re
import traceback
from typing import Any

from bertjob.redaction import redact_content, redact_secrets

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75
MAX_VALUE_LENGTH = 60
PARTIAL_PREFIX_PATTERN = re.compile(r"\.bertjob-partial-\w+-")  # of `filesystem.build_partial_path`
UNWRITABLE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
INVALID_PATH_ERRNOS = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP)


class BertJobError(Exception):
    """An error whose `message` is printed without a traceback. `status` is the process's exit status."""

    def __init__(self, message: str, status: int = EXIT_FAILED) -> None:
        super().__init__(redact_secrets(message))
        self.status = status


class InputError(BertJobError):
    """The job file, an option or the data is invalid."""

    def __init__(self, message: str) -> None:
        super().__init__(message, EXIT_BAD_INPUT)


class AmbiguousInputError(InputError):
    """A dataset can be read in several ways. `suggested_options` are the dataset options of the likeliest."""

    def __init__(self, message: str, suggested_options: dict[str, str | int] | None = None) -> None:
        super().__init__(message)
        self.suggested_options = suggested_options or {}


def build_input_error(heading: str, messages: list[str]) -> InputError:
    """Return an `InputError` that lists `messages` as bullet points under `heading`."""
    return InputError("\n  - ".join([heading, *messages]))


def format_value(value: Any) -> str:
    """Return the start of the `repr` of the JSON `value`. It is redacted first, because a cut URL cannot be."""
    return repr(redact_content(value))[:MAX_VALUE_LENGTH]


class Stopped(BaseException):
    """The run stopped early on request, and the same command resumes it.

    It derives from `BaseException`, so that `except Exception` does not catch it.
    """

    status = EXIT_STOPPED

    def __init__(self, message: str, is_collective: bool = False) -> None:
        super().__init__(message)
        self.is_collective = is_collective  # all ranks stop at the same step, so none needs to be notified


def format_error(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit status for `error`. Only an unrecognized error includes a traceback."""
    if isinstance(error, BertJobError | Stopped):
        return str(error), error.status
    message, exit_status = _format_unexpected_error(error)
    return redact_secrets(message), exit_status


def _format_unexpected_error(error: BaseException) -> tuple[str, int]:
    error_number = _get_error_number(error)
    if error_number in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error}). Free some space and run the same command again", EXIT_FAILED
    if error_number in (*UNWRITABLE_ERRNOS, *INVALID_PATH_ERRNOS):
        path = PARTIAL_PREFIX_PATTERN.sub("", str(getattr(error, "filename", None) or ""))
        message = f"Cannot use {path}: {os.strerror(error_number)}" if path else f"Cannot use a file: {error}"
        if error_number in UNWRITABLE_ERRNOS:
            message += ". Check its permissions, or pass a writable --output, --output-dir or --cache-dir"
        return message, EXIT_BAD_INPUT
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        remedy = "Lower training.micro_batch_size or set training.activation_checkpointing; the run can still resume"
        first_sentence = str(error).partition(".")[0]
        return f"Out of memory. {remedy}. ({first_sentence})", EXIT_FAILED
    traceback_text = "".join(traceback.format_exception(error)[:-1])  # the last line would repeat the message
    return f"{type(error).__name__}: {error}\n{traceback_text}".strip(), EXIT_FAILED


def _get_error_number(error: BaseException) -> int:
    """Return the `errno` of `error`, or 0. safetensors and tokenizers have it only in their messages."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    match = re.search(r"\(os error (\d+)\)", str(error))
    return int(match[1]) if match else 0


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, which may be empty."""
    return redact_secrets(": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]))
