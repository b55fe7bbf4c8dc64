"""Paths in a job: placeholders, globs, and how to distinguish a path from a Hugging Face hub name."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

from bertjob.errors import InputError
from bertjob.redaction import redact_content

PLACEHOLDER_PATTERN = re.compile(r"placeholder(?:/+|$)")
HUB_NAME_PATTERN = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")
# With fsspec's chained protocols. `Path` collapses `://` to `:/`.
URL_PATTERN = re.compile(r"([a-z][\w+.-]+::)*[a-z][\w+.-]+:/", re.IGNORECASE)
URL_REMEDY = "is a URL, and URLs are not supported. Download or mount it, and use the local path"
MODEL_PATH_KEYS = ("bert_token_file", "bert_model_file")
MAX_DIRECTORY_NAME_LENGTH = 80


def _iterate_source_keys(content: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the parent dict and the key of each data source in the job's `content`, which may be malformed."""
    yield content, "validation"
    data = content.get("data")
    datasets = data.get("datasets") if isinstance(data, dict) else None
    if isinstance(datasets, dict):
        yield from ((datasets, name) for name in datasets)


def _transform_paths(
    content: dict[str, Any], transform_data_path: Callable[[str], str], transform_model_path: Callable[[str], str]
) -> None:
    """Replace each non-empty data path and model path in the job's `content` with its transformed value."""
    for parent, key in _iterate_source_keys(content):
        if isinstance(parent.get(key), dict):
            parent, key = parent[key], "path"
        if isinstance(parent.get(key), str) and parent[key]:
            parent[key] = transform_data_path(parent[key])
    for key in MODEL_PATH_KEYS:
        if isinstance(content.get(key), str) and content[key]:
            content[key] = transform_model_path(content[key])


def replace_placeholders(content: dict[str, Any], directory: str | Path) -> None:
    """Replace a leading `placeholder/` in each path of the job's `content` with `directory`, in place."""

    def replace_placeholder(path: str) -> str:
        match = PLACEHOLDER_PATTERN.match(path)
        if not match:
            return path
        expanded_path = os.path.join(directory, path[match.end() :])
        is_model_path = any(content.get(key) == path for key in MODEL_PATH_KEYS)
        # Without a leading dot, `data/tokenizer` would be a valid hub name.
        return os.path.join(".", expanded_path) if is_model_path and not is_url(expanded_path) else expanded_path

    _transform_paths(content, replace_placeholder, replace_placeholder)


def make_paths_absolute(content: dict[str, Any]) -> None:
    """Make each path of the job's `content` absolute, in place. Hub names and URLs are unchanged."""

    def resolve_path(path: str) -> str:
        return path if is_url(path) or "\0" in path else to_absolute_path(path)

    _transform_paths(content, resolve_path, lambda name: name if is_hub_name(name) else resolve_path(name))


def to_absolute_path(path: str | Path) -> str:
    """Return `path` as an absolute path with `~` expanded. Symbolic links are not resolved."""
    return os.path.abspath(os.path.expanduser(path))


def is_url(path: str | Path) -> bool:
    """Return whether `path` starts with a URL scheme, and no local directory has the name of that scheme."""
    match = URL_PATTERN.match(str(path))
    return bool(match and not os.path.isdir(match[0]))


def require_local_path(path: str | Path) -> None:
    """Raise `InputError` if `path` is a URL, which would otherwise be taken for a relative path."""
    if is_url(path):
        raise InputError(f"{redact_content(str(path))} {URL_REMEDY}")


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form of a hub repository id, and is neither a `.txt` file nor an existing path."""
    return bool(HUB_NAME_PATTERN.fullmatch(name)) and not name.endswith(".txt") and not os.path.exists(name)


def expand_glob(pattern: str) -> list[Path]:
    """Return the sorted paths that match `pattern`. Its longest existing prefix is literal, even if it has brackets."""
    path = Path(pattern)
    if os.path.exists(path):
        return [path]
    root = next(parent for parent in path.parents if os.path.exists(parent))
    return sorted(set(_match_components(root, path.relative_to(root).parts)))


def _match_components(directory: Path, components: tuple[str, ...]) -> list[Path]:
    """Return the paths under `directory` that match the glob `components`. `glob`'s own `**` follows symlink loops."""
    if not components:
        return [directory]
    if "**" not in components:
        return [directory / match for match in glob.glob(os.path.join(*components), root_dir=directory)]
    index = components.index("**")
    roots = [root for root in sorted(_match_components(directory, components[:index])) if root.is_dir()]
    remainder = components[index + 1 :]
    matches = [] if remainder else list(roots)
    visited_directories: set[str] = set()
    for root in roots:
        for parent, names, _ in os.walk(root, followlinks=True):
            real_path = os.path.realpath(parent)
            if real_path in visited_directories or (parent != str(root) and is_symlink_loop(parent)):
                names.clear()
                continue
            visited_directories.add(real_path)
            names[:] = sorted(name for name in names if not name.startswith("."))
            matches += filterfalse(is_symlink_loop, _match_components(Path(parent), remainder or ("*",)))
    return matches


def is_symlink_loop(path: str | Path) -> bool:
    """Return whether `path` is a symlink to the directory that contains it, or to an ancestor of that."""
    return os.path.islink(path) and Path(os.path.realpath(Path(path).parent)).is_relative_to(os.path.realpath(path))


def to_directory_name(job_name: str) -> str:
    """Return `job_name` as a single path component, without separators or shell metacharacters."""
    return re.sub(r"[^\w.+=-]+", "-", job_name).strip(".-")[:MAX_DIRECTORY_NAME_LENGTH] or "run"
