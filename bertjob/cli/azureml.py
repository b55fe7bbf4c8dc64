"""Translation of AzureML-BERT's flags into bertjob options and job keys."""

import argparse
import json
import os
from typing import Any, NoReturn

from bertjob.errors import InputError

# Flags that set one job key, to the flag's value.
JOB_KEY_BY_FLAG = {
    "max_seq_length": "data.max_seq_length",
    "max_predictions_per_seq": "data.max_predictions_per_seq",
    "masked_lm_prob": "data.masked_lm_prob",
    "seed": "training.seed",
    "log_steps": "training.log_steps",
    "use_pretrain": "use_pretrain",
}
# Flags that set one option of `bertjob pretrain`, to the flag's value.
OPTION_BY_FLAG = {"output_dir": "--output-dir", "master_port": "--master-port", "epochs": "--stop-after-shards"}
SINGLE_DEVICE_FLAG = "use_multigpu_with_single_device_per_process"
OTHER_FLAGS = [
    "config_file",
    "config_file_path",
    "train_path",
    "validation_path",
    "tokenizer_path",
    "load_training_checkpoint",
    "train_batch_size",
    "gradient_accumulation_steps",
    "fp16",
    "loss_scale",
    "no_cuda",
    "backend",
    SINGLE_DEVICE_FLAG,
    "accumulate_gradients",  # ignored: gradients are always all-reduced once per step
    "local_rank",  # ignored: the launcher's environment has it
]
REMEDY_BY_UNSUPPORTED_FLAG = {
    "best_cp_dir": "The best checkpoint is kept in RUN/checkpoints; set the run directory with --output_dir",
    "latest_cp_dir": "The latest checkpoints are kept in RUN/checkpoints; set the run directory with --output_dir",
    "do_lower_case": "The tokenizer determines the casing; select it with --tokenizer_path",
}
FLAG_ALIASES = {
    "max_predictions_per_seq": ["--max_pred"],
    "masked_lm_prob": ["--mlm_prob"],
    "config_file": ["--cf"],
    "load_training_checkpoint": ["--load_cp"],
}
# AzureML-BERT's defaults, where they differ from bertjob's.
JOB_KEY_DEFAULTS = {"data.max_seq_length": 512, "data.max_predictions_per_seq": 80, "training.log_steps": 50}
DEFAULT_TRAIN_BATCH_SIZE = 32


class _FlagParser(argparse.ArgumentParser):
    """An argument parser that raises `InputError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def translate_arguments(arguments: list[str]) -> list[str]:
    """Return the command-line `arguments` with AzureML-BERT's flags translated, or unchanged if there are none."""
    if arguments[:1] != ["pretrain"]:
        return arguments
    flags, remaining_arguments = _parse_flags(arguments[1:])
    if not flags:
        return arguments
    for name, remedy in REMEDY_BY_UNSUPPORTED_FLAG.items():
        if name in flags:
            raise InputError(f"--{name} is not supported. {remedy}")
    if "config_file" not in flags:
        raise InputError(
            f"--{next(iter(flags))} is an AzureML-BERT flag, and requires --config_file instead of JOB. "
            "With JOB, use --set"
        )
    from bertjob.config.configuration import BertJobConfiguration

    job_file = os.path.join(flags.get("config_file_path", ""), flags["config_file"])
    content = BertJobConfiguration(job_file).config
    translated_arguments = ["pretrain", job_file]
    for key, value in _translate_to_overrides(flags, content).items():
        translated_arguments += ["--set", f"{key}={value}"]
    for option, value in _translate_to_options(flags, content).items():
        translated_arguments += [option, value]
    return translated_arguments + remaining_arguments


