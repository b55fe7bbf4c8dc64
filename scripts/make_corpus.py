#!/usr/bin/env python3
"""Write a synthetic corpus in BERT's text format, for the demo and the tests: make_corpus.py FILE [DOCUMENTS]

Each document describes one person, town and trade, so both MLM and next-sentence prediction are learnable.
"""

import random
import sys
from pathlib import Path

DEFAULT_DOCUMENT_COUNT = 3000
TRADES = {
    "baker": ("oven", "flour", "loaves", "bakes"),
    "weaver": ("loom", "wool", "blankets", "weaves"),
    "potter": ("kiln", "clay", "bowls", "shapes"),
    "smith": ("anvil", "iron", "nails", "forges"),
    "brewer": ("kettle", "barley", "barrels", "fills"),
    "cobbler": ("bench", "leather", "boots", "stitches"),
    "printer": ("press", "paper", "books", "prints"),
    "carpenter": ("lathe", "timber", "chairs", "builds"),
}
SENTENCE_TEMPLATES = [
    "{name} is the {adjective} {trade} of {town}.",
    "Every {day}, {name} {verb} {quantity} {goods} before the sun is up.",
    "The {tool} in {town} is {adjective}, and it needs a great deal of {material}.",
    "A {trade} cannot work without {material}, so {name} buys it by the {location}.",
    "People come from the {location} to {town} for the {adjective} {goods}.",
    "When the {season} comes, {name} cleans the {tool} and counts the {goods}.",
    "Nobody in {town} {verb} {goods} as well as {name} does.",
    "Last {season} the {material} ran out, and the {tool} stood idle for {quantity} days.",
    "On {day} the {trade} walks to the {location} with {quantity} {goods}.",
]
SENTENCE_FIELD_VALUES = {
    "adjective": ["finest", "oldest", "busiest", "cheapest", "proudest"],
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"],
    "quantity": ["two", "three", "five", "seven", "twelve", "twenty", "forty"],
    "location": ["river", "market", "harbour", "bridge", "forest", "hills"],
    "season": ["spring", "summer", "autumn", "winter"],
}


def make_documents(count: int, seed: int = 0, lengths: tuple[int, int] = (8, 60)) -> list[list[str]]:
    """Return `count` documents as lists of sentences. `lengths` is the minimum and maximum sentence count."""
    rng = random.Random(seed)

    def generate_name(suffix: str) -> str:
        return "".join(rng.choice("bdklmnrst") + rng.choice("aeiou") for _ in range(2)).capitalize() + suffix

    documents = []
    for _ in range(count):
        trade = rng.choice(list(TRADES))
        document_fields = dict(zip(("tool", "material", "goods", "verb"), TRADES[trade], strict=True))
        document_fields["trade"] = trade
        document_fields["name"] = generate_name("")
        document_fields["town"] = generate_name(rng.choice(["ford", "wick", "ham"]))
        sentences = []
        for template in rng.choices(SENTENCE_TEMPLATES, k=rng.randint(*lengths)):
            sentence_fields = {field: rng.choice(words) for field, words in SENTENCE_FIELD_VALUES.items()}
            sentences.append(template.format(**document_fields, **sentence_fields))
        documents.append(sentences)
    return documents


def as_bert_text(documents: list[list[str]]) -> str:
    """Return `documents` in BERT's text format: one sentence per line, and a blank line between documents."""
    return "\n".join("".join(f"{sentence}\n" for sentence in document) for document in documents)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    output_path = Path(sys.argv[1])
    document_count = int(sys.argv[2]) if len(sys.argv) > 2 else DEFAULT_DOCUMENT_COUNT
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(as_bert_text(make_documents(document_count)))
