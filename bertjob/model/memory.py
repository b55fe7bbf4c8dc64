"""Rejects a model that cannot fit in memory, from its config alone."""

import copy
import resource
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedConfig

from bertjob.errors import InputError
from bertjob.logging_utils import format_bytes
from bertjob.model.family import ModelFamily

CPU = torch.device("cpu")
FP32_BYTES = 4


def get_total_memory(device: torch.device) -> int:
    """Return the memory of `device` in bytes. For a CPU, a cgroup's limit counts."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limit_file, physical_bytes = Path("/sys/fs/cgroup/memory.max"), psutil.virtual_memory().total
    limit = limit_file.read_text().strip() if limit_file.exists() else ""
    return min(physical_bytes, int(limit)) if limit.isdecimal() else physical_bytes


def require_memory(
    family: ModelFamily,
    config: PreTrainedConfig,
    pretrained_name: str | None,
    bytes_per_parameter: int = FP32_BYTES,
    device: torch.device = CPU,
    process_count: int = 1,
) -> None:
    """Raise `InputError` unless `process_count` processes on `device` can each hold the model of `config`.

    `pretrained_name` is the model that `config` comes from, or None if it comes from the job.
    """
    available_bytes = get_total_memory(device) // process_count
    if device.type == "cpu":
        limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        available_bytes = min([available_bytes, *(limit for limit in limits if limit != resource.RLIM_INFINITY)])
    parameter_count = family.count_parameters(config)
    if parameter_count * bytes_per_parameter <= available_bytes:
        return
    key = _find_oversized_key(family, config)
    setting = f"{key}={getattr(config, key)}"
    if pretrained_name:
        remedy = f"{pretrained_name} has {setting}; use a smaller model"
    elif key == "vocab_size":
        remedy = f"bert_token_file has {setting}; use a smaller vocabulary"
    else:
        remedy = f"Lower bert_model_config.{key} ({getattr(config, key)})"
    sharing = f" for each of {process_count} ranks" if process_count > 1 else ""
    raise InputError(
        f"The model does not fit in memory: its {parameter_count:,} parameters need at least "
        f"{format_bytes(parameter_count * bytes_per_parameter)}, and {device} has {format_bytes(available_bytes)}"
        f"{sharing}. {remedy}, or use a device with more memory"
    )


def _find_oversized_key(family: ModelFamily, config: PreTrainedConfig) -> str:
    """Return the key of `config` that saves the most parameters if it is lowered to the default of `family`."""
    default_config = family.config_class()

    def count_parameters_with_default(key: str) -> int:
        reduced_config = copy.copy(config)
        setattr(reduced_config, key, min(getattr(config, key), getattr(default_config, key)))
        return family.count_parameters(reduced_config)

    return min((*family.shape_keys, "vocab_size"), key=count_parameters_with_default)
