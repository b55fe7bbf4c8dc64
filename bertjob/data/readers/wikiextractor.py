"""Reads the output of WikiExtractor, which escapes `&`, `<` and `>` in its `<doc>` elements and its JSON records."""

import html
import re
from typing import Any

from bertjob.data.readers.input_files import InputFile
from bertjob.data.readers.text import Paragraphs, is_blank

# `html.unescape` also accepts names without a semicolon, which would change the `&copy=1` of an unescaped URL.
ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|nbsp|#\d{1,7}|#x[\da-fA-F]{1,6});")
RECORD_KEY_SETS = [{"id", "revid", "url", "title", "text"}, {"id", "url", "title", "text"}]


def unescape_entities(text: str) -> str:
    """Return `text` with each HTML entity replaced by its character."""
    return ENTITY.sub(lambda entity: html.unescape(entity[0]), text) if "&" in text else text


def is_wikiextractor_record(record: dict[str, Any]) -> bool:
    """Return whether `record` has exactly the keys that WikiExtractor writes with `--json`."""
    return record.keys() in RECORD_KEY_SETS and isinstance(record["text"], str)


def read_wikiextractor(file: InputFile) -> Paragraphs:
    """Yield the paragraphs of each `<doc>` element in `file`, without its title line and blank lines."""
    start_line_number = 0  # of the open <doc>; 0 between documents
    expects_title, is_empty = False, True
    for line_number, line in file.read_lines():
        if is_blank(line):
            continue
        if not start_line_number:
            if not line.lstrip().startswith("<doc "):
                raise file.build_error("text outside <doc> and </doc>", f"line {line_number}")
            start_line_number = line_number
            expects_title = is_empty = True
        elif line.startswith("<doc id="):
            break
        elif "</doc>" in line[:32] and line.strip() == "</doc>":  # the first test avoids copying long lines
            start_line_number = 0
            file.dropped["empty documents"] += is_empty
            yield None
        elif expects_title:
            expects_title = False
        else:
            is_empty = False
            yield unescape_entities(line)
    if start_line_number:
        raise file.build_error("this <doc> has no </doc>; the file may be truncated", f"line {start_line_number}")
