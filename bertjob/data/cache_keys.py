"""The keys of cached tokens, which cover all that shapes them."""

import json
from importlib.metadata import version

from bertjob.config.schema import SourceConfig
from bertjob.data import paragraph_batches
from bertjob.data.fingerprints import READER_OPTIONS
from bertjob.data.readers.format_detection import READER_VERSION
from bertjob.data.readers.input_files import InputFile
from bertjob.data.sentence_encoder import ENCODER_VERSION
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.filesystem import compute_fingerprint

UNUSED_TOKENIZER_SECTIONS = {"padding", "truncation", "post_processor", "decoder"}


def compute_encoder_key(tokenizer: WordPieceTokenizer) -> str:
    """Return a hash of `tokenizer` and of the versions of the code that turns paragraphs into its token ids."""
    definition = json.loads(tokenizer.definition)
    used_sections = {name: section for name, section in definition.items() if name not in UNUSED_TOKENIZER_SECTIONS}
    return compute_fingerprint([tokenizer.fingerprint, used_sections, ENCODER_VERSION, version("sentencex")])


def compute_settings_key(source: SourceConfig, tokenizer: WordPieceTokenizer) -> str:
    """Return a hash of all that determines the chunks of `source` with `tokenizer`, other than its files."""
    reader_options = source.model_dump(include=READER_OPTIONS)
    chunk_sizes = [paragraph_batches.CHUNK_CHARACTERS, paragraph_batches.MAX_PARAGRAPH_LENGTH]
    return compute_fingerprint([reader_options, READER_VERSION, chunk_sizes, compute_encoder_key(tokenizer)])


def compute_input_key(files: list[InputFile], digests: list[str], settings_key: str) -> str:
    """Return the cache key of `files`, whose contents have `digests`, under `settings_key`.

    A file's suffixes and content determine its format, and `is_only_file` affects the detection of its layout.
    """
    suffixes = [file.name.lower().partition(".")[2] for file in files]
    return compute_fingerprint([digests, suffixes, files[0].is_only_file, settings_key])
