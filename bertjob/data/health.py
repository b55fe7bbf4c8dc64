"""The health report: corpus statistics, what was dropped, and the job's number of epochs.

The report is stored as `data.json` and printed by `--json`, so its keys and strings are public.
"""

import math
from typing import Any

from bertjob.config.phases import resolve_phases
from bertjob.config.schema import JobConfig
from bertjob.data.casing import Casing
from bertjob.data.coverage import compute_tolerated_fraction, describe_casing_conflict
from bertjob.data.sampler import Sampler
from bertjob.data.splits import Corpus, DatasetSplit
from bertjob.data.text_statistics import NORMALIZATION_KINDS
from bertjob.data.token_store import TokenStore
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.errors import InputError

COUNT_KEYS = ("documents", "sentences", "tokens")
EPOCH_WARNING_THRESHOLD = 100
LOST_TEXT_WARNING_FRACTION = 0.005  # of the characters; English Wikipedia has a tenth as many accents
MAX_SAMPLE_COUNT = 3
MAX_SAMPLE_TOKENS = 30


def check_tokenizer_coverage(job: JobConfig, dataset_name: str, store: TokenStore) -> None:
    """Raise `InputError` if the tokenizer of `job` loses too much of the text in `store`."""
    if job.data.max_unknown_rate == 1:
        return
    if conflict := describe_casing_conflict(store.text_statistics, Casing(job.do_lower_case, job.strip_accents)):
        raise InputError(
            f"The tokenizer {job.bert_token_file} contradicts its vocabulary in {dataset_name}: {conflict}"
        )
    unknown_rate = _compute_unknown_rate(store)
    if unknown_rate - compute_tolerated_fraction(store.text_statistics) > job.data.max_unknown_rate:
        unit = "characters" if store.text_statistics else "tokens"
        is_caused_by_case = _compute_fraction(store, "lost_without_lowercasing") > unknown_rate / 2
        remedy = "Set do_lower_case to true, use" if is_caused_by_case else "Use"
        raise InputError(
            f"{unknown_rate:.1%} of the {unit} in {dataset_name} are unknown to {job.bert_token_file}, more than "
            f"data.max_unknown_rate ({job.data.max_unknown_rate:.1%}). {remedy} a tokenizer for this text, train "
            "one with `bertjob vocab`, or check the dataset's encoding"
        )


def _compute_fraction(store: TokenStore, key: str) -> float:
    """Return the fraction of the characters in `store` that its text statistics count under `key`."""
    return store.text_statistics.get(key, 0) / store.text_statistics.get("characters", 1)


def _compute_unknown_rate(store: TokenStore) -> float:
    """Return the fraction of the characters in `store` that are unknown or, if it is pretokenized, of the tokens."""
    return _compute_fraction(store, "unknown_characters") if store.text_statistics else store.unknown_token_fraction


def build_health_report(job: JobConfig, corpus: Corpus, samplers: list[Sampler]) -> dict[str, Any]:
    """Return the report on `corpus`. `samplers` has one sampler for each phase of `job`."""
    phase_samplers = list(zip(resolve_phases(job), samplers, strict=True))
    datasets = {}
    for index, (split, statistics) in enumerate(zip(corpus.training, corpus.statistics["training"], strict=True)):
        epoch_count = sum(sampler.count_epochs(phase.example_count)[index] for phase, sampler in phase_samplers)
        datasets[split.name] = _summarize_dataset(split, statistics, corpus.tokenizer)
        datasets[split.name]["epochs"] = round(float(epoch_count), 3)
    validation = {key: sum(statistics[key] for statistics in corpus.statistics["validation"]) for key in COUNT_KEYS}
    totals = {key: validation[key] + sum(dataset[key] for dataset in datasets.values()) for key in COUNT_KEYS}
    validation["samples"] = [text for split in corpus.validation for text in _decode_samples(split, corpus.tokenizer)]
    notes = _collect_notes(corpus, datasets, max(sampler.max_seq_length for sampler in samplers))
    fingerprints = {"fingerprint": corpus.fingerprint, "content_fingerprint": corpus.content_fingerprint}
    return totals | {"datasets": datasets, "validation": validation, "notes": notes} | fingerprints


def _summarize_dataset(
    split: DatasetSplit, statistics: dict[str, Any], tokenizer: WordPieceTokenizer
) -> dict[str, Any]:
    store = split.store
    dropped = store.metadata["dropped"] | {"copies of validation documents": statistics["validation_copies"]}
    dropped |= statistics["dropped"]
    normalized = {kind: _compute_fraction(store, key) for key, kind in NORMALIZATION_KINDS.items()}
    return {key: statistics[key] for key in (*COUNT_KEYS, "document_lengths", "duplicates")} | {
        "read_as": store.metadata["read_as"],
        "sentence_length": round(statistics["tokens"] / max(statistics["sentences"], 1), 1),
        "characters": store.text_statistics.get("characters"),
        "unknown_rate": _compute_unknown_rate(store),
        "normalized": {kind: fraction for kind, fraction in normalized.items() if fraction},
        "pieces_per_word": round(len(store.tokens) / max(store.metadata["words"], 1), 3),
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "samples": _decode_samples(split, tokenizer),
    }


