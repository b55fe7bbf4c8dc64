"""Reads a tokenizer's files as they are stored, and finds where they disagree.

Transformers resolves each disagreement silently: it rebuilds a `BertTokenizer` from `tokenizer_config.json`, ignores
`vocab.txt` beside a `tokenizer.json`, and appends any special token that the vocabulary lacks.
"""

import codecs
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bertjob.data.casing import Casing, probe_casing
from bertjob.data.readers.input_files import LOCAL_FILESYSTEM, InputFile
from bertjob.errors import build_input_error

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SPECIAL_TOKEN_KEYS = ["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"]
MAX_REPORTED_PROBLEMS = 20


def read_vocab_file(path: Path) -> dict[str, int]:
    """Validate the `vocab.txt` at `path`, which has no other file with it, and return the id of each token."""
    tokens = [line.strip(" \t\n") for _, line in InputFile(LOCAL_FILESYSTEM, str(path)).read_lines()]
    while tokens and not tokens[-1]:
        tokens.pop()
    token_to_id: dict[str, int] = {}
    problems = [f"{token} is missing" for token in SPECIAL_TOKENS if token not in tokens]
    for token_id, token in enumerate(tokens):
        if not token:
            problems.append(f"line {token_id + 1} is blank")
        elif token_to_id.setdefault(token, token_id) != token_id:
            problems.append(f"line {token_id + 1} repeats {token!r} from line {token_to_id[token] + 1}")
    if problems:
        heading = f"{path} is not a valid vocab.txt (one token per line):"
        raise build_input_error(heading, problems[:MAX_REPORTED_PROBLEMS])
    return token_to_id


