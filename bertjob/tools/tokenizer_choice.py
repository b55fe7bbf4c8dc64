"""Finds a published tokenizer that loses nothing of a corpus, for `bertjob init`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from bertjob.data.readers.input_files import InputFile
from bertjob.data.sentence_encoder import SentenceEncoder
from bertjob.data.tokenizer import WordPieceTokenizer, load_tokenizer
from bertjob.errors import InputError
from bertjob.tools.input_data import read_texts

PUBLISHED_TOKENIZERS = ("google-bert/bert-base-uncased", "google-bert/bert-base-cased")  # in order of preference
MAX_UNKNOWN_FRACTION = 0.001  # of the characters
MAX_CONTINUATION_FRACTION = 0.25  # of the tokens; with more, the vocabulary is for another language
MAX_CHECKED_CHARACTERS, MAX_CHECKED_FILES = 200_000_000, 2000
BATCH_CHARACTERS = 1 << 20


def find_published_tokenizer(files: list[InputFile]) -> str | None:
    """Return the name of the first of `PUBLISHED_TOKENIZERS` that suits `files`. Return None if the hub is offline."""
    for name in PUBLISHED_TOKENIZERS:
        try:
            tokenizer = load_tokenizer(name)
        except InputError:
            return None
        if _suits_text(tokenizer, _read_batches(files)):
            return name
    return None


def _read_batches(files: list[InputFile]) -> Iterator[list[str]]:
    """Yield the lines of `files` in batches or, for a large corpus, the first lines of evenly spaced files."""
    checked_files = files[:: math.ceil(len(files) / MAX_CHECKED_FILES)]
    total_bytes = max(sum(file.size for file in checked_files), 1)
    batch, batch_characters = [], 0
    for file in checked_files:
        remaining_characters = math.ceil(MAX_CHECKED_CHARACTERS * file.size / total_bytes)
        for text in read_texts(file):
            checked_text = text[:remaining_characters]
            for start in range(0, len(checked_text), BATCH_CHARACTERS):
                batch += checked_text[start : start + BATCH_CHARACTERS].split("\n")
                batch_characters += min(len(checked_text) - start, BATCH_CHARACTERS)
                if batch_characters >= BATCH_CHARACTERS:
                    yield batch
                    batch, batch_characters = [], 0
            if (remaining_characters := remaining_characters - len(text)) <= 0:
                break
    yield batch


def _suits_text(tokenizer: WordPieceTokenizer, batches: Iterable[list[str]]) -> bool:
    """Return whether `tokenizer` strips no mark from `batches`, covers them, and has most of their words."""
    encoder = SentenceEncoder(tokenizer.definition)
    counts: Counter[str] = Counter()
    for batch in batches:
        token_ids, _ = encoder.encode_sentences(batch)
        counts.update(encoder.pop_statistics())
        counts.update(tokens=len(token_ids), continuations=int(tokenizer.is_continuation[token_ids].sum()))
        if (
            counts["stripped_characters"]
            or counts["unknown_characters"] > MAX_UNKNOWN_FRACTION * MAX_CHECKED_CHARACTERS
        ):
            return False
    return (
        counts["unknown_characters"] < MAX_UNKNOWN_FRACTION * counts["characters"]
        and counts["continuations"] < MAX_CONTINUATION_FRACTION * counts["tokens"]
    )