def _decode_samples(split: DatasetSplit, tokenizer: WordPieceTokenizer) -> list[str]:
    """Return the decoded first tokens of up to `MAX_SAMPLE_COUNT` evenly spaced documents of `split`."""
    stride = max(math.ceil(split.spans.shape[1] / MAX_SAMPLE_COUNT), 1)
    return [
        tokenizer.transformers_tokenizer.decode(split.store.tokens[start:end][:MAX_SAMPLE_TOKENS].tolist())
        for start, end in split.spans[:2, ::stride].T
    ]


def _collect_notes(corpus: Corpus, datasets: dict[str, Any], max_seq_length: int) -> list[str]:
    """Return the warnings about `corpus`, from the report's `datasets` and the largest `max_seq_length`."""
    notes = []
    for split, (name, dataset) in zip(corpus.training, datasets.items(), strict=True):
        if dataset["read_as"].keys() & {"tfrecord", "hdf5"}:
            notes.append(f"{name} stores only ids, so its vocabulary cannot be verified: read its samples")
        max_pair_length = dataset["document_lengths"][-1] + corpus.tokenizer.template.pair_token_count
        if split.store.is_pretokenized and max_pair_length > max_seq_length:
            notes.append(
                f"{name} has examples of up to {max_pair_length} tokens, "
                f"which max_seq_length truncates to {max_seq_length}"
            )
        if (stripped_fraction := _compute_fraction(split.store, "stripped_characters")) > LOST_TEXT_WARNING_FRACTION:
            notes.append(
                f"The tokenizer strips accents or other marks from {stripped_fraction:.1%} of the characters in "
                f"{name}, so different words may get the same ids. One from `bertjob vocab` keeps them"
            )
        if (
            capitalized_fraction := _compute_fraction(split.store, "lost_without_lowercasing")
        ) > LOST_TEXT_WARNING_FRACTION:
            notes.append(f"do_lower_case: true would recover {capitalized_fraction:.1%} of the characters in {name}")
        if dataset["epochs"] > EPOCH_WARNING_THRESHOLD:
            notes.append(f"The job runs {dataset['epochs']:,.0f} epochs of {name}; expect overfitting")
    if any(statistics["tokens"] and not statistics["documents"] for statistics in corpus.statistics["validation"]):
        notes.append("The ends of long documents are held out for validation")
    if any(statistics["scored_boilerplate_tokens"] for statistics in corpus.statistics["validation"]):
        notes.append("The corpus repeats the same few passages, so the validation text is also trained on")
    return notes


def format_health_report(report: dict[str, Any]) -> list[str]:
    """Return `report`, from `build_health_report`, as human-readable lines."""
    lines = [f"Data: {_format_counts(report)} (fingerprint {report['fingerprint']})"]
    for name, dataset in report["datasets"].items():
        min_length, median_length, max_length = dataset["document_lengths"]
        formats = ", ".join(f"{format_name} ({count:,} files)" for format_name, count in dataset["read_as"].items())
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in dataset["dropped"].items())
        unit = "characters" if dataset.get("characters") else "tokens"
        changes = [f"{fraction:.2%} {kind}" for kind, fraction in dataset.get("normalized", {}).items()]
        lines += [
            f"  {name}: {_format_counts(dataset)}; {dataset['epochs']:,.3g} epochs",
            f"    read as: {formats}",
            f"    tokens per document: {min_length:,} to {max_length:,}, median {median_length:,}; "
            f"per sentence: {dataset['sentence_length']}",
            f"    unknown {unit}: {dataset['unknown_rate']:.2%}; tokens per word: {dataset['pieces_per_word']:.2f}",
            *([f"    characters changed by normalization: {', '.join(changes)}"] if changes else []),
            f"    duplicate documents (kept): {dataset['duplicates']:,}; dropped: {dropped or 'nothing'}",
            *(f"    sample: {sample}" for sample in dataset["samples"]),
        ]
    lines.append(f"  validation: {_format_counts(report['validation'])}")
    return lines + [f"  Note: {note}" for note in report["notes"]]


def _format_counts(statistics: dict[str, Any]) -> str:
    return ", ".join(f"{statistics[key]:,} {key}" for key in COUNT_KEYS)
