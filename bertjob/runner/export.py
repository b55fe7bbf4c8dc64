"""Exports a live model or a checkpoint as a stock transformers directory with a model card."""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from bertjob.config.paths import is_hub_name
from bertjob.config.phases import resolve_phases
from bertjob.config.schema import JobConfig
from bertjob.data.tokenizer import WordPieceTokenizer, load_saved_tokenizer
from bertjob.filesystem import require_empty_directory, write_atomically
from bertjob.logging_utils import sanitize_text
from bertjob.model.loading import build_stock_config, get_dropped_modules, get_model_family, list_untrained_modules
from bertjob.run_directory import RunDirectory
from bertjob.training.checkpoint import Checkpoint, TrainState, get_parameter_tensors, open_checkpoint


def export_model(
    model: PreTrainedModel, tokenizer: WordPieceTokenizer, model_card: str, output_directory: Path
) -> None:
    """Atomically write `model`, `tokenizer` and `model_card` to `output_directory`."""
    with write_atomically(output_directory) as temporary_path:
        model.save_pretrained(temporary_path)
        config = build_stock_config(model.config.to_dict())
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(temporary_path)
        max_length = model.config.max_position_embeddings - get_model_family(model.config).position_offset
        tokenizer.transformers_tokenizer.model_max_length = max_length
        tokenizer.save_pretrained(temporary_path)
        (temporary_path / "README.md").write_text(model_card, encoding="utf-8")


def load_checkpoint_model(checkpoint: Checkpoint) -> PreTrainedModel:
    """Return the transformers model that `checkpoint` holds."""
    config = checkpoint.state.build_model_config()
    model = get_model_family(config).build_empty_model(config)
    checkpoint.load_tensors(get_parameter_tensors(model))
    return model


def export_checkpoint(source: Path, output_directory: Path) -> Path:
    """Export the checkpoint or run directory `source` to `output_directory`, and return the checkpoint's path."""
    require_empty_directory(output_directory)
    checkpoint = open_checkpoint(source)
    model, state = load_checkpoint_model(checkpoint), checkpoint.state
    job, run_directory = JobConfig.model_validate(state.job), RunDirectory(checkpoint.path.parents[1])
    model_card = build_model_card(job, model, state.health, state.train_state, run_directory)
    export_model(model, load_saved_tokenizer(checkpoint.path), model_card, output_directory)
    return checkpoint.path


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#!&:~$])", r"\\\1", sanitize_text(" ".join(text.split())))


def _format_source(name: str | None) -> str:
    """Return the hub `name` in backticks. A local path is private, so the model card says only that it is one."""
    return f"`{name}`" if name and not Path(name).is_absolute() and is_hub_name(name) else "a local directory or file"


def _format_table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def _format_validation_metrics(run_directory: RunDirectory, step: int) -> str:
    """Return a table of the validation at step 0, if there was one, and the last validation up to `step`."""
    records = [record for record in run_directory.read_metrics() if record["split"] == "validation"]
    initial_records = [record for record in records if record["step"] == 0]
    records = initial_records + [record for record in records if 0 < record["step"] <= step][-1:]
    if not records:
        return "The model was not validated up to this step."
    names = [name for name in ("mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy") if name in records[0]]
    rows = [[record["step"], *(record.get(name) and round(record[name], 4) for name in names)] for record in records]
    return f"On held-out text, with 15% of the tokens masked.\n\n{_format_table(['step', *names], rows)}"


def _format_heads(job: JobConfig, model: PreTrainedModel) -> str:
    """Return the paragraphs on which modules of `model` are trained by `job`, untrained, or dropped."""
    trained_modules = "encoder, MLM head, pooler and NSP head" if job.data.next_sentence else "encoder and MLM head"
    paragraphs = [f"This run trained the {trained_modules}."]
    if untrained_modules := list_untrained_modules(job, model):
        outputs = "`pooler_output` or " if "pooler" in untrained_modules else ""
        paragraphs.append(
            f"Untrained, with random parameters: {', '.join(untrained_modules)}. "
            f"Fine-tune the model before using {outputs}`seq_relationship_logits`."
        )
    if dropped_modules := get_dropped_modules(model.config):
        paragraphs.append(f"Dropped from the pretrained model: {', '.join(map(_escape_markdown, dropped_modules))}.")
    return "\n\n".join(paragraphs)


def build_model_card(
    job: JobConfig, model: PreTrainedModel, health: dict[str, Any], state: TrainState, run_directory: RunDirectory
) -> str:
    """Return the README.md of `model`, trained by `job` up to `state` on the data in the `health` report."""
    config, training = model.config, job.training
    origin = f"continued from {_format_source(job.bert_model_file)}" if job.use_pretrain else "trained from scratch"
    dataset_rows = [
        [_escape_markdown(name), f"{dataset['documents']:,}", f"{dataset['tokens']:,}", f"{dataset['epochs']:g}"]
        for name, dataset in health["datasets"].items()
    ]
    phase_rows = [
        [
            len(phase.steps),
            phase.max_seq_length,
            phase.global_batch_size,
            phase.learning_rate,
            f"{phase.masked_lm_prob:.0%} ({phase.masking})",
        ]
        for phase in resolve_phases(job)
    ]
    return f"""---
library_name: transformers
pipeline_tag: fill-mask
tags: [{config.model_type}, bertjob]
---

# {_escape_markdown(job.name)}

A BERT of {config.num_hidden_layers} layers, hidden size {config.hidden_size} and {model.num_parameters():,} parameters,
{origin} with bertjob for {state.step:,} steps and {state.token_count:,} tokens.
Its tokenizer has {config.vocab_size:,} tokens and comes from {_format_source(job.bert_token_file)}.
Load it with `AutoModel`, `{type(model).__name__}` or the fill-mask pipeline.

## Heads

{_format_heads(job, model)}

## Data

{_format_table(["Dataset", "Documents", "Tokens", "Planned epochs"], dataset_rows)}

## Recipe

The {job.recipe} recipe: {training.optimizer} with a {training.schedule} schedule,
{training.initialization} initialization, dropout {config.hidden_dropout_prob}, seed {training.seed},
{"with" if job.data.next_sentence else "without"} next-sentence prediction.

{_format_table(["Steps", "Sequence length", "Batch size", "Peak learning rate", "Masking"], phase_rows)}

## Validation

{_format_validation_metrics(run_directory, state.step)}
"""
