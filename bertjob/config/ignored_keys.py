"""Keys of Google's `bert_config.json` and transformers' `config.json` that have no effect on pretraining."""

import re
from typing import Any

# Ignored with any value.
IGNORED_KEY_PATTERN = re.compile(
    r"^(directionality|pooler_\w+"  # Google's code never reads these
    r"|architectures|transformers_version|_name_or_path|_commit_hash|_attn_implementation_autoset|tokenizer_class"
    r"|id2label|label2id|_?num_labels|problem_type|finetuning_task"  # these describe a fine-tuned head
    r"|sentence_transformers|sbert_ce_default_activation_function"
    r"|output_past|bos_token_id|eos_token_ids?)$"  # BERT's encoder never reads these
)
# Ignored only with null or this value, with which transformers does what bertjob does.
NEUTRAL_VALUES: dict[str, Any] = {
    "gradient_checkpointing": False,
    "dtype": "float32",
    "torch_dtype": "float32",
    "use_bfloat16": False,
    "torchscript": False,
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "is_encoder_decoder": False,
    "chunk_size_feed_forward": 0,
    "pruned_heads": {},
    # Older releases of transformers saved the defaults for text generation in every config.
    "do_sample": False,
    "length_penalty": 1,
    "max_length": 20,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
}


def remove_ignored_keys(model_config: Any) -> Any:
    """Return the `model_config` section of a job, which may be malformed, without the keys that have no effect."""
    if not isinstance(model_config, dict):
        return model_config
    return {
        key: value
        for key, value in model_config.items()
        if not (IGNORED_KEY_PATTERN.match(str(key)) or (key in NEUTRAL_VALUES and value in (None, NEUTRAL_VALUES[key])))
    }
