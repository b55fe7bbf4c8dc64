"""Reads the records of JSON Lines files and JSON arrays."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from bertjob.data.readers.columns import Row, require_column
from bertjob.data.readers.input_files import MAX_LINE_LENGTH, InputFile
from bertjob.data.readers.text import is_blank
from bertjob.data.readers.wikiextractor import is_wikiextractor_record, unescape_entities

READ_CHARACTERS = 1 << 16
MAX_TOKEN_LENGTH = 16  # an error this near the end of the buffer may come from a truncated literal or escape
NON_WHITESPACE = re.compile(r"[^ \t\r\n]")
DECODER = json.JSONDecoder(strict=False)


def read_json_lines_rows(file: InputFile) -> Iterator[Row]:
    """Return the records of the JSON Lines `file`."""
    return _convert_values(_parse_json_lines(file), file)


def read_json_rows(file: InputFile) -> Iterator[Row]:
    """Yield the elements of the JSON arrays in `file`, and its other top-level values."""
    with file.open_text("strict") as text:
        scanner = _JsonScanner(text)
        try:
            yield from _convert_values(scanner.scan_values(), file)
        except UnicodeError:
            problem = f'not valid {text.encoding}; set the dataset\'s "encoding"'
            raise file.build_error(problem, f"after line {scanner.line_number}") from None
        except (json.JSONDecodeError, RecursionError) as error:
            raise file.build_error(f"not valid JSON: {_describe_error(error)}", f"line {scanner.line_number}") from None


def _describe_error(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(getattr(error, "msg", error))


def _convert_values(values: Iterable[tuple[int, Any]], file: InputFile) -> Iterator[Row]:
    """Yield a row for each JSON value in `values`, which pairs the values with their line numbers."""
    text_key = None
    for line_number, value in values:
        if not isinstance(value, dict) or not value:
            yield Row(line_number, 0, {0: None if value == {} else value})
            continue
        if text_key is None or text_key not in value:
            keys = list(value)
            text_key = keys[require_column(keys, file, f"line {line_number}")]
        if is_wikiextractor_record(value):
            value["text"] = unescape_entities(value["text"])
            if text_key == "text" and not file.is_labeled:
                value = {"text": value["text"]}  # a redirect has a title and no text, which is not a wrong column
        yield Row(line_number, text_key, value)


def _parse_json_lines(file: InputFile) -> Iterator[tuple[int, Any]]:
    for line_number, line in file.read_lines():
        try:
            if not is_blank(line):
                yield line_number, DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            problem = f"not a complete JSON record on one line: {_describe_error(error)}"
            raise file.build_error(problem, f"line {line_number}") from None


class _JsonScanner:
    """Decodes the JSON in `text` one element at a time, since an array may be one line that exceeds memory."""

    def __init__(self, text: TextIO) -> None:
        self.line_number = 1
        self._text = text
        self._buffer = ""
        self._position = 0

    def scan_values(self) -> Iterator[tuple[int, Any]]:
        """Yield the line number and value of each element of a top-level array, and of each other top-level value."""
        while character := self._peek_character():
            if character != "[":
                yield self.line_number, self._decode_value()
                continue
            self._position += 1
            while self._peek_character() != "]":
                yield self.line_number, self._decode_value()
                if (character := self._peek_character()) == ",":
                    self._position += 1
                elif character != "]":
                    raise json.JSONDecodeError("Expecting ',' or ']'", "", 0)
            self._position += 1

    def _advance_to(self, position: int) -> None:
        self.line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend_buffer(self) -> bool:
        """Double the unread part of the buffer, so that retries take linear time. Return false at the end."""
        unread_length = len(self._buffer) - self._position
        if unread_length >= MAX_LINE_LENGTH:
            raise json.JSONDecodeError(f"a value is longer than the limit of {MAX_LINE_LENGTH >> 20} MB", "", 0)
        fragment = self._text.read(min(max(unread_length, READ_CHARACTERS), MAX_LINE_LENGTH - unread_length))
        if fragment:
            self._buffer, self._position = self._buffer[self._position :] + fragment, 0
        return bool(fragment)

    def _peek_character(self) -> str:
        """Skip whitespace, and return the next character, or an empty string at the end."""
        while not (match := NON_WHITESPACE.search(self._buffer, self._position)):
            self._advance_to(len(self._buffer))
            if not self._extend_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def _decode_value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_truncated = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - MAX_TOKEN_LENGTH
                if is_truncated and self._extend_buffer():
                    continue
                self._advance_to(error.pos)
                raise
            self._advance_to(end)
            return value
