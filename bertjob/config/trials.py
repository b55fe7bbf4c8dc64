"""Sampling the distributions in a job for one trial of a hyperparameter search."""

import random
import sys
from typing import Any, get_args

from bertjob.config.schema import DISTRIBUTIONS, iterate_sections
from bertjob.errors import InputError, format_value


def sample_trial(content: dict[str, Any], trial: int) -> tuple[dict[str, Any], list[str]]:
    """Return the job's `content` with each distribution replaced by its sample for `trial`, and their dotted keys.

    Only `trial` and its key seed a sample, so adding a distribution does not change the other samples.
    """
    sampled_keys: dict[str, None] = {}

    def sample_node(node: Any, location: tuple[str, ...], seed_suffix: str = "") -> Any:
        if isinstance(node, list):
            return [sample_node(item, (*location, str(index))) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if len(node) == 1 and location:
            [(distribution, parameters)] = node.items()
            if distribution in DISTRIBUTIONS and isinstance(parameters, list):
                key = ".".join(location)
                sampled_keys[key] = None
                quantile = random.Random(f"{trial}.{key}{seed_suffix}").random()
                # An alternative of `choice` may be a distribution, which needs an independent quantile.
                sample = _sample_distribution(distribution, parameters, quantile, key)
                return sample_node(sample, location, f"{seed_suffix}+")
        return {name: sample_node(value, (*location, name)) for name, value in node.items()}

    return sample_node(content, ()), list(sampled_keys)


def _sample_distribution(distribution: str, parameters: list[Any], quantile: float, key: str) -> Any:
    """Return the value of `distribution` at `quantile`, which is in [0, 1), for the job's dotted `key`."""
    if distribution == "choice":
        if not parameters:
            raise InputError(f"{key}: choice requires at least one value, not []")
        return parameters[int(quantile * len(parameters))]
    is_logarithmic, is_integer = distribution == "log_uniform", _is_integer_key(key)
    lower_limit = 0 if is_logarithmic else -sys.maxsize
    bound_types = (int,) if is_integer else (int, float)
    is_numeric_pair = len(parameters) == 2 and all(type(bound) in bound_types for bound in parameters)
    if not (is_numeric_pair and lower_limit < parameters[0] < parameters[1] < sys.float_info.max):
        constraint = f"{'integers ' if is_integer else ''}{'0 < ' if is_logarithmic else ''}low < high"
        raise InputError(f"{key}: {distribution} takes [low, high] with {constraint}, not {format_value(parameters)}")
    low, high = parameters
    value = low * (high / low) ** quantile if is_logarithmic else low + (high - low) * quantile
    return round(value) if is_integer else value


def _is_integer_key(key: str) -> bool:
    """Return whether the schema's type of the dotted `key` is an integer. A name has one type in all sections."""
    name = key.rpartition(".")[2]
    fields = (section.model_fields.get(name) for _, section in iterate_sections())
    return any(field and _accepts_integers(field.annotation) for field in fields)


def _accepts_integers(annotation: Any) -> bool:
    return annotation is int or any(map(_accepts_integers, get_args(annotation)))
