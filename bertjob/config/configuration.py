"""Loading a job file, applying overrides, and sampling the hyperparameters of a trial."""

import contextlib
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from bertjob.config import paths
from bertjob.config.limits import MAX_JOB_BYTES, MAX_NESTING_DEPTH, build_nesting_error, require_within_limits
from bertjob.config.phases import PHASE_KEYS
from bertjob.config.recipes import apply_recipe_defaults
from bertjob.config.schema import JobConfig
from bertjob.config.trials import sample_trial
from bertjob.config.validation import validate_job
from bertjob.errors import InputError, format_value
from bertjob.redaction import redact_content

KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}
# Keys whose values are strings even if they parse as numbers, such as a directory named 2024.10.
STRING_KEY_PATTERN = re.compile(
    r"name|bert_\w+_file|data\.datasets\.[^.]+|.+\.(path|hub|subset|split|encoding|experiment)"
)
NONE_CHOICE_KEY_PATTERN = re.compile(r".+\.(deduplicate|quoting)")  # "none" is one of their values, and not null


def list_shipped_jobs() -> dict[str, Path]:
    """Return the path of each job file in `job_configs`, by name."""
    # The directory is inside an installed package, and next to the package in a checkout.
    candidates = [parent / "job_configs" for parent in Path(__file__).parents[1:3]]
    directory = next(filter(Path.is_dir, candidates))
    return {path.stem: path for path in sorted(directory.glob("*.json"))}


class BertJobConfiguration:
    """The mutable content (`config`) of a job file, which `resolve_job` validates.

    `config_file_path` is the path of a job file, or the name of a shipped job.
    """

    def __init__(self, config_file_path: str | Path) -> None:
        paths.require_local_path(config_file_path)
        self.path = Path(config_file_path)
        if not self.path.exists() and str(self.path.parent) in (".", "job_configs"):
            self.path = list_shipped_jobs().get(self.path.name.removesuffix(".json"), self.path)
        self.config: dict[str, Any] = _read_job_file(self.path)
        self._overridden_keys: list[str] = []
        self._sampled_keys: list[str] = []

    def get_name(self) -> str:
        """Return the job's `name`."""
        return str(self.config["name"])

    def replace_path_placeholders(self, path: str | Path) -> None:
        """Replace a leading `placeholder/` in each of the job's paths with `path`."""
        paths.replace_placeholders(self.config, path)

    def set_value(self, key: str, value: Any) -> None:
        """Set the dotted `key`, such as `training.seed` or `phases.1.learning_rate`, to `value`."""
        *parents, name = key.split(".")
        if len(parents) >= MAX_NESTING_DEPTH:
            raise build_nesting_error(f"The key {format_value(key)}")
        node: Any = self.config
        try:
            for depth, parent in enumerate(parents):
                subscript: Any = int(parent) if isinstance(node, list) else parent
                if isinstance(node, dict) and node.get(subscript) is None:
                    node[subscript] = {}
                if parents[:depth] == ["data", "datasets"] and isinstance(node[subscript], str):
                    node[subscript] = {"path": node[subscript]}
                node = node[subscript]
            node[int(name) if isinstance(node, list) else name] = value
        except (TypeError, ValueError, IndexError):
            raise InputError(f"Cannot set {key}: it is not a valid path of keys and list indices in this job") from None
        self._overridden_keys.append(key)

    def apply_override(self, assignment: str) -> None:
        """Apply `assignment`, a `KEY=VALUE` argument of `--set`."""
        key, separator, text = assignment.partition("=")
        if not (key and separator) or "://" in key:
            raise InputError(f"--set takes KEY=VALUE, not {format_value(assignment)}")
        key = key.strip()
        source = f"The value of --set {format_value(key)}"
        try:
            value = parse_value(text)
        except RecursionError:
            raise build_nesting_error(source) from None
        require_within_limits(value, source)
        is_numeric_string = STRING_KEY_PATTERN.fullmatch(key) and isinstance(value, int | float)
        is_choice = NONE_CHOICE_KEY_PATTERN.fullmatch(key) and value is None
        self.set_value(key, text if is_numeric_string or is_choice else value)

    def select_trial(self, trial: int) -> None:
        """Replace each distribution in the job with its sample for `trial`."""
        require_within_limits(self.config, str(self.path))
        sampled_config, self._sampled_keys = sample_trial(self.config, trial)
        if not self._sampled_keys:
            raise InputError(
                f"--trial {trial} requires a job with a distribution. {self.path} has none, so all trials would be "
                "identical"
            )
        self.config = sampled_config

    def resolve_job(self) -> JobConfig:
        """Return the validated job, with recipe defaults and absolute paths, or raise `InputError` with all errors."""
        require_within_limits(self.config, str(self.path))
        # No key accepts a URL that needs its secret, and the job's values reach logs, directory names and MLflow.
        content = redact_content(self.config)
        paths.replace_placeholders(content, os.environ.get("BERTJOB_PATH") or "data")
        paths.make_paths_absolute(content)
        if content.get("validation", {}) is None:
            del content["validation"]
        apply_recipe_defaults(content)
        job = validate_job(content, str(self.path))
        self._reject_shadowed_overrides(job)
        return job.model_copy(update={"sampled_keys": self._sampled_keys})

    def _reject_shadowed_overrides(self, job: JobConfig) -> None:
        """Raise `InputError` for an overridden key that every phase of `job` also sets."""
        for key in self._overridden_keys:
            section, _, name = key.partition(".")
            is_inherited_by_phases = section != "phases" and name in PHASE_KEYS
            if is_inherited_by_phases and job.phases and all(getattr(phase, name) is not None for phase in job.phases):
                raise InputError(f"Setting {key} would have no effect: every phase overrides it. Set phases.N.{name}")


def parse_value(text: str) -> Any:
    """Parse `text` as a boolean, `None`, a number or JSON, or else return it unchanged. No code is evaluated."""
    if text.lower() in KEYWORD_VALUES:
        return KEYWORD_VALUES[text.lower()]
    for parser in (int, _parse_number, _parse_json):
        with contextlib.suppress(ValueError):
            return parser(text)
    return text


def _parse_number(text: str) -> float | int:
    """Parse `text` as a float, and return an int if it is integral, so that `1e6` is a valid step count."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _reject_duplicate_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the `items` of a JSON object as a dict, or raise `ValueError` if a key is repeated."""
    for key, count in Counter(key for key, _ in items).items():
        if count > 1:
            raise ValueError(f"duplicate key {key!r} in one object")
    return dict(items)


def _parse_json(text: str | bytes) -> Any:
    return json.loads(text, parse_float=_parse_number, object_pairs_hook=_reject_duplicate_keys)


def _read_job_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw_bytes = file.read(MAX_JOB_BYTES + 1)
        if len(raw_bytes) > MAX_JOB_BYTES:
            raise ValueError(f"it is larger than {MAX_JOB_BYTES >> 20} MiB")
        content = _parse_json(raw_bytes)
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise build_nesting_error(str(path)) from None
    except ValueError as error:
        raise InputError(f"{path} is not a job file: {error}") from None
    require_within_limits(content, str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a job file: it must contain one JSON object, not {format_value(content)}")
    return content
