"""`bertjob inspect`: a run's examples, as JSON records or as decoded text."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from bertjob.batch import IGNORE_INDEX
from bertjob.config.phases import resolve_phases
from bertjob.config.schema import JobConfig
from bertjob.data.pipeline import PreparedData
from bertjob.data.tokenizer import WordPieceTokenizer
from bertjob.logging_utils import sanitize_text

SAMPLING_BATCH_SIZE = 256
PAIR_DESCRIPTIONS = {0: ", true pair", 1: ", random pair"}  # by next-sentence label
TARGET_STYLE = "bold red"
LABEL_STYLE = "green"
SECOND_SEGMENT_STYLE = "cyan"


def iterate_example_records(
    job: JobConfig, data: PreparedData, example_count: int, split: str
) -> Iterator[dict[str, Any]]:
    """Yield the first `example_count` examples of `split`. Past the end of training, the last phase continues."""
    if split == "validation":
        yield from map(data.validation.to_record, range(min(example_count, len(data.validation))))
        return
    remaining_count = example_count
    for phase, sampler in zip(resolve_phases(job), data.samplers, strict=True):
        phase_count = remaining_count if sampler is data.samplers[-1] else min(remaining_count, phase.example_count)
        for first_index in range(0, phase_count, SAMPLING_BATCH_SIZE):
            examples = sampler.sample_examples(first_index, min(SAMPLING_BATCH_SIZE, phase_count - first_index))
            yield from map(examples.to_record, range(len(examples)))
        remaining_count -= phase_count


def print_decoded_examples(records: Iterable[dict[str, Any]], tokenizer: WordPieceTokenizer) -> None:
    """Print the tokens of `records`, with each MLM target followed by its label in braces."""
    console = Console(highlight=False)
    id_to_token = {token_id: sanitize_text(token) for token, token_id in tokenizer.token_to_id.items()}
    console.print(Text.assemble("An MLM target is shown as ", ("input", TARGET_STYLE), ("{label}", LABEL_STYLE), "."))
    for example_index, record in enumerate(records):
        input_ids, token_type_ids, labels = record["input_ids"], record["token_type_ids"], record["labels"]
        pair_description = PAIR_DESCRIPTIONS.get(record.get("next_sentence_label", IGNORE_INDEX), "")
        text = Text.assemble((f"\nExample {example_index}: {len(input_ids)} tokens{pair_description}\n", "bold"))
        for token_id, token_type_id, label in zip(input_ids, token_type_ids, labels, strict=True):
            if label == IGNORE_INDEX:
                text.append(id_to_token[token_id], SECOND_SEGMENT_STYLE if token_type_id else "")
                text.append(" ")
            else:
                text.append(id_to_token[token_id], TARGET_STYLE)
                text.append(f"{{{id_to_token[label]}}} ", LABEL_STYLE)
        console.print(text)
