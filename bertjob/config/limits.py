"""Limits on the size of a job, which bound the time and memory of its validation."""

from typing import Any

from bertjob.errors import InputError

MAX_JOB_BYTES = 4 << 20
MAX_NESTING_DEPTH = 32
MAX_VALUE_COUNT = 100_000
MAX_KEY_LENGTH = 1000
MAX_STRING_LENGTH = 10_000


def require_within_limits(content: Any, source: str) -> None:
    """Raise an `InputError` that names `source` if the JSON value `content` exceeds a limit of this module."""
    nodes, value_count = [content], 0
    for _ in range(MAX_NESTING_DEPTH + 1):  # breadth-first, because recursion would overflow the stack
        children: list[Any] = []
        for node in nodes:
            if isinstance(node, str) and len(node) > MAX_STRING_LENGTH:
                raise InputError(
                    f"{source} has a string of {len(node):,} characters; the limit is {MAX_STRING_LENGTH:,}"
                )
            if isinstance(node, dict) and any(len(str(key)) > MAX_KEY_LENGTH for key in node):
                raise InputError(f"{source} has a key of more than {MAX_KEY_LENGTH:,} characters")
            if isinstance(node, dict | list):
                children += node.values() if isinstance(node, dict) else node
        if not children:
            return
        nodes, value_count = children, value_count + len(children)
        if value_count > MAX_VALUE_COUNT:
            raise InputError(f"{source} has more than {MAX_VALUE_COUNT:,} values")
    raise build_nesting_error(source)


def build_nesting_error(source: str) -> InputError:
    """Return the error for JSON from `source` that exceeds `MAX_NESTING_DEPTH`."""
    return InputError(f"{source} is nested more than {MAX_NESTING_DEPTH} levels deep")
