"""The reader for plain text, and the layout detection that tables share with it."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise

from bertjob.data.readers.input_files import InputFile

SAMPLE_CHARACTERS = 4 << 20
MAX_MEAN_PARAGRAPH_LENGTH = 2000  # lines that are longer on average may be documents
MAX_WRAP_WIDTH = 200
MAX_UNWRAPPED_LINES = 10_000  # in one paragraph, to bound memory
WIKITEXT_TITLE = re.compile(r" = [^=].* = \n?")
MAX_SHORT_PARAGRAPH_SENTENCES = 3
INNER_SENTENCE_END = re.compile(r"""[.!?।؟]["”’]? +["“]?\w|[。！？]\w""")
GUTENBERG_MARKER = re.compile(r"\*\*\* ?START OF TH\w+ PROJECT GUTENBERG")
CHAPTER_HEADING = re.compile(
    r"(?i)[\s#]*(?:(?:chapter|chapitre|kapitel|cap[ií]tulo|capitolo|hoofdstuk|глава|अध्याय|บทที่) \S+"
    r"(?:(?<=[.:]) .{,60}| .{,60}[^.])?"
    r"|第.{1,6}[章回](?:\s.{,40})?)"
)
DIALOGUE_MARKS = tuple('"“‘«„—「')
LAYOUT_REMEDY = 'Set the dataset\'s "layout", as in {"path": "...", "layout": "line"}'

# A reader of raw text yields paragraphs, and None at the end of each document.
type Paragraphs = Iterator[str | None]


def peek_sample(texts: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first `SAMPLE_CHARACTERS` or so of `texts`, and an iterator over all of `texts`."""
    sample, character_count = [], 0
    for text in texts:
        sample.append(text)
        character_count += len(text) + 1
        if character_count > SAMPLE_CHARACTERS:
            break
    return sample, chain(sample, texts)


def is_blank(text: str) -> bool:
    """Return whether `text` is empty or only whitespace."""
    return not text or text.isspace()


def split_into_blocks(lines: list[str]) -> list[list[str]]:
    """Return each run of consecutive non-blank `lines`, without trailing whitespace."""
    return [[line.rstrip() for line in group] for is_gap, group in groupby(lines, is_blank) if not is_gap]


def is_wikitext(lines: list[str]) -> bool:
    """Return whether the first non-blank one of `lines` is a WikiText title."""
    first_line = next((line for line in lines if not is_blank(line)), "")
    return bool(WIKITEXT_TITLE.fullmatch(first_line))


def mark_document_ends(texts: Iterable[str], layout: str) -> Paragraphs:
    """Yield the non-blank lines or rows in `texts`, and None wherever `layout` ends a document."""
    previous_is_blank = True
    for text in texts:
        text_is_blank = is_blank(text)
        if text_is_blank:
            if layout == "blank_lines" and not previous_is_blank:
                yield None
        elif layout == "wikitext" and previous_is_blank and WIKITEXT_TITLE.fullmatch(text):
            yield None
        else:
            yield text
            if layout == "line":
                yield None
        previous_is_blank = text_is_blank
    yield None


def read_text(file: InputFile) -> Paragraphs:
    """Set `file.layout` and return the paragraphs of the plain text in `file`, with hard-wrapped lines joined."""
    sample, lines = peek_sample(line for _, line in file.read_lines())
    blocks = split_into_blocks(sample)
    is_wrapped = _is_hard_wrapped(blocks)
    file.layout = file.source.layout
    if file.layout == "auto":
        file.layout = "wikitext" if is_wikitext(sample) else "file" if _is_book(blocks, is_wrapped) else "blank_lines"
        if file.layout == "blank_lines" and not is_wrapped and _is_layout_ambiguous(blocks, file.is_only_file):
            raise file.build_error(
                'it has no blank lines, so it may contain one document per line ("line") or be one document ("file"). '
                f"{LAYOUT_REMEDY}"
            )
    if is_wrapped and file.layout in ("blank_lines", "file"):
        lines = _unwrap_lines(lines)
    return mark_document_ends(lines, file.layout)


