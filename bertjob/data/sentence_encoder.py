"""Splits paragraphs into sentences and encodes them: the same ids as the tokenizer's, several times faster."""

import json
import string
from array import array

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencex
from tokenizers import Tokenizer

from bertjob.batch import Array
from bertjob.data.text_statistics import TextStatistics
from bertjob.data.tokenizer_backend import MAX_WORD_LENGTH, build_long_word_pre_tokenizer, serialize_component

ENCODER_VERSION = 2  # increment it with every change to the sentences, token ids or statistics of any text
MAX_CACHED_WORDS = 400_000  # about 60 MB
# No BERT token spans these characters, so a sentence that ends in one can be tokenized independently.
TOKEN_BOUNDARY_CHARACTERS = frozenset(" \t" + string.punctuation + "。！？；…”’」』）》।؟۔")
WORD_BYTE, SPACE_BYTE, ISOLATED_BYTE = range(3)
BYTE_CLASSES = np.full(256, WORD_BYTE, np.uint8)
BYTE_CLASSES[list(b" \t\r")] = SPACE_BYTE
BYTE_CLASSES[list(string.punctuation.encode() + b"\n")] = ISOLATED_BYTE


def split_sentences(paragraph: str, language: str) -> list[str]:
    """Split `paragraph` by the rules of `language`, into sentences whose concatenation equals `paragraph`."""
    candidates = sentencex.segment(language, paragraph)
    if len(candidates) < 2 or "".join(candidates) != paragraph:
        return [paragraph]
    sentences = [candidates[0]]
    for candidate in candidates[1:]:
        if sentences[-1][-1:] in TOKEN_BOUNDARY_CHARACTERS:
            sentences.append(candidate)
        else:
            sentences[-1] += candidate
    return sentences


class SentenceEncoder:
    """Splits text into words as the tokenizer serialized in `definition` would, and caches each word's token ids.

    Token ids are held as packed uint32 bytes, so that Arrow can gather and concatenate them.
    """

    def __init__(self, definition: str) -> None:
        self._backend = Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # a literal [MASK] is tokenized as text
        config = json.loads(definition)
        normalizer, pre_tokenizer = config["normalizer"] or {}, config["pre_tokenizer"] or {}
        self._has_independent_words = (
            normalizer.get("type") == "BertNormalizer"
            and pre_tokenizer in ({"type": "BertPreTokenizer"}, serialize_component(build_long_word_pre_tokenizer()))
            and all(token["special"] for token in config["added_tokens"])
        )
        self._should_lowercase = normalizer.get("lowercase", False)
        self._should_isolate_chinese = normalizer.get("handle_chinese_chars", False)
        self._word_cache: dict[str, bytes] = {}
        self._statistics = TextStatistics(self._backend)

    def pop_statistics(self) -> dict[str, int]:
        """Return counts that describe the text encoded since the previous call. They add up over calls."""
        return self._statistics.pop_counts()

    def encode_sentences(self, sentences: list[str]) -> tuple[Array, Array]:
        """Return the concatenated token ids of `sentences`, and each one's end offset. None may contain a newline."""
        if not sentences:
            return np.zeros(0, np.uint32), np.zeros(0, np.int64)
        text = "\n".join([*sentences, ""]).encode()
        self._statistics.count_characters(np.frombuffer(text, np.uint8))
        if not self._has_independent_words:
            token_ids, sentence_ends = _unpack_ids(pa.array(self._tokenize_batch(sentences), pa.large_binary()))
            self._count_unknown_characters(pa.array(sentences, pa.large_string()), token_ids, sentence_ends)
            return token_ids, sentence_ends
        words, is_newline = self._split_words(np.frombuffer(text.lower() if self._should_lowercase else text, np.uint8))
        # Deduplicate before trimming, so that each distinct word is trimmed once.
        untrimmed = words.dictionary_encode()
        trimmed = pc.ascii_trim(untrimmed.dictionary, " \t\r").dictionary_encode()
        distinct_word_ids = pa.array(self._lookup_cached_ids(trimmed.dictionary.to_pylist()), pa.large_binary())
        token_ids, word_ends = _unpack_ids(distinct_word_ids.take(trimmed.indices).take(untrimmed.indices))
        self._count_unknown_characters(words, token_ids, word_ends)
        return token_ids, word_ends[is_newline]

    def _count_unknown_characters(self, texts: pa.Array, token_ids: Array, text_ends: Array) -> None:
        """Count the unknown characters of `texts`, whose concatenated `token_ids` end at the offsets `text_ends`."""
        unknown_positions = np.flatnonzero(token_ids == self._statistics.unk_token_id)
        if len(unknown_positions):
            text_indices = np.unique(np.searchsorted(text_ends, unknown_positions, "right"))
            distinct_texts, counts = texts.take(text_indices).value_counts().flatten()
            self._statistics.count_unknown_characters(distinct_texts.to_pylist(), counts.to_pylist())

    def _lookup_cached_ids(self, words: list[str]) -> list[bytes | None]:
        """Return the packed token ids of each of `words`, tokenizing and caching those that are not in the cache."""
        cache, tokenize_word = self._word_cache, self._backend.model.tokenize
        if len(cache) > MAX_CACHED_WORDS:
            cache.clear()
        word_ids = list(map(cache.get, words))
        unnormalized_indices = []
        for index in [index for index, packed_ids in enumerate(word_ids) if packed_ids is None]:
            word = words[index]
            if word.isascii() and word.isalnum() and len(word) <= MAX_WORD_LENGTH:  # only WordPiece would change it
                word_ids[index] = cache[word] = array("I", [token.id for token in tokenize_word(word)]).tobytes()
            else:
                unnormalized_indices.append(index)
        batch_ids = self._tokenize_batch([words[index] for index in unnormalized_indices])
        for index, packed_ids in zip(unnormalized_indices, batch_ids, strict=True):
            word_ids[index] = cache[words[index]] = packed_ids
        return word_ids

    def _tokenize_batch(self, texts: list[str]) -> list[bytes]:
        """Return the packed token ids of each of `texts`, from the full tokenizer."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("I", encoding.ids).tobytes() for encoding in encodings]

    def _split_words(self, text: Array) -> tuple[pa.Array, Array]:
        """Split the UTF-8 bytes `text` into words and ASCII punctuation, and return them with a mask of the newlines.

        Each word keeps its trailing spaces, which produce no tokens.
        """
        byte_classes = BYTE_CLASSES.take(text)
        is_word_start = byte_classes == ISOLATED_BYTE
        is_word_start[1:] |= (byte_classes[1:] == WORD_BYTE) & (byte_classes[:-1] != WORD_BYTE)
        if self._should_isolate_chinese:
            is_word_start |= (text >= 0xE5) & (text <= 0xE9)  # the lead bytes of U+5000 to U+9FFF
        is_word_start[0] = True
        offsets = np.append(np.flatnonzero(is_word_start), len(text))
        words = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
        return words, text[offsets[:-1]] == ord("\n")


def _unpack_ids(packed_ids: pa.Array) -> tuple[Array, Array]:
    """Return the concatenated token ids in the binary array `packed_ids`, and the end offset of each element."""
    _, byte_offsets, content = packed_ids.buffers()
    ends = np.frombuffer(byte_offsets, np.int64)[1 : len(packed_ids) + 1] // np.dtype(np.uint32).itemsize
    return np.frombuffer(content, np.uint32, ends[-1]), ends
