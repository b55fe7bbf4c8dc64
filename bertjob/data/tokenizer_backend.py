"""Builds the transformers tokenizers whose saved files load back with the same behavior."""

import json
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

from bertjob.data.casing import Casing, probe_casing
from bertjob.data.tokenizer_files import SPECIAL_TOKEN_KEYS

MAX_WORD_LENGTH = 100  # WordPiece encodes a longer word as one unknown token
MODEL_INPUT_NAMES = ["input_ids", "token_type_ids", "attention_mask"]


def build_long_word_pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    """Return BERT's pre-tokenizer, followed by a split of the words that are too long, never before a mark.

    Raising the limit instead would take time that is cubic in a word's length.
    """
    pattern = Regex(rf".{{1,{MAX_WORD_LENGTH}}}(?!\p{{M}})|.{{1,{MAX_WORD_LENGTH}}}")
    return pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(pattern, "isolated")])


def serialize_component(component: Any) -> Any:
    """Return the normalizer or pre-tokenizer `component`, or None, as it appears in a `tokenizer.json`."""
    return None if component is None else json.loads(component.__getstate__())


def _describe_pipeline(backend: Tokenizer) -> list[Any]:
    """Return what determines the token ids of `backend`, apart from its vocabulary and its casing."""
    normalizer = serialize_component(backend.normalizer) or {}
    return [
        {key: value for key, value in normalizer.items() if key not in ("lowercase", "strip_accents")},
        serialize_component(backend.pre_tokenizer),
        backend.model.continuing_subword_prefix,
        backend.model.max_input_chars_per_word,
    ]


def adopt_backend(backend: Tokenizer, original: Any) -> Any:
    """Return the transformers tokenizer `original` or, if its pipeline differs, one that runs `backend` instead.

    The class of the latter loads `tokenizer.json` unchanged, whereas `BertTokenizer` keeps only the vocabulary.
    """
    from transformers import PreTrainedTokenizerFast

    if _describe_pipeline(backend) == _describe_pipeline(original.backend_tokenizer):
        return original
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=MODEL_INPUT_NAMES,
        model_max_length=original.model_max_length,
        **{key: getattr(original, key) for key in SPECIAL_TOKEN_KEYS},
    )


def apply_casing(transformers_tokenizer: Any, casing: Casing) -> None:
    """Give `transformers_tokenizer` the settings in `casing`, unless its normalizer is not BERT's."""
    normalizer = transformers_tokenizer.backend_tokenizer.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer) and probe_casing(normalizer) != casing:
        transformers_tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer(
            clean_text=normalizer.clean_text,
            handle_chinese_chars=normalizer.handle_chinese_chars,
            lowercase=bool(casing.do_lower_case),
            strip_accents=None if casing.strip_accents == casing.do_lower_case else casing.strip_accents,
        )


def apply_bert_template(transformers_tokenizer: Any) -> None:
    """Make `transformers_tokenizer` add the special tokens that training adds, if it adds none or others."""
    cls, sep = transformers_tokenizer.cls_token, transformers_tokenizer.sep_token
    token_ids = [transformers_tokenizer.cls_token_id, transformers_tokenizer.sep_token_id]
    backend = transformers_tokenizer.backend_tokenizer
    disable_padding_and_truncation(transformers_tokenizer)
    if backend.encode("").ids != token_ids:
        backend.post_processor = processors.BertProcessing((sep, token_ids[1]), (cls, token_ids[0]))


def disable_padding_and_truncation(transformers_tokenizer: Any) -> None:
    """Discard the padding and truncation that were saved with `transformers_tokenizer`, or left by a call to it."""
    transformers_tokenizer.backend_tokenizer.no_padding()
    transformers_tokenizer.backend_tokenizer.no_truncation()
    transformers_tokenizer.padding_side = transformers_tokenizer.truncation_side = "right"
    for key in ("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "padding", "truncation"):
        transformers_tokenizer.init_kwargs.pop(key, None)
