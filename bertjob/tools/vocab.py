"""`bertjob vocab`: trains a WordPiece tokenizer, or extends one with the words that save the most tokens."""

import bisect
import copy
import heapq
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from bertjob.config.schema import DatasetConfig
from bertjob.data.casing import Casing
from bertjob.data.readers.input_files import list_input_files
from bertjob.data.tokenizer import SPECIAL_TOKENS, WordPieceTokenizer, build_tokenizer, load_tokenizer
from bertjob.data.tokenizer_backend import MAX_WORD_LENGTH, build_long_word_pre_tokenizer
from bertjob.errors import InputError
from bertjob.filesystem import require_empty_directory, write_atomically
from bertjob.tools.alphabet import count_characters, rank_alphabet
from bertjob.tools.input_data import read_texts

DEFAULT_VOCAB_SIZE = 30_000
DEFAULT_ADDED_TOKEN_COUNT = 1000
MAX_DISTINCT_WORDS = 4_000_000  # in memory while counting
TARGET_TRAINING_WORDS = 10_000_000  # larger counts are scaled down to about this total
REPETITION_BATCH_SIZE = 10_000
MAX_LOST_FRACTION = 0.0001  # of the characters; a corpus that BERT's pipeline would cost more gets a modified one
# BERT removes these as control characters: joiners, which are spelling in Persian and Sinhala, and private-use letters.
REMOVED_LETTER_PATTERN = re.compile(r"[\u0600-\u0dff][\u200c\u200d]|[\ue000-\uf8ff]")


def write_tokenizer(
    dataset: DatasetConfig,
    output_directory: Path,
    size: int | None,
    cased: bool,
    base_name: str | None,
    default_vocab_size: int = DEFAULT_VOCAB_SIZE,
) -> str:
    """Write a tokenizer for `dataset` to `output_directory`, and return a summary for the user.

    Train a vocabulary of `size` tokens or, if `base_name` names a tokenizer, add `size` tokens to that one. Without
    a `size`, the vocabulary has `default_vocab_size` tokens, or more if the characters of `dataset` need them.
    """
    require_empty_directory(output_directory)
    if base_name and cased:
        raise InputError(f"--extend keeps the casing of {base_name}; omit --cased")
    base_tokenizer = load_tokenizer(base_name) if base_name else None
    word_counts = _count_words(dataset)
    if base_tokenizer:
        tokenizer = _extend_tokenizer(base_tokenizer, word_counts, size)
    else:
        tokenizer = _train_tokenizer(word_counts, size, default_vocab_size, cased)
    with write_atomically(output_directory.absolute()) as temporary_path:
        tokenizer.save_pretrained(temporary_path)
    added_summary = f" ({tokenizer.vocab_size - base_tokenizer.vocab_size:,} added)" if base_tokenizer else ""
    return (
        f"Wrote a tokenizer with {tokenizer.vocab_size:,} tokens{added_summary} to {output_directory}. "
        "Set a job's bert_token_file to that directory"
    )