def _is_book(blocks: list[list[str]], is_wrapped: bool) -> bool:
    """Return whether `blocks` are the paragraphs of one text, rather than separate documents."""
    blocks = blocks[:1000]
    if len(blocks) < 2:
        return False
    if any(GUTENBERG_MARKER.match(block[0]) for block in blocks[:50]):
        return True
    if not is_wrapped and sum(len(block) == 1 for block in blocks) < 0.9 * len(blocks):
        return False  # a block of several lines is a document of sentences or paragraphs
    is_heading = [len(block) <= 2 and bool(CHAPTER_HEADING.fullmatch(block[0])) for block in blocks]
    if any(is_heading[:5]) or sum(is_heading) > 1:
        return True
    paragraphs = (" ".join(block[:100])[:10_000].lstrip() for block in blocks)
    short_paragraphs = [
        paragraph
        for paragraph in paragraphs
        if len(paragraph) < 10_000 and len(INNER_SENTENCE_END.findall(paragraph)) < MAX_SHORT_PARAGRAPH_SENTENCES
    ]
    if is_wrapped:
        return len(short_paragraphs) >= 0.1 * len(blocks)
    # Short unwrapped blocks may be reviews or posts, but those do not alternate between dialogue and narration.
    dialogue_count = sum(paragraph.startswith(DIALOGUE_MARKS) for paragraph in short_paragraphs)
    return len(blocks) >= 10 and 0.15 * len(blocks) <= dialogue_count <= 0.9 * len(blocks)


def _is_layout_ambiguous(blocks: list[list[str]], is_only_file: bool) -> bool:
    """Return whether `blocks` is a single block of several lines, each of which could be a document."""
    if len(blocks) != 1 or len(blocks[0]) == 1:
        return False
    character_count, line_count = sum(map(len, blocks[0])), len(blocks[0])
    has_long_lines = line_count > 10 and character_count / line_count > MAX_MEAN_PARAGRAPH_LENGTH
    return is_only_file or character_count > SAMPLE_CHARACTERS / 2 or has_long_lines


def _is_hard_wrapped(blocks: list[list[str]]) -> bool:
    """Return whether the lines of `blocks` are short, break where the next word would not fit, and end mid-sentence."""
    line_pairs = [line_pair for block in blocks[:1000] for line_pair in pairwise(block[:1000])]
    if len(line_pairs) < 2:
        return False
    lengths = sorted(len(line) for line, _ in line_pairs)
    width = lengths[(len(lengths) - 1) * 9 // 10]  # a few lines, such as URLs, could not be wrapped
    if width > MAX_WRAP_WIDTH:
        return False
    full_line_count = sum(
        len(line) + 1 + len(next_line.split(None, 1)[0]) > 0.85 * width for line, next_line in line_pairs
    )
    final_punctuation_count = sum(line[-1] in '.!?。！？।؟"”」' for line, _ in line_pairs)
    inner_punctuation_count = sum(bool(INNER_SENTENCE_END.search(line)) for line, _ in line_pairs)
    return (
        full_line_count > 0.7 * len(line_pairs)
        and final_punctuation_count < 0.4 * len(line_pairs)
        and inner_punctuation_count > len(line_pairs) / 10
    )


def _unwrap_lines(lines: Iterator[str]) -> Iterator[str]:
    """Join each run of non-blank `lines` into one paragraph, and keep the blank lines."""
    paragraph_lines: list[str] = []
    for line in chain(lines, [""]):
        if paragraph_lines and (is_blank(line) or len(paragraph_lines) > MAX_UNWRAPPED_LINES):
            yield "".join(paragraph_lines).replace("\n", " ")
            paragraph_lines = []
        if is_blank(line):
            yield line
        else:
            paragraph_lines.append(line)
