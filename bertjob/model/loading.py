"""Builds a job's transformers config, and loads pretrained models from the hub or a directory."""

import os
import re
from typing import Any, NamedTuple

import torch
import transformers
from pydantic import ValidationError
from transformers import PreTrainedConfig, PreTrainedModel

from bertjob.config.schema import JobConfig, ModelConfig
from bertjob.config.validation import find_shape_issues
from bertjob.errors import InputError, build_input_error, format_value
from bertjob.model.bert import BertFamily
from bertjob.model.family import ModelFamily
from bertjob.model.memory import require_memory

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

MODEL_FAMILIES: dict[str, ModelFamily] = {"bert": BertFamily()}
JOB_ONLY_KEYS = {"vocab_size_or_config_json_file", "model_type", "position_embedding_type"}
ACTIVATION_ALIASES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_new"}
# An attribute of a transformers config, so that checkpoints store it with the config. It is not exported.
DROPPED_MODULES_KEY = "bertjob_dropped_modules"


class LoadedModel(NamedTuple):
    """A pretrained model, and the optional modules that its checkpoint omitted, which are randomly initialized."""

    model: PreTrainedModel
    missing_modules: list[str]


def get_model_family(config: PreTrainedConfig | ModelConfig) -> ModelFamily:
    """Return the family of `config.model_type`."""
    return MODEL_FAMILIES[config.model_type]


def build_model_config(job: JobConfig, vocab_size: int, pad_token_id: int) -> PreTrainedConfig:
    """Return the transformers config of `job`, for a tokenizer with `vocab_size` and `pad_token_id`.

    Raise `InputError` if it contradicts the tokenizer or the pretrained model, or its parameters exceed the memory.
    """
    configured = job.bert_model_config.model_dump(exclude_unset=True, exclude_none=True, exclude=JOB_ONLY_KEYS)
    from_tokenizer = {"vocab_size": vocab_size, "pad_token_id": pad_token_id}
    required = {key: (value, "the tokenizer") for key, value in from_tokenizer.items()}
    pretrained_name = job.bert_model_file if job.use_pretrain else None
    if pretrained_name:
        config = load_pretrained_config(pretrained_name)
        family = get_model_family(config)
        required |= {key: (getattr(config, key), pretrained_name) for key in family.shape_keys + family.function_keys}
    else:
        family = get_model_family(job.bert_model_config)
        config = family.config_class()
    issues = [
        f"bert_model_config.{key}: {configured[key]}, but {source} has {value}. Remove the key"
        for key, (value, source) in required.items()
        if key in configured and _resolve_alias(configured[key]) != _resolve_alias(value)
    ]
    config.update(configured | from_tokenizer)
    issues += [f"{keys[0]}: {message}" for keys, message in find_shape_issues(job, config.to_dict())]
    if issues:
        raise build_input_error("The job does not match its model:", issues)
    require_memory(family, config, pretrained_name)
    return config


def _resolve_alias(value: Any) -> Any:
    return ACTIVATION_ALIASES.get(value, value)


def build_stock_config(content: dict[str, Any]) -> PreTrainedConfig:
    """Return a config with only those keys of the config `content` that a job can set.

    The others, such as a classifier's `id2label`, do not describe the pretraining model.
    """
    keys = (ModelConfig.model_fields.keys() - JOB_ONLY_KEYS) & content.keys()
    return MODEL_FAMILIES[content["model_type"]].config_class(**{key: content[key] for key in keys})


def load_pretrained_config(name: str) -> PreTrainedConfig:
    """Return the config of the hub model or directory `name`, or raise `InputError` if it is unsupported."""
    content = _read_config_content(name)
    model_type = content["model_type"] = content.get("model_type") or _infer_model_type(content, name)
    if not (isinstance(model_type, str) and model_type in MODEL_FAMILIES):
        supported_types = ", ".join(map(repr, MODEL_FAMILIES))
        raise InputError(f"{name} has model_type={format_value(model_type)}; bertjob supports only {supported_types}")
    family = MODEL_FAMILIES[model_type]
    for key in family.fixed_keys:
        supported = ModelConfig.model_fields[key].default
        if (actual := content.get(key, supported)) != supported:
            raise InputError(f"{name} has {key}={format_value(actual)}; bertjob supports only {supported!r}")
    if content.get("quantization_config"):
        raise InputError(f"{name} has a quantization_config; use the model that it was quantized from")
    try:
        ModelConfig.model_validate({key: content[key] for key in (*family.shape_keys, "vocab_size") if key in content})
        return build_stock_config(content)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        raise InputError(f"{name} has {error['loc'][0]}={format_value(error['input'])}: {error['msg']}") from None
    except Exception as error:  # the config classes raise several types
        raise InputError(f"Cannot load the model {name}: {error}") from None


