"""`bertjob init`: writes a job whose model size and step count suit the corpus and this machine."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from bertjob.config.paths import is_hub_name, to_absolute_path, to_directory_name
from bertjob.config.recipes import MODEL_SIZES, compute_fast_batch_size
from bertjob.config.schema import DatasetConfig, ModelConfig, build_json_schema
from bertjob.data.readers.input_files import InputFile, list_input_files
from bertjob.data.tokenizer import WordPieceTokenizer, load_tokenizer
from bertjob.errors import InputError
from bertjob.filesystem import write_json
from bertjob.logging_utils import format_duration
from bertjob.model.loading import get_model_family, load_pretrained_config
from bertjob.tools.input_data import read_texts
from bertjob.tools.tokenizer_choice import find_published_tokenizer
from bertjob.tools.vocab import write_tokenizer
from bertjob.training import autotune

logger = logging.getLogger(__name__)
SCHEMA_FILE_NAME = "bertjob.schema.json"
SAMPLE_CHARACTER_COUNT, MAX_SAMPLE_FILE_COUNT = 2_000_000, 16

MIN_VOCAB_SIZE, MAX_VOCAB_SIZE = 1000, 30_000

SEQ_LENGTH = 128
MASK_PROBABILITY = 0.3  # as in the fast recipe; used only to estimate FLOPs
EXPECTED_MFU = 0.5
DEFAULT_GPU_HOURS, DEFAULT_CPU_HOURS = 12, 0.25
MIN_STEP_COUNT = 20

MAX_EPOCHS_FROM_SCRATCH = 20
MAX_EPOCHS_WITHOUT_DROPOUT = 5
MIN_TOKENS_PER_LAYER_PARAMETER = 1  # with fewer, a smaller model reaches a lower loss

MAX_ADAPTATION_EPOCHS = 3
ADAPTATION_BATCH_SIZE_PER_DEVICE = 32
ADAPTATION_LEARNING_RATE = 5e-5


@dataclass(frozen=True)
class _TrainingBudget:
    """The limits that the time budget and the corpus size put on training."""

    flops: float
    corpus_token_count: float
    max_epochs: int

    def compute_token_count(self, config: PreTrainedConfig) -> float:
        """Return the number of tokens that the model of `config` can train on within both limits."""
        return min(self.flops / _estimate_flops_per_token(config), self.max_epochs * self.corpus_token_count)


def write_job(
    dataset: DatasetConfig, job_file: Path, pretrained_name: str | None, tokenizer_name: str | None, hours: float | None
) -> list[str]:
    """Write a job that trains on `dataset` for up to about `hours` to `job_file`, and return a summary for the user.

    The job adapts the model `pretrained_name`, or trains from scratch if that is None.
    """
    files = list_input_files(dataset)
    sample_texts, character_count = _sample_corpus(files)
    tokenizer_name = (
        tokenizer_name
        or pretrained_name
        or find_published_tokenizer(files)
        or _train_tokenizer(dataset, character_count, job_file)
    )
    tokenizer = load_tokenizer(tokenizer_name)
    corpus_token_count = character_count * len(_encode_texts(sample_texts, tokenizer)) / sum(map(len, sample_texts))

    gpu_count = torch.cuda.device_count()
    device_count = max(gpu_count, 1)
    device = torch.device("cuda" if gpu_count else "cpu")
    dtype = autotune.DTYPES[autotune.choose_fastest_precision(device)]
    flops_per_second = EXPECTED_MFU * device_count * autotune.measure_peak_flops(device, dtype)
    hours = hours or (DEFAULT_GPU_HOURS if gpu_count else DEFAULT_CPU_HOURS)
    max_epochs = MAX_ADAPTATION_EPOCHS if pretrained_name else MAX_EPOCHS_FROM_SCRATCH
    budget = _TrainingBudget(flops_per_second * 3600 * hours, corpus_token_count, max_epochs)

    job_name = to_directory_name(Path(str(dataset.path).partition("*")[0]).stem)
    job: dict[str, Any] = {
        "$schema": SCHEMA_FILE_NAME,
        "name": job_name,
        "bert_token_file": _to_hub_name_or_absolute_path(tokenizer_name),
    }
    if pretrained_name:
        config = load_pretrained_config(pretrained_name)
        batch_size = ADAPTATION_BATCH_SIZE_PER_DEVICE * device_count
        job |= {"bert_model_file": _to_hub_name_or_absolute_path(pretrained_name), "use_pretrain": True}
    else:
        config = _choose_model_size(tokenizer.vocab_size, budget)
        batch_size = compute_fast_batch_size(config.hidden_size) * device_count
        job |= {"recipe": "fast", "bert_model_config": _build_model_section(config, budget)}
    step_count = _round_step_count(budget.compute_token_count(config) / (batch_size * SEQ_LENGTH))
    job["data"] = _build_data_section(job_name, dataset, config)
    job["training"] = {
        "total_training_steps": step_count,
        "global_batch_size": batch_size,
        "validation_steps": max(step_count // 10, 10),
    }
    if pretrained_name:
        job["training"]["learning_rate"] = ADAPTATION_LEARNING_RATE
    write_json(job_file.absolute().with_name(SCHEMA_FILE_NAME), build_json_schema())
    write_json(job_file.absolute(), job)

    estimated_seconds = step_count * batch_size * SEQ_LENGTH * _estimate_flops_per_token(config) / flops_per_second
    hardware = f"{gpu_count} GPUs" if gpu_count else "no GPU"
    action = f"adapts {pretrained_name}" if pretrained_name else "trains a new BERT"
    return [
        f"The corpus has about {corpus_token_count:,.0f} tokens, and this machine has {hardware}.",
        f"{job_file} {action} ({config.num_hidden_layers} layers, hidden size {config.hidden_size}) "
        f"for {step_count:,} steps: roughly {format_duration(estimated_seconds)}. Next:",
        f"  bertjob pretrain {job_file} --dry-run",
        f"  bertjob pretrain {job_file}",
    ]


def _sample_corpus(files: list[InputFile]) -> tuple[list[str], float]:
    """Return texts from the start of evenly spaced `files`, and the estimated character count of all `files`."""
    sampled_files = files[:: math.ceil(len(files) / MAX_SAMPLE_FILE_COUNT)]
    sample_texts, character_count = [], 0.0
    for file in sampled_files:
        file_character_count = file_byte_count = 0
        for text in read_texts(file):
            sample_texts.append(text[:SAMPLE_CHARACTER_COUNT])
            file_character_count += len(text)
            file_byte_count += len(text.encode())
            if file_character_count > SAMPLE_CHARACTER_COUNT / len(sampled_files):
                characters_per_byte = file_character_count / file_byte_count
                file_character_count = max(file_character_count, int(characters_per_byte * _estimate_text_bytes(file)))
                break
        character_count += file_character_count
    if not sample_texts:
        raise InputError(f"There is no text in {files[0].source.path}")
    total_bytes = sum(file.size for file in files)
    sampled_bytes = sum(file.size for file in sampled_files)
    return sample_texts, character_count * total_bytes / sampled_bytes


def _estimate_text_bytes(file: InputFile) -> int:
    """Estimate the bytes of text in `file` from its size and a typical compression ratio."""
    if file.is_compressed():
        return 3 * file.size
    return 2 * file.size if file.format == "parquet" else file.size


def _train_tokenizer(dataset: DatasetConfig, character_count: float, job_file: Path) -> str:
    """Train a tokenizer on `dataset`, of `character_count` characters, and return its directory, next to `job_file`."""
    tokenizer_directory = job_file.absolute().with_name(f"{job_file.stem}-tokenizer")
    vocab_size = int(min(max(4 * character_count**0.5, MIN_VOCAB_SIZE), MAX_VOCAB_SIZE))
    summary = write_tokenizer(
        dataset, tokenizer_directory, size=None, cased=False, base_name=None, default_vocab_size=vocab_size
    )
    logger.info("%s", summary)
    return str(tokenizer_directory)


def _encode_texts(texts: list[str], tokenizer: WordPieceTokenizer) -> list[int]:
    """Return the concatenated token ids of `texts`, without special tokens."""
    encodings = tokenizer.transformers_tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [token_id for encoding in encodings for token_id in encoding.ids]


def _estimate_flops_per_token(config: PreTrainedConfig) -> float:
    return get_model_family(config).estimate_flops_per_token(config, SEQ_LENGTH, MASK_PROBABILITY)


def _choose_model_size(vocab_size: int, budget: _TrainingBudget) -> PreTrainedConfig:
    """Return the config of the largest of `MODEL_SIZES` for which `budget` has enough tokens, or else the smallest."""
    config_class = get_model_family(ModelConfig()).config_class
    configs = [config_class(vocab_size=vocab_size, **shape) for shape in MODEL_SIZES.values()]
    for config in reversed(configs):
        layer_parameter_count = 12 * config.num_hidden_layers * config.hidden_size**2
        if budget.compute_token_count(config) >= MIN_TOKENS_PER_LAYER_PARAMETER * layer_parameter_count:
            return config
    return configs[0]


def _round_step_count(step_count: float) -> int:
    """Round `step_count` to two significant digits, and up to `MIN_STEP_COUNT`."""
    return max(int(float(f"{step_count:.2g}")), MIN_STEP_COUNT)


def _build_model_section(config: PreTrainedConfig, budget: _TrainingBudget) -> dict[str, Any]:
    """Return the job's `bert_model_config`: the shape of `config`, with dropout if `budget` allows many epochs."""
    section = {key: getattr(config, key) for key in MODEL_SIZES["tiny"]}
    if budget.compute_token_count(config) > MAX_EPOCHS_WITHOUT_DROPOUT * budget.corpus_token_count:
        section |= {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    return section


def _build_data_section(dataset_name: str, dataset: DatasetConfig, config: PreTrainedConfig) -> dict[str, Any]:
    """Return the job's `data`. `dataset` is written as a plain path unless it has other non-default keys."""
    dataset_content = dataset.model_dump(exclude_defaults=True)
    return {
        "datasets": {dataset_name: dataset_content if len(dataset_content) > 1 else dataset.path},
        "max_seq_length": min(SEQ_LENGTH, config.max_position_embeddings),
        "next_sentence": False,
        "deduplicate": "near",
    }


def _to_hub_name_or_absolute_path(name: str) -> str:
    """Return the model or tokenizer `name` in a form that does not depend on the working directory."""
    return name if is_hub_name(name) else to_absolute_path(name)