def _parse_flags(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the values of AzureML-BERT's flags in `arguments` by name, and the remaining arguments."""
    parser = _FlagParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in [*JOB_KEY_BY_FLAG, *OPTION_BY_FLAG, *OTHER_FLAGS, *REMEDY_BY_UNSUPPORTED_FLAG]:
        parser.add_argument(f"--{name}", *FLAG_ALIASES.get(name, []), nargs="?", const="True")
    namespace, remaining_arguments = parser.parse_known_args(arguments)
    return vars(namespace), remaining_arguments


def _parse_boolean_flag(flags: dict[str, str], name: str) -> bool:
    """Return the boolean value of the flag `name`, or false if it is not in `flags`."""
    text = flags.get(name, "False")
    if text.lower() not in ("true", "false"):
        raise InputError(f"--{name} takes True or False, not {text!r}")
    return text.lower() == "true"


def _parse_count_flag(flags: dict[str, str], name: str, default: int) -> int:
    """Return the positive integer value of the flag `name`, or `default` if it is not in `flags`."""
    text = flags.get(name, str(default))
    if not text.isdecimal() or int(text) == 0:
        raise InputError(f"--{name} takes a positive integer, not {text!r}")
    return int(text)


def _has_key(content: dict[str, Any], key: str) -> bool:
    """Return whether the job's `content` sets `key`, which has the form `section.name`."""
    section, name = key.split(".")
    return isinstance(content.get(section), dict) and name in content[section]


def _translate_to_overrides(flags: dict[str, str], content: dict[str, Any]) -> dict[str, Any]:
    """Return the `--set` values for `flags`, and AzureML-BERT's defaults for keys that the job's `content` omits."""
    overrides: dict[str, Any] = {key: value for key, value in JOB_KEY_DEFAULTS.items() if not _has_key(content, key)}
    overrides |= {key: flags[name] for name, key in JOB_KEY_BY_FLAG.items() if name in flags}
    if "train_path" in flags:
        overrides["data.datasets"] = json.dumps({"wiki_pretrain_dataset": flags["train_path"]})
    if "validation_path" in flags:
        overrides["validation.path"] = json.dumps(flags["validation_path"])
    if "tokenizer_path" in flags:
        overrides["bert_token_file"] = json.dumps(os.path.abspath(flags["tokenizer_path"]))
    if _parse_boolean_flag(flags, "fp16"):
        overrides["training.precision"] = "fp16"
    is_loss_scale_zero = not flags.get("loss_scale", "0").strip("0.")  # 0 or 0.0 selects dynamic loss scaling
    if not is_loss_scale_zero:
        overrides["training.loss_scale"] = flags["loss_scale"]
    accumulation_steps = _parse_count_flag(flags, "gradient_accumulation_steps", default=1)
    if accumulation_steps > 1:
        batch_size = _parse_count_flag(flags, "train_batch_size", DEFAULT_TRAIN_BATCH_SIZE)
        overrides["training.micro_batch_size"] = (batch_size + accumulation_steps - 1) // accumulation_steps
    return overrides


def _translate_to_options(flags: dict[str, str], content: dict[str, Any]) -> dict[str, str]:
    """Return the options of `bertjob pretrain`, with their values, for `flags` and the job's `content`."""
    options = {option: flags[name] for name, option in OPTION_BY_FLAG.items() if name in flags}
    if "train_batch_size" in flags or not _has_key(content, "training.global_batch_size"):
        options["--batch-per-rank"] = str(_parse_count_flag(flags, "train_batch_size", DEFAULT_TRAIN_BATCH_SIZE))
    backend = flags.get("backend", "nccl")
    if backend not in ("nccl", "gloo"):
        raise InputError(
            f"--backend takes nccl or gloo, not {backend!r}. bertjob uses NCCL on GPUs, and gloo with --device cpu"
        )
    if _parse_boolean_flag(flags, "no_cuda"):
        options["--device"] = "cpu"
    elif backend == "gloo" and _is_cuda_available():
        raise InputError("GPUs always use NCCL: omit --backend gloo, or add --no_cuda True")
    if _parse_boolean_flag(flags, SINGLE_DEVICE_FLAG):
        options["--devices"] = "1"
    checkpoint_path = flags.get("load_training_checkpoint", "False")
    if checkpoint_path.lower() not in ("false", "none"):
        if not os.path.isdir(checkpoint_path):
            raise InputError(
                f"--load_training_checkpoint takes a bertjob checkpoint directory, not {checkpoint_path!r}. To resume, "
                "omit it and repeat the command. AzureML-BERT's checkpoints are pickles: save the model as a "
                "transformers directory, and load that with use_pretrain and bert_model_file"
            )
        options["--from-checkpoint"] = checkpoint_path
    return options


def _is_cuda_available() -> bool:
    import torch

    return torch.cuda.is_available()
