"""Divides a stream of paragraphs into batches, each of which is tokenized into one chunk."""

from collections.abc import Iterable, Iterator

CHUNK_CHARACTERS = 2 << 20
MAX_PARAGRAPH_LENGTH = 1 << 16  # a longer paragraph is split
PARAGRAPH_BOUNDARIES = ("\n", ". ", "。", " ", "\t", "，", ",")  # in order of preference

type ParagraphBatch = list[str | None]  # None ends a document


def batch_paragraphs(paragraphs: Iterable[str | None]) -> Iterator[ParagraphBatch]:
    """Group `paragraphs` and their document ends into batches of about `CHUNK_CHARACTERS`."""
    batch: ParagraphBatch = []
    character_count = 0
    for paragraph in paragraphs:
        texts: Iterable[str | None] = [paragraph]
        if paragraph and len(paragraph) > MAX_PARAGRAPH_LENGTH:
            texts = _split_long_paragraph(paragraph)
        for text in texts:
            batch.append(text)
            character_count += len(text) if text else 1
            if character_count > CHUNK_CHARACTERS:
                yield batch
                batch, character_count = [], 0
    if batch:
        yield batch


def _split_long_paragraph(text: str) -> Iterator[str]:
    """Split `text` at the best boundary within every `MAX_PARAGRAPH_LENGTH` characters, or at that limit if none."""
    start = 0
    while (limit := start + MAX_PARAGRAPH_LENGTH) < len(text):
        boundary_ends = (text.rfind(boundary, start, limit) + 1 for boundary in PARAGRAPH_BOUNDARIES)
        end = next(filter(None, boundary_ends), limit)
        yield text[start:end]
        start = end
    yield text[start:]