def _count_words(dataset: DatasetConfig) -> Counter[str]:
    """Count the whitespace-separated words in `dataset`, so that each distinct word is normalized only once."""
    word_counts: Counter[str] = Counter()
    for file in list_input_files(dataset):
        for text in read_texts(file):
            word_counts.update(text.split())
            if len(word_counts) > MAX_DISTINCT_WORDS:
                word_counts = Counter(dict(word_counts.most_common(MAX_DISTINCT_WORDS // 2)))
    if not word_counts:
        raise InputError(f"There is no text in {dataset.path}")
    return word_counts


def _pre_tokenize_counts(word_counts: Counter[str], backend: Tokenizer) -> Counter[str]:
    """Return `word_counts` after the normalizer and the pre-tokenizer of `backend` are applied to each word."""
    normalized_counts: Counter[str] = Counter()
    for text, count in word_counts.items():
        normalized_text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        for word, _ in backend.pre_tokenizer.pre_tokenize_str(normalized_text):
            normalized_counts[word] += count
    return normalized_counts


def _generate_training_text(word_counts: Counter[str]) -> Iterator[str]:
    """Yield text that repeats each word in proportion to `word_counts`, since the trainer accepts only text.

    Rounding the scaled counts up keeps every word, and adds at most 5%.
    """
    target_total = max(TARGET_TRAINING_WORDS, 20 * len(word_counts))
    scale = min(target_total / max(word_counts.total(), 1), 1)
    for word, count in word_counts.items():
        repetition_count = math.ceil(count * scale)
        for batch_start in range(0, repetition_count, REPETITION_BATCH_SIZE):
            yield f"{word} " * min(repetition_count - batch_start, REPETITION_BATCH_SIZE)


def _build_pipeline(word_counts: Counter[str], cased: bool) -> tuple[Tokenizer, Counter[str]]:
    """Return a normalizer and a pre-tokenizer that keep the text of `word_counts`, and the words that they produce."""
    max_lost_count = MAX_LOST_FRACTION * count_characters(word_counts)
    removed_count = sum(len(REMOVED_LETTER_PATTERN.findall(word)) * count for word, count in word_counts.items())
    pipeline = Tokenizer(models.WordPiece())
    pipeline.normalizer = normalizers.BertNormalizer(
        clean_text=removed_count <= max_lost_count, lowercase=not cased, strip_accents=False
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    normalized_counts = _pre_tokenize_counts(word_counts, pipeline)
    long_counts = Counter({word: count for word, count in normalized_counts.items() if len(word) > MAX_WORD_LENGTH})
    normalized_counts -= long_counts
    if count_characters(long_counts) > max_lost_count:
        pipeline.pre_tokenizer = build_long_word_pre_tokenizer()
        normalized_counts += _pre_tokenize_counts(long_counts, pipeline)
    return pipeline, normalized_counts


def _train_tokenizer(word_counts: Counter[str], size: int | None, default_size: int, cased: bool) -> WordPieceTokenizer:
    """Return a tokenizer of `size` tokens, or about `default_size`, that covers `word_counts` and keeps accents."""
    pipeline, normalized_counts = _build_pipeline(word_counts, cased)
    if not normalized_counts:
        raise InputError("There is no text in the corpus, only control characters")
    alphabet, vocab_size = _choose_alphabet(normalized_counts, size, default_size)
    normalized_counts = Counter({word: count for word, count in normalized_counts.items() if alphabet.issuperset(word)})
    backend = Tokenizer(models.WordPiece())
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size, min_frequency=2, special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    backend.train_from_iterator(_generate_training_text(normalized_counts), trainer)
    trained_tokens = sorted(backend.get_vocab().keys() - SPECIAL_TOKENS, key=lambda token: (len(token), token))
    token_to_id = {token: token_id for token_id, token in enumerate(SPECIAL_TOKENS + trained_tokens)}
    return build_tokenizer(token_to_id, Casing(do_lower_case=not cased, strip_accents=False), pipeline)


def _choose_alphabet(word_counts: Counter[str], size: int | None, default_size: int) -> tuple[set[str], int]:
    """Return the characters of `word_counts` that get tokens, and the vocabulary size, which is `size` if given.

    Characters that coverage does not require may fill up to half of the vocabulary.
    """
    characters, required_count = rank_alphabet(word_counts, set)
    # A character needs a token that starts a word, and a second one if it also continues a word.
    continuing_characters = {character for word in word_counts for character in word[1:]}
    token_counts = (1 + (character in continuing_characters) for character in characters)
    sizes = list(accumulate(token_counts, initial=len(SPECIAL_TOKENS)))  # by the number of characters
    _require_size(size, sizes[required_count])
    character_count = max(required_count, bisect.bisect(sizes, (size or DEFAULT_VOCAB_SIZE) // 2) - 1)
    return set(characters[:character_count]), size or max(default_size, sizes[character_count] + default_size // 2)


def _require_size(size: int | None, required_size: int) -> None:
    if size and size < required_size:
        raise InputError(
            f"--size {size} is too small to cover the corpus's characters, which take {required_size} tokens. "
            "Raise --size, or omit it"
        )


def _find_missing_characters(base_tokenizer: WordPieceTokenizer, word_counts: Counter[str]) -> list[str]:
    """Return the tokens of one character that `base_tokenizer` needs to cover the normalized `word_counts`."""
    model = base_tokenizer.transformers_tokenizer.backend_tokenizer.model

    def get_missing_tokens(word: str) -> set[str]:
        if len(word) > model.max_input_chars_per_word or model.tokenize(word)[0].id != base_tokenizer.unk_token_id:
            return set()
        tokens = {word[0], *(model.continuing_subword_prefix + character for character in word[1:])}
        return {token for token in tokens if token not in base_tokenizer.token_to_id}

    tokens, required_count = rank_alphabet(word_counts, get_missing_tokens)
    return tokens[:required_count]


def _extend_tokenizer(
    base_tokenizer: WordPieceTokenizer, word_counts: Counter[str], size: int | None
) -> WordPieceTokenizer:
    """Return `base_tokenizer` with `size` more tokens: missing characters, then the words that save the most tokens.

    A word that it encodes as unknown is scored by its length in characters.
    """
    backend = Tokenizer.from_str(base_tokenizer.definition)
    model_config = json.loads(base_tokenizer.definition)["model"]
    max_word_length = model_config["max_input_chars_per_word"]
    normalized_counts = _pre_tokenize_counts(word_counts, backend)
    added_characters = _find_missing_characters(base_tokenizer, normalized_counts)
    _require_size(size, len(added_characters))
    known_tokens = {*base_tokenizer.token_to_id, *added_characters}
    savings = {}
    for word, count in normalized_counts.items():
        if count > 1 and word not in known_tokens and len(word) <= max_word_length:
            token_ids = [token.id for token in backend.model.tokenize(word)]
            is_unknown = base_tokenizer.unk_token_id in token_ids
            savings[word] = count * (len(word) + 1 if is_unknown else len(token_ids) - 1)
    word_count = size - len(added_characters) if size else DEFAULT_ADDED_TOKEN_COUNT
    added_tokens = added_characters + heapq.nlargest(word_count, sorted(savings), key=savings.__getitem__)
    added_token_to_id = {token: token_id for token_id, token in enumerate(added_tokens, base_tokenizer.vocab_size)}
    model_options = {key: value for key, value in model_config.items() if key not in ("type", "vocab")}
    transformers_tokenizer = copy.deepcopy(base_tokenizer.transformers_tokenizer)
    transformers_tokenizer.backend_tokenizer.model = models.WordPiece(
        base_tokenizer.token_to_id | added_token_to_id, **model_options
    )
    return WordPieceTokenizer(transformers_tokenizer)
