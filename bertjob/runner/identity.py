"""A run's identity: the settings that affect its result, and the fingerprints of its inputs. A resume must match it."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from bertjob.config.options import LaunchOptions
from bertjob.config.paths import is_hub_name
from bertjob.config.schema import JobConfig, iterate_sections
from bertjob.data.fingerprints import compute_input_fingerprint
from bertjob.data.tokenizer import WordPieceTokenizer, load_job_tokenizer
from bertjob.errors import InputError, build_input_error
from bertjob.filesystem import compute_file_digest, compute_fingerprint
from bertjob.run_directory import Identity

# The job keys that may change between the launches of a run.
MUTABLE_KEYS = {
    *("name", "tracking", "recipe", "max_unknown_rate", "num_epochs", "num_workers", "vocab_size_or_config_json_file"),
    *("micro_batch_size", "compile", "kernels", "cuda_graphs", "gradient_reduction", "activation_checkpointing"),
    *("log_steps", "validation_steps", "checkpoint_steps", "checkpoint_minutes", "keep_checkpoints"),
    # The inputs that these describe are compared by fingerprint, so that directories can move.
    *(
        "bert_token_file",
        "do_lower_case",
        "strip_accents",
        "bert_model_file",
        "datasets",
        "path",
        "hub",
        "subset",
        "split",
    ),
    *("format", "layout", "column", "quoting", "encoding", "language"),
}
TOKENIZER_KEYS = ("bert_token_file", "do_lower_case", "strip_accents")
# These keys are stored, so changing their text would reject every resume.
DATA_FINGERPRINT_KEY = "the data's fingerprint"
TOKENIZER_FINGERPRINT_KEY = "the tokenizer's fingerprint"
DATASET_WEIGHTS_KEY = "the datasets' weights"


def flatten_keys(node: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested `node` by dotted key, such as `phases.0.share`."""
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return {prefix: node}
    return {
        key: leaf
        for name, child in node.items()
        for key, leaf in flatten_keys(child, f"{prefix}.{name}" if prefix else str(name)).items()
    }


def select_immutable_settings(job_content: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `job_content` that may not change during a run, by dotted key."""
    return {key: value for key, value in flatten_keys(job_content).items() if MUTABLE_KEYS.isdisjoint(key.split("."))}


def get_identity_settings(job: JobConfig) -> Identity:
    """Return the immutable settings of `job`, omitting defaults so that a new job key leaves old identities valid."""
    content = job.model_dump(exclude_defaults=True)
    if job.use_pretrain:
        content["bert_model_config"] = job.to_dict()["bert_model_config"]
    dataset_weights = [dataset.weight for dataset in job.data.datasets.values()]
    return select_immutable_settings(content) | ({DATASET_WEIGHTS_KEY: dataset_weights} if any(dataset_weights) else {})


def compute_identity(job: JobConfig, tokenizer_fingerprint: str, cache_directory: Path) -> Identity:
    """Return the identity of `job`. It hashes every input file whose digest is not in `cache_directory`."""
    identity = get_identity_settings(job) | {TOKENIZER_FINGERPRINT_KEY: tokenizer_fingerprint}
    identity[DATA_FINGERPRINT_KEY] = compute_input_fingerprint(job, tokenizer_fingerprint, cache_directory)
    if job.use_pretrain:
        name = str(job.bert_model_file)
        paths = sorted(path for path in Path(name).glob("*") if path.suffix in (".safetensors", ".bin"))
        digests = [compute_file_digest(path) for path in paths]
        identity["bert_model_file"] = name if is_hub_name(name) else compute_fingerprint(digests)
    return identity


def require_same_run(
    job: JobConfig,
    options: LaunchOptions,
    stored_identity: Identity,
    stored_job: dict[str, Any],
    stored_tokenizer: WordPieceTokenizer,
    created_version: int,
) -> None:
    """Raise `InputError` unless `job` describes the run with `stored_identity`, `stored_job` and `stored_tokenizer`."""
    tokenizer_fingerprint = stored_identity[TOKENIZER_FINGERPRINT_KEY]
    is_unchanged = all(getattr(job, key) == stored_job.get(key) for key in TOKENIZER_KEYS)
    if not (is_unchanged and is_hub_name(job.bert_token_file)):  # a resume must not depend on the hub
        # Version 1 inferred casing by other rules, so such a run needs only the same vocabulary.
        ignores_casing = created_version == 1 and job.do_lower_case is None and job.strip_accents is None
        with suppress(InputError) if ignores_casing else nullcontext():
            tokenizer = load_job_tokenizer(job)
            if not (ignores_casing and tokenizer.token_to_id == stored_tokenizer.token_to_id):
                tokenizer_fingerprint = tokenizer.fingerprint
    identity = compute_identity(job, stored_identity[TOKENIZER_FINGERPRINT_KEY], options.get_cache_directory(job.name))
    identity[TOKENIZER_FINGERPRINT_KEY] = tokenizer_fingerprint
    require_same_identity(stored_identity, identity, options.get_run_directory(job.name))


def require_same_identity(expected: Identity, actual: Identity, run_path: Path) -> None:
    """Raise an `InputError` that lists each key in which `actual` differs from the `expected` one of `run_path`."""
    defaults = {
        prefix + name: field.default
        for prefix, section in iterate_sections()
        for name, field in section.model_fields.items()
    }
    differences = [
        f"{key}: {expected.get(key, defaults.get(key))} in the run, {actual.get(key, defaults.get(key))} now"
        for key in sorted(expected | actual)
        if expected.get(key) != actual.get(key)
    ]
    if differences:
        raise build_input_error(
            f"{run_path} holds a different run. Undo the change; or pass --restart to archive that run; or start a new "
            f"run from it with --from-checkpoint {run_path} --output-dir NEW. The differences:",
            differences,
        )