class TokenizerFiles:
    """The files of `name`, which is a directory, or a hub repository that transformers has downloaded."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _find_file(self, file_name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file_name)).is_file() else None
        cached_path = try_to_load_from_cache(self.name, file_name)
        return Path(cached_path) if isinstance(cached_path, str) else None

    def _read_json(self, file_name: str) -> dict[str, Any]:
        path = self._find_file(file_name)
        return json.loads(path.read_bytes()) if path else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of `tokenizer_config.json`, or nothing."""
        return self._read_json("tokenizer_config.json")

    @cached_property
    def backend(self) -> Tokenizer | None:
        """The tokenizer in `tokenizer.json`, if that exists."""
        path = self._find_file("tokenizer.json")
        return Tokenizer.from_file(str(path)) if path else None

    @cached_property
    def vocab_lines(self) -> list[str]:
        """The token on each line of `vocab.txt`, if that exists."""
        path = self._find_file("vocab.txt")
        text = path.read_bytes().decode("utf-8-sig").rstrip("\r\n") if path else ""
        return [line.rstrip() for line in text.split("\n")] if text else []

    def load_transformers_tokenizer(self) -> Any:
        """Return the tokenizer as transformers loads it. Its class is BERT's, unless a file names another."""
        from transformers import AutoTokenizer, BertTokenizer

        options: dict[str, Any] = {"trust_remote_code": False}
        path = Path(self.name, "vocab.txt")
        if path.is_file() and path.read_bytes().startswith(codecs.BOM_UTF8) and not self.backend:
            # Transformers would read the byte-order mark as part of the first token.
            options["vocab"] = {token: token_id for token_id, token in enumerate(self.vocab_lines)}
        try:
            transformers_tokenizer = AutoTokenizer.from_pretrained(self.name, **options)
        except ValueError:
            if self._specifies_class():
                raise
        else:
            if transformers_tokenizer.mask_token or self._specifies_class():
                return transformers_tokenizer
        return BertTokenizer.from_pretrained(self.name, **options)

    def _specifies_class(self) -> bool:
        return bool(self.config.get("tokenizer_class") or self._read_json("config.json").get("model_type"))

    def get_casing(self) -> Casing:
        """Return the settings that the files specify. `tokenizer.json` supplies those that the config omits."""
        casing = Casing(*map(self.config.get, Casing._fields))
        if not self.backend:
            return casing
        stored_casing = probe_casing(self.backend.normalizer)
        if getattr(self.backend.normalizer, "strip_accents", False) is None:
            stored_casing = stored_casing._replace(strip_accents=None)
        return casing.fill_from(stored_casing)

    def find_conflicts(self, transformers_tokenizer: Any, requested: Casing) -> list[str]:
        """Return the disagreements among the files and `transformers_tokenizer`, which was loaded from them.

        A setting that the job has `requested` overrides every file, so the files may disagree on it.
        """
        return [
            *self._find_normalizer_conflicts(requested),
            *self._find_special_token_conflicts(transformers_tokenizer),
            *self._find_vocabulary_conflicts(transformers_tokenizer.get_vocab()),
        ][:MAX_REPORTED_PROBLEMS]

    def _find_normalizer_conflicts(self, requested: Casing) -> Iterator[str]:
        if not self.backend:
            return
        normalizer = self.backend.normalizer
        stored_values = probe_casing(normalizer)._asdict()
        stored_values["tokenize_chinese_chars"] = getattr(normalizer, "handle_chinese_chars", None)
        for key, stored_value in stored_values.items():
            values = self.config.get(key), stored_value
            if None not in values and values[0] != values[1] and getattr(requested, key, None) is None:
                remedy = f", or set {key} in the job" if key in Casing._fields else ""
                yield (
                    f"{key} is {json.dumps(values[0])} in tokenizer_config.json, but {json.dumps(values[1])} in the "
                    f"normalizer of tokenizer.json. Correct one of them{remedy}"
                )

    @cached_property
    def _added_tokens(self) -> list[tuple[str, str, int]]:
        """The file name, the token and the id of each declaration of an added token."""
        stored_tokens = self.backend.get_added_tokens_decoder() if self.backend else {}
        configured_tokens = self.config.get("added_tokens_decoder", {})
        return [
            *(("tokenizer.json", token.content, token_id) for token_id, token in stored_tokens.items()),
            *(("tokenizer_config.json", token["content"], int(key)) for key, token in configured_tokens.items()),
            *(("added_tokens.json", *item) for item in self._read_json("added_tokens.json").items()),
        ]

    def _find_special_token_conflicts(self, transformers_tokenizer: Any) -> Iterator[str]:
        model = (self.backend or transformers_tokenizer.backend_tokenizer).model
        added_tokens = {token for _, token, _ in self._added_tokens}
        token_map = self._read_json("special_tokens_map.json")
        for key in SPECIAL_TOKEN_KEYS:
            token = getattr(transformers_tokenizer, key)
            values = [content[key] for content in (self.config, token_map) if content.get(key)]
            names = [value["content"] if isinstance(value, dict) else value for value in values]
            if token is None:
                yield f"{key} is not set. Set it in tokenizer_config.json"
            elif len(set(names)) > 1:
                yield f"{key} is {names[0]!r} in tokenizer_config.json, but {names[1]!r} in special_tokens_map.json"
            elif model.token_to_id(token) is None and (key == "unk_token" or token not in added_tokens):
                yield f"{key} is {token!r}, which is not in the vocabulary. Correct it in tokenizer_config.json"
            elif key == "unk_token" and token != model.unk_token:
                yield f"{key} is {token!r} in tokenizer_config.json, but {model.unk_token!r} in tokenizer.json"

    def _find_vocabulary_conflicts(self, token_to_id: dict[str, int]) -> Iterator[str]:
        for file_name, token, token_id in self._added_tokens:
            if token_to_id.get(token) != token_id:
                yield f"{token!r} has id {token_id} in {file_name}, but id {token_to_id.get(token)} in the vocabulary"
        if not (self.backend and self.vocab_lines):
            return
        remedy = "Delete or correct the file that is out of date"
        stored_tokens = {token_id: token for token, token_id in self.backend.get_vocab().items()}
        model_size = max(self.backend.get_vocab(with_added_tokens=False).values(), default=-1) + 1
        if not model_size <= len(self.vocab_lines) <= max(stored_tokens, default=-1) + 1:
            yield f"vocab.txt has {len(self.vocab_lines)} tokens, but tokenizer.json has {model_size}. {remedy}"
            return
        for token_id, token in enumerate(self.vocab_lines):
            stored_token = stored_tokens.get(token_id, token)
            if token != stored_token.rstrip() and "\n" not in stored_token:
                yield f"id {token_id} is {token!r} in vocab.txt, but {stored_token!r} in tokenizer.json. {remedy}"
                return
