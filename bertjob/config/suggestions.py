"""The message for an unknown job key. It suggests a key only for a misspelling or a known synonym."""

import re
from difflib import SequenceMatcher

from bertjob.config.schema import iterate_sections, list_job_file_fields

MIN_WORD_SIMILARITY = 0.75
# The names in transformers' Trainer and configs, AzureML-BERT and Google's flags, by the key that replaces them.
# A note follows the key where the value does not carry over.
SYNONYMS_BY_KEY = {
    "training.total_training_steps": "max_steps num_train_steps num_training_steps train_steps total_steps steps",
    "training.total_training_steps (steps, not epochs)": "epochs num_train_epochs max_epochs",
    "training.learning_rate": "lr peak_lr max_lr",
    "training.global_batch_size": "batch_size train_batch_size total_batch_size",
    "training.global_batch_size (over all devices)": "per_device_train_batch_size per_gpu_train_batch_size",
    "training.micro_batch_size (examples per forward pass)": "gradient_accumulation_steps",
    "training.warmup_proportion": "warmup_ratio warmup",
    "training.warmup_proportion (a fraction of the steps)": "warmup_steps num_warmup_steps",
    "training.schedule": "lr_scheduler_type lr_scheduler lr_schedule scheduler",
    "training.optimizer": "optim",
    "training.betas (a list of both)": "adam_beta1 adam_beta2 beta1 beta2",
    "training.epsilon": "adam_epsilon eps",
    "training.weight_decay": "weight_decay_rate",
    "training.max_grad_norm": "gradient_clipping clip_norm",
    "training.seed": "random_seed",
    "training.precision": "fp16 bf16 dtype torch_dtype use_bfloat16 mixed_precision",
    "training.compile": "torch_compile",
    "training.activation_checkpointing": "gradient_checkpointing",
    "training.log_steps": "logging_steps",
    "training.validation_steps": "eval_steps",
    "training.checkpoint_steps": "save_steps save_checkpoints_steps",
    "training.keep_checkpoints": "save_total_limit keep_checkpoint_max",
    "data.datasets": "dataset dataset_name train_file train_path input_file",
    "data.max_seq_length": "max_length max_len max_seq_len seq_length seq_len sequence_length block_size",
    "data.masked_lm_prob": "mlm_probability mlm_prob",
    "data.masking": "do_whole_word_mask whole_word_mask",
    "data.max_predictions_per_seq": "max_pred",
    "data.next_sentence": "nsp",
    "data.datasets.NAME.column": "text_column text_column_name",
    "validation.path": "validation_file validation_path",
    "bert_token_file": "tokenizer tokenizer_name tokenizer_path vocab_file",
    "bert_model_file (with use_pretrain)": "model_name_or_path init_checkpoint",
    "bert_model_config": "bert_config bert_config_file model_config",
    "bert_model_config.num_hidden_layers": "num_layers n_layers",
    "bert_model_config.num_attention_heads": "num_heads n_heads",
    "bert_model_config.hidden_dropout_prob": "dropout hidden_dropout",
    "bert_model_config.attention_probs_dropout_prob": "attention_dropout",
    "name": "run_name",
    "the option --output-dir": "output_dir",
    "the option --cache-dir": "cache_dir",
}
KEY_BY_SYNONYM = {synonym: key for key, synonyms in SYNONYMS_BY_KEY.items() for synonym in synonyms.split()}


def format_unknown_key(location: tuple[str | int, ...]) -> str:
    """Return the message for the unknown key that the keys and list indices in `location` lead to."""
    *parents, name = map(str, location)
    if len(parents) > 1:
        parents[-1] = "N" if parents[0] == "phases" else "NAME"
    prefix = "".join(f"{parent}." for parent in parents)
    names_by_prefix = {prefix: list(list_job_file_fields(section)) for prefix, section in iterate_sections()}
    section_names = names_by_prefix[prefix]
    if suggestion := _find_intended_key(name, section_names, names_by_prefix):
        return f"unknown key; did you mean {suggestion}?"
    return f"unknown or unsupported key; the keys of this section are {', '.join(section_names)}"


def _find_intended_key(name: str, section_names: list[str], names_by_prefix: dict[str, list[str]]) -> str | None:
    """Return the key that the unknown `name` stands for. One of `section_names` is preferred, and has no prefix."""
    if replacement := KEY_BY_SYNONYM.get(name):
        short_form = replacement.rpartition(".")[2]
        return short_form if short_form.partition(" ")[0] in section_names else replacement
    candidates = [(prefix, key) for prefix, keys in [("", section_names), *names_by_prefix.items()] for key in keys]
    prefix, key = max(candidates, key=lambda candidate: _compute_similarity(name, candidate[1]))
    return prefix + key if _compute_similarity(name, key) >= MIN_WORD_SIMILARITY else None


def _compute_similarity(name: str, key: str) -> float:
    """Return the similarity, from 0 to 1, of the least similar pair of words in `name` and `key`.

    A comparison of entire strings would take `min_learning_rate` for a misspelling of `learning_rate`.
    """
    words, key_words = re.split(r"[-_ ]", name.lower()), key.split("_")
    if "".join(words) == "".join(key_words):
        return 1
    if len(words) != len(key_words):
        return 0
    return min(SequenceMatcher(None, *pair).ratio() for pair in zip(words, key_words, strict=True))
