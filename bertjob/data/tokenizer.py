"""Loads the job's tokenizer, and exposes its vocabulary, special tokens and sequence template."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, models, normalizers

from bertjob.batch import Array
from bertjob.config.schema import JobConfig
from bertjob.data.casing import Casing, probe_casing, resolve_casing
from bertjob.data.tokenizer_backend import (
    adopt_backend,
    apply_bert_template,
    apply_casing,
    disable_padding_and_truncation,
)
from bertjob.data.tokenizer_files import SPECIAL_TOKENS as SPECIAL_TOKENS
from bertjob.data.tokenizer_files import TokenizerFiles, read_vocab_file
from bertjob.errors import InputError, build_input_error
from bertjob.filesystem import compute_fingerprint, read_json, write_json


class SequenceTemplate(NamedTuple):
    """The special token ids of an example: `prefix A separator B suffix` for a pair, and otherwise `prefix A suffix`.

    BERT's is `[CLS] A [SEP] B [SEP]`, and RoBERTa's is `<s> A </s></s> B </s>`. None of the three may be empty.
    """

    prefix: tuple[int, ...]
    separator: tuple[int, ...]
    suffix: tuple[int, ...]

    @property
    def single_token_count(self) -> int:
        """The number of special tokens around a single segment."""
        return len(self.prefix) + len(self.suffix)

    @property
    def pair_token_count(self) -> int:
        """The number of special tokens in a pair."""
        return self.single_token_count + len(self.separator)

    @property
    def document_separator_id(self) -> int:
        """The one token between concatenated documents: the end-of-sequence token, whatever separates a pair."""
        return self.suffix[-1]


class WordPieceTokenizer:
    """Wraps a fast WordPiece tokenizer from transformers."""

    def __init__(self, transformers_tokenizer: Any) -> None:
        disable_padding_and_truncation(transformers_tokenizer)
        self.transformers_tokenizer = transformers_tokenizer
        self.token_to_id: dict[str, int] = transformers_tokenizer.get_vocab()
        self.vocab_size = max(self.token_to_id.values()) + 1
        self.pad_token_id: int = transformers_tokenizer.pad_token_id
        self.unk_token_id: int = transformers_tokenizer.unk_token_id
        self.cls_token_id: int = transformers_tokenizer.cls_token_id
        self.sep_token_id: int = transformers_tokenizer.sep_token_id
        self.mask_token_id: int = transformers_tokenizer.mask_token_id
        self.template = SequenceTemplate(
            prefix=(self.cls_token_id,), separator=(self.sep_token_id,), suffix=(self.sep_token_id,)
        )
        self.definition: str = transformers_tokenizer.backend_tokenizer.to_str()  # the content of a tokenizer.json

    @property
    def special_token_ids(self) -> list[int]:
        """The ids of `SPECIAL_TOKENS`, in that order, which `fingerprint` depends on."""
        return [self.pad_token_id, self.unk_token_id, self.cls_token_id, self.sep_token_id, self.mask_token_id]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that determines the token ids, and of nothing whose serialization varies between releases."""
        definition = json.loads(self.definition)
        return compute_fingerprint(
            [self.token_to_id, self.special_token_ids, definition["normalizer"], definition["pre_tokenizer"]]
        )

    @cached_property
    def non_special_ids(self) -> Array:
        """The sorted ids of all tokens that are not special."""
        return np.setdiff1d(list(self.token_to_id.values()), self.transformers_tokenizer.all_special_ids)

    @cached_property
    def is_continuation(self) -> Array:
        """[vocab_size]: whether each token continues a word, as `##ing` does."""
        prefix = self.transformers_tokenizer.backend_tokenizer.model.continuing_subword_prefix
        is_continuation = np.zeros(self.vocab_size, bool)
        is_continuation[[token_id for token, token_id in self.token_to_id.items() if token.startswith(prefix)]] = True
        return is_continuation

    def save_pretrained(self, directory: Path) -> None:
        """Save to `directory`, with a `vocab.txt` for other tools, and without local paths or a hub access token."""
        disable_padding_and_truncation(self.transformers_tokenizer)
        self.transformers_tokenizer.save_pretrained(directory)
        # A line's index is its token's id, so an id without a token that fits on a line gets a placeholder.
        tokens = {token_id: token for token, token_id in self.token_to_id.items() if "\n" not in token}
        lines = [tokens.get(token_id, f"[no token {token_id}]") + "\n" for token_id in range(self.vocab_size)]
        (directory / "vocab.txt").write_bytes("".join(lines).encode())
        config_path = directory / "tokenizer_config.json"
        config = read_json(config_path)
        normalizer = self.transformers_tokenizer.backend_tokenizer.normalizer
        if isinstance(normalizer, normalizers.BertNormalizer):
            config |= Casing(normalizer.lowercase, normalizer.strip_accents)._asdict()
        if config["tokenizer_class"] == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"  # its name in both transformers 4 and 5
        private_keys = [key for key in config if key.endswith(("_file", "_path", "_dir")) or key == "token"]
        write_json(config_path, {key: value for key, value in config.items() if key not in private_keys})

    def tokenize_subword(self, subword: str) -> list[int]:
        """Return the token ids for `subword`, a word start or a `##` continuation from another vocabulary."""
        if not subword.startswith("##") or subword == "##":
            return self.transformers_tokenizer.encode(subword, add_special_tokens=False) or [self.unk_token_id]
        remainder, token_ids = subword.removeprefix("##"), []
        while remainder:  # greedy longest match, as in WordPiece
            lengths = range(len(remainder), 0, -1)
            match_length = next((length for length in lengths if f"##{remainder[:length]}" in self.token_to_id), 1)
            token_ids.append(self.token_to_id.get(f"##{remainder[:match_length]}", self.unk_token_id))
            remainder = remainder[match_length:]
        return token_ids