def _read_config_content(name: str) -> dict[str, Any]:
    """Return the `config.json` of the hub model or directory `name`, or else Google's `bert_config.json`."""
    google_file = os.path.join(name, "bert_config.json")
    uses_google_file = os.path.isfile(google_file) and not os.path.exists(os.path.join(name, "config.json"))
    try:
        content, _ = PreTrainedConfig.get_config_dict(google_file if uses_google_file else name)
    except Exception as error:  # transformers and the hub raise many types
        raise InputError(f"Cannot load the model {name}: {error}") from None
    if not content:
        raise InputError(f"Cannot load the model {name}: it has no config.json")
    return content


def _infer_model_type(content: dict[str, Any], name: str) -> str:
    """Return the `model_type` of the config `content` of `name`, which predates that key."""
    architectures = content.get("architectures") or ["BertModel"]
    is_bert_class = isinstance(architectures, list) and re.match(r"Bert(For|Model)", str(architectures[0]))
    if not (is_bert_class and {"hidden_size", "num_hidden_layers", "intermediate_size"} <= content.keys()):
        raise InputError(f"The config of {name} has no model_type, and does not describe a BERT")
    return "bert"


def load_pretrained(name: str, initializer_range: float | None = None) -> LoadedModel:
    """Return the hub model or directory `name` in fp32, with its pretraining heads.

    `initializer_range` overrides the config's, for the modules that the checkpoint omits.
    """
    config = load_pretrained_config(name)
    config.initializer_range = initializer_range or config.initializer_range
    family = get_model_family(config)
    require_memory(family, config, name)
    try:
        model, loading_info = family.pretraining_class.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:
        raise InputError(f"Cannot load the parameters of {name}: {error}") from None
    missing_keys = sorted(loading_info["missing_keys"])
    if required_keys := [key for key in missing_keys if not key.startswith(tuple(family.optional_modules))]:
        raise InputError(f"{name} is missing {len(required_keys)} encoder parameters, such as {required_keys[0]}")
    missing_modules = [
        module
        for prefix, module in family.optional_modules.items()
        if any(key.startswith(prefix) for key in missing_keys)
    ]
    dropped_modules = {_get_module_name(key, model) for key in loading_info["unexpected_keys"]}
    set_dropped_modules(model.config, sorted(dropped_modules))
    return LoadedModel(model, missing_modules)


def _get_module_name(parameter_key: str, model: PreTrainedModel) -> str:
    """Return the shortest prefix of `parameter_key` that is not a module of `model`, such as `classifier`."""
    components = parameter_key.split(".")
    module_names = {name for name, _ in model.named_modules()}
    prefixes = (".".join(components[:length]) for length in range(1, len(components)))
    return next((prefix for prefix in prefixes if prefix not in module_names), parameter_key)


def get_dropped_modules(config: PreTrainedConfig) -> list[str]:
    """Return the modules of the pretrained checkpoint that the model of `config` does not have."""
    return getattr(config, DROPPED_MODULES_KEY, [])


def set_dropped_modules(config: PreTrainedConfig, modules: list[str]) -> None:
    """Record `modules` in `config` for `get_dropped_modules`, if there are any."""
    if modules:
        setattr(config, DROPPED_MODULES_KEY, modules)


def list_untrained_modules(job: JobConfig, model: PreTrainedModel) -> list[str]:
    """Return the modules of `model` that have their random initial parameters, and that `job` does not train."""
    return [] if job.data.next_sentence else get_model_family(model.config).list_untrained_nsp_modules(model)


@torch.no_grad()
def load_and_resize_pretrained(name: str, config: PreTrainedConfig, added_tokens: dict[int, list[int]]) -> LoadedModel:
    """Load `name` into a model built from `config`, whose vocabulary may be larger.

    `added_tokens` maps each new token id to the ids of its subwords, whose mean initializes its embedding and bias.
    """
    pretrained, missing_modules = load_pretrained(name, config.initializer_range)
    if pretrained.config.vocab_size + len(added_tokens) < config.vocab_size:
        raise InputError(
            f"The tokenizer has {config.vocab_size} tokens, but {name} has vocab_size={pretrained.config.vocab_size}"
        )
    model, pretrained_parameters = get_model_family(config).build_empty_model(config), pretrained.state_dict()
    set_dropped_modules(model.config, get_dropped_modules(pretrained.config))
    for key, parameter in model.named_parameters():
        row_count = min(len(parameter), len(pretrained_parameters[key]))  # they differ only along the vocabulary
        parameter[:row_count] = pretrained_parameters[key][:row_count]
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().bias):
        for token_id, subword_ids in added_tokens.items():
            table[token_id] = table[subword_ids].mean(0)
    return LoadedModel(model, missing_modules)
