"""`bertjob report`: renders runs as one self-contained HTML page, without scripts."""

from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from transformers import PreTrainedModel

from bertjob.data.health import format_health_report
from bertjob.data.tokenizer import WordPieceTokenizer, load_tokenizer
from bertjob.errors import InputError
from bertjob.filesystem import read_json, write_text
from bertjob.logging_utils import sanitize_text
from bertjob.model.loading import load_pretrained
from bertjob.redaction import redact_content
from bertjob.run_directory import MetricsRecord, RunDirectory
from bertjob.runner.export import load_checkpoint_model
from bertjob.runner.identity import flatten_keys
from bertjob.tools import charts
from bertjob.tools.status import get_status, open_run_directory
from bertjob.training.checkpoint import find_latest_valid_checkpoint

GENERATOR_MARKER = 'name="generator" content="bertjob"'  # in report.html; only a file that has it is overwritten
CHART_TITLES = {
    "mlm_loss": "MLM loss",
    "mlm_accuracy": "MLM accuracy",
    "nsp_loss": "NSP loss",
    "nsp_accuracy": "NSP accuracy",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Throughput, tokens per second",
}
FIRST_MASKED_POSITION, MASK_STRIDE = 2, 6


class SampleToken(NamedTuple):
    """A token of a sample text, and the model's prediction for it if it was masked."""

    text: str
    prediction: str | None


def write_report(run_paths: list[Path], output_file: Path) -> None:
    """Write the report on the run directories `run_paths` to `output_file`."""
    run_directories = [open_run_directory(path) for path in run_paths]
    if output_file.exists() and GENERATOR_MARKER not in output_file.read_text(errors="replace"):
        raise InputError(f"{output_file} exists and is not a bertjob report; specify another --output")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bertjob.tools", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        # For each value before it is escaped, because in the page a URL would extend into the markup after it.
        finalize=lambda value: sanitize_text(value) if type(value) is str else value,
    )
    html = environment.get_template("report.html").render(
        runs=[_describe_run(run_directory) for run_directory in run_directories],
        charts=_build_charts(run_directories),
        differences=_find_job_differences(run_directories),
        layout=charts,
    )
    write_text(output_file.absolute(), html)


def _describe_run(run_directory: RunDirectory) -> dict[str, Any]:
    """Return the template's variables for `run_directory`: its status, corpus health and sample predictions."""
    health = read_json(run_directory.health_file) if run_directory.health_file.exists() else None
    return get_status(run_directory.path) | {
        "directory_name": run_directory.path.resolve().name,
        "health_lines": format_health_report(health) if health else [],
        "samples": _predict_samples(run_directory, health["validation"]["samples"]) if health else [],
    }


def _build_charts(run_directories: list[RunDirectory]) -> list[charts.Chart]:
    """Return a chart for each metric of `CHART_TITLES` that one of `run_directories` has recorded."""
    records_by_run = [run_directory.read_metrics() for run_directory in run_directories]
    return [
        charts.build_chart(title, series_list, include_zero="loss" not in metric_name)
        for metric_name, title in CHART_TITLES.items()
        if (series_list := _collect_series(records_by_run, metric_name))
    ]


def _collect_series(records_by_run: list[list[MetricsRecord]], metric_name: str) -> list[charts.Series]:
    """Return a series for each run and split that has values of `metric_name`."""
    series_list = []
    for run_index, records in enumerate(records_by_run):
        for split in ("train", "validation"):
            points = [
                (record["step"], record[metric_name])
                for record in records
                if record["split"] == split and record.get(metric_name) is not None
            ]
            if points:
                series_list.append(charts.Series(run_index, split, np.array(points, float)))
    return series_list


def _find_job_differences(run_directories: list[RunDirectory]) -> dict[str, list[Any]]:
    """Return each run's value for every dotted job key on which `run_directories` differ."""
    job_files = [run_directory.job_file for run_directory in run_directories]
    jobs = [flatten_keys(redact_content(read_json(path))) if path.exists() else {} for path in job_files]
    keys = dict.fromkeys(key for job in jobs for key in job)
    values_by_key = {key: [job.get(key, "") for job in jobs] for key in keys}
    return {key: values for key, values in values_by_key.items() if any(value != values[0] for value in values)}


def _predict_samples(run_directory: RunDirectory, texts: list[str]) -> list[list[SampleToken]]:
    """Return the predictions for `texts` of the exported model or else the latest checkpoint, if there is one."""
    if run_directory.is_finished():
        model_directory = run_directory.model_directory
        model = load_pretrained(str(model_directory)).model
    elif checkpoint := find_latest_valid_checkpoint(run_directory):
        model_directory = checkpoint.path
        model = load_checkpoint_model(checkpoint)
    else:
        return []
    model.eval()
    tokenizer = load_tokenizer(str(model_directory))
    return [_predict_masked_tokens(model, tokenizer, text) for text in texts]


@torch.no_grad()
def _predict_masked_tokens(model: PreTrainedModel, tokenizer: WordPieceTokenizer, text: str) -> list[SampleToken]:
    """Mask one in `MASK_STRIDE` tokens of `text`, and return its tokens with the predictions of `model`."""
    transformers_tokenizer = tokenizer.transformers_tokenizer
    input_ids = transformers_tokenizer.encode(text, truncation=True, max_length=model.config.max_position_embeddings)
    masked_positions = range(FIRST_MASKED_POSITION, len(input_ids) - 1, MASK_STRIDE)
    masked_input_ids = [
        tokenizer.mask_token_id if position in masked_positions else token_id
        for position, token_id in enumerate(input_ids)
    ]
    logits = model(torch.tensor([masked_input_ids])).prediction_logits[0]
    predictions = transformers_tokenizer.convert_ids_to_tokens(logits.argmax(1).tolist())
    tokens = [
        SampleToken(token, predictions[position] if position in masked_positions else None)
        for position, token in enumerate(transformers_tokenizer.convert_ids_to_tokens(input_ids))
    ]
    return tokens[1:-1]  # without [CLS] and [SEP]
