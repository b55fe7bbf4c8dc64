"""The published BERT sizes, and defaults that depend on other job keys, such as `recipe`."""

import math
from typing import Any

from pydantic import ValidationError

from bertjob.config.ignored_keys import remove_ignored_keys
from bertjob.config.schema import MAX_BATCH_SIZE, ModelConfig

# The `bert_model_config` of each published BERT size, smallest first.
MODEL_SIZES = {
    name: {
        "num_hidden_layers": layer_count,
        "hidden_size": hidden_size,
        "num_attention_heads": hidden_size // 64,
        "intermediate_size": 4 * hidden_size,
    }
    for name, layer_count, hidden_size in [
        ("tiny", 2, 128),
        ("mini", 4, 256),
        ("medium", 8, 512),
        ("base", 12, 768),
        ("large", 24, 1024),
    ]
}

# The fast recipe is tuned on BERT-mini, and scaled from there.
MINI_HIDDEN_SIZE = MODEL_SIZES["mini"]["hidden_size"]
MINI_LAYER_COUNT = MODEL_SIZES["mini"]["num_hidden_layers"]
MINI_BATCH_SIZE = 32
MINI_LEARNING_RATE = 2e-3
MAX_FAST_LEARNING_RATE = 4e-3


def apply_recipe_defaults(content: dict[str, Any]) -> None:
    """Add defaults to the job's `content` in place, without replacing any configured value.

    `content` may be malformed; `validate_job` reports that afterward.
    """
    training = content.get("training")
    if isinstance(training, dict) and training.get("decay_rate") is not None:
        training.setdefault("schedule", "exponential")
    if content.get("recipe") == 2018:
        content["recipe"] = "2018"
    if content.get("recipe") == "fast":
        for section_name, defaults in _build_fast_defaults(content).items():
            section = content.setdefault(section_name, {})
            if isinstance(section, dict):
                content[section_name] = defaults | section


def compute_fast_batch_size(hidden_size: int) -> int:
    """Return the fast recipe's global batch size: a power of two that grows with the square of `hidden_size`."""
    doubling_count = max(round(2 * math.log2(hidden_size / MINI_HIDDEN_SIZE)), 0)
    return min(MINI_BATCH_SIZE << doubling_count, MAX_BATCH_SIZE)


def _compute_fast_learning_rate(model_config: ModelConfig) -> float:
    """Return the fast recipe's peak learning rate, which decreases with the width and depth in `model_config`."""
    relative_width = model_config.hidden_size / MINI_HIDDEN_SIZE
    relative_depth = model_config.num_hidden_layers / MINI_LAYER_COUNT
    learning_rate = min(MINI_LEARNING_RATE / relative_width / relative_depth**0.5, MAX_FAST_LEARNING_RATE)
    return float(f"{learning_rate:.2g}")  # two significant digits


def _build_fast_defaults(content: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the fast recipe's defaults for the job's `content`, by section."""
    training: dict[str, Any] = {
        "schedule": "hold",
        "warmup_proportion": 0.05,
        "decay_proportion": 0.8,
        "betas": [0.9, 0.98],
    }
    if not content.get("use_pretrain"):
        try:
            model_config = ModelConfig.model_validate(remove_ignored_keys(content.get("bert_model_config", {})))
        except ValidationError:
            model_config = ModelConfig()
        training |= {
            "initialization": "informed",
            "learning_rate": _compute_fast_learning_rate(model_config),
            "global_batch_size": compute_fast_batch_size(model_config.hidden_size),
        }
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return {"training": training, "data": {"masked_lm_prob": 0.3}, "bert_model_config": no_dropout}