def load_job_tokenizer(job: JobConfig) -> WordPieceTokenizer:
    """Load the `bert_token_file` of `job`, with its `do_lower_case` and `strip_accents`."""
    return load_tokenizer(job.bert_token_file, job.do_lower_case, job.strip_accents)


def load_saved_tokenizer(directory: Path) -> WordPieceTokenizer:
    """Load exactly the tokenizer that `save_pretrained` wrote to `directory`, such as a checkpoint's."""
    from transformers import AutoTokenizer

    with _wrap_loading_errors(str(directory)):
        return WordPieceTokenizer(AutoTokenizer.from_pretrained(directory.absolute(), trust_remote_code=False))


def load_tokenizer(
    name: str, do_lower_case: bool | None = None, strip_accents: bool | None = None
) -> WordPieceTokenizer:
    """Load the tokenizer `name`, which is a hub name, a tokenizer directory or the path of a `vocab.txt`.

    `do_lower_case` and `strip_accents` override its files, unless they are None.
    """
    requested = Casing(do_lower_case, strip_accents)
    path = Path(name)
    if (path / "vocab.txt").exists() and not any(path.glob("tokenizer*.json")):
        path /= "vocab.txt"
    if path.is_file():
        token_to_id = read_vocab_file(path)
        return build_tokenizer(token_to_id, resolve_casing(requested, Casing(), token_to_id))
    with _wrap_loading_errors(name):
        return _load_tokenizer_files(TokenizerFiles(name), requested)


def build_tokenizer(
    token_to_id: dict[str, int], casing: Casing, pipeline: Tokenizer | None = None
) -> WordPieceTokenizer:
    """Return a BERT tokenizer with the vocabulary `token_to_id` and the settings in `casing`.

    If `pipeline` is given, its normalizer and pre-tokenizer replace BERT's.
    """
    from transformers import BertTokenizer

    transformers_tokenizer = BertTokenizer(vocab=token_to_id)
    if pipeline:
        backend = Tokenizer.from_str(transformers_tokenizer.backend_tokenizer.to_str())
        backend.normalizer, backend.pre_tokenizer = pipeline.normalizer, pipeline.pre_tokenizer
        transformers_tokenizer = adopt_backend(backend, transformers_tokenizer)
    apply_casing(transformers_tokenizer, casing)
    return WordPieceTokenizer(transformers_tokenizer)


@contextmanager
def _wrap_loading_errors(name: str) -> Iterator[None]:
    """Convert any error in loading the tokenizer `name` to an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # transformers, the hub client and tokenizers share no exception type
        raise InputError(f"Cannot load the tokenizer {name}: {error}") from None


def _load_tokenizer_files(files: TokenizerFiles, requested: Casing) -> WordPieceTokenizer:
    """Load the tokenizer in `files` with the `requested` settings. Reject files that disagree with each other."""
    name, transformers_tokenizer = files.name, files.load_transformers_tokenizer()
    backend = getattr(transformers_tokenizer, "backend_tokenizer", None)
    if not backend or not isinstance((files.backend or backend).model, models.WordPiece):
        raise InputError(f"{name} is not a fast WordPiece tokenizer, which BERT requires")
    if transformers_tokenizer.get_vocab().keys() <= set(transformers_tokenizer.all_special_tokens):
        raise InputError(f"{name} contains no vocabulary: it needs a tokenizer.json or a vocab.txt")
    if conflicts := files.find_conflicts(transformers_tokenizer, requested):
        raise build_input_error(f"The files of the tokenizer {name} do not agree:", conflicts)
    if files.backend:
        transformers_tokenizer = adopt_backend(files.backend, transformers_tokenizer)
    casing = resolve_casing(requested, files.get_casing(), backend.get_vocab(with_added_tokens=False))
    apply_casing(transformers_tokenizer, casing)
    actual_casing = probe_casing(transformers_tokenizer.backend_tokenizer.normalizer)
    if requested.fill_from(actual_casing) != actual_casing:
        raise InputError(
            f"do_lower_case and strip_accents cannot change {name}, whose normalizer is not BERT's. "
            "Remove them from the job, and edit the normalizer in its tokenizer.json"
        )
    apply_bert_template(transformers_tokenizer)
    return WordPieceTokenizer(transformers_tokenizer)
