"""Writes the spans and statistics of a corpus's training and validation splits."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bertjob.batch import Array
from bertjob.data.blocks import create_scratch_array, is_in_sorted, iterate_blocks
from bertjob.data.deduplication import mark_exact_duplicates, mark_near_duplicates
from bertjob.data.held_out import HeldOutText, select_explicit_spans, select_held_out_text
from bertjob.data.overlap import MIN_TWIN_COVERAGE, OverlapRemover, align_cuts
from bertjob.data.passages import MIN_PASSAGE_TOKENS, PassageIndex
from bertjob.data.spans import SpanCounter, count_covered_tokens, get_document_spans, subtract_spans, write_spans
from bertjob.data.token_store import TokenStore
from bertjob.errors import InputError
from bertjob.filesystem import write_json

MIN_SCORED_FRACTION = 0.2  # validation text that has less than this besides boilerplate is scored as it is
# Keys of the health report's `dropped`.
DUPLICATES_REASON = "duplicate documents"
NEAR_DUPLICATES_REASON = "near-duplicate documents"
TWINS_REASON = "documents that overlap the validation text"
OVERLAP_REASON = "tokens that overlap the validation text"


class EmptySplitError(InputError):
    """Nothing of a dataset is left to train on."""


class _TrainingSplit:
    """Narrows the dataset `name` down to its training text.

    `is_dropped` is a writable array with an element for each document of `store`. `held_out` is what the store
    contributes to validation, unless the job has a validation store.
    """

    def __init__(self, name: str, store: TokenStore, held_out: HeldOutText | None, is_dropped: Array) -> None:
        self.name, self.store, self.held_out, self.is_dropped = name, store, held_out, is_dropped
        self.dropped: Counter[str] = Counter()
        self.validation_copy_count = 0
        self.held_out_counter = SpanCounter(store)

    def get_documents(self, block: slice) -> tuple[Array, Array]:
        """Return the indices and the spans of the documents in `block` that are not dropped."""
        spans = self.held_out.find_training_spans(block) if self.held_out else get_document_spans(self.store, block)
        indices = np.flatnonzero(~self.is_dropped[block])
        return block.start + indices, spans[:, indices]

    def drop_validation_documents(self, validation_hashes: Array) -> None:
        """Drop the held-out documents, and the copies of those with the sorted `validation_hashes`."""
        first_offsets = np.sort(self.held_out.spans[0]) if self.held_out else np.zeros(0, np.int64)
        for block in iterate_blocks(self.store.documents[1:]):
            spans = get_document_spans(self.store, block)
            self.is_dropped[block] = is_copy = is_in_sorted(self.store.hashes[block], validation_hashes)
            if self.held_out:
                is_held_out = np.where(
                    is_copy, is_in_sorted(spans[0], first_offsets), self.held_out.find_reserved(block)
                )
                self.is_dropped[block] |= is_held_out
                is_copy &= ~is_held_out
                self.held_out_counter.add_documents((spans[1] - spans[0])[is_held_out])
                held_out_starts = np.where(is_held_out, spans[0], self.held_out.find_training_spans(block)[1])
                held_out_spans = np.stack([held_out_starts, spans[1]])
                self.held_out_counter.add_spans(held_out_spans[:, ~is_copy & (held_out_starts < spans[1])])
            self.validation_copy_count += int(is_copy.sum())

    def write_spans(self, remover: OverlapRemover, should_cut: Array, path: Path) -> dict[str, Any]:
        """Write the spans without the passages that `should_cut` marks to `path`, and return their statistics."""
        counter = SpanCounter(self.store)

        def iterate_fragments() -> Iterator[Array]:
            for block in remover.cut_passages(should_cut):
                is_removed = block.remaining_lengths == 0
                self.is_dropped[block.document_indices[is_removed]] = True
                self.dropped[TWINS_REASON] += int(is_removed.sum())
                self.dropped[OVERLAP_REASON] += int(block.original_lengths.sum() - block.remaining_lengths.sum())
                counter.add_documents(block.remaining_lengths[~is_removed])
                counter.add_spans(block.fragments)
                yield block.fragments

        write_spans(iterate_fragments(), path)
        if not counter.token_count:
            raise EmptySplitError(self._explain_empty_split())
        return counter.build_statistics() | {
            "duplicates": mark_exact_duplicates([self.store], self.is_dropped, path.parent),
            "validation_copies": self.validation_copy_count,
            "dropped": dict(+self.dropped),
        }

    def _explain_empty_split(self) -> str:
        if self.dropped[DUPLICATES_REASON] + self.dropped[NEAR_DUPLICATES_REASON] and not self.dropped[TWINS_REASON]:
            return (
                f"Every training document of {self.name} repeats one of an earlier dataset, so none is left to train "
                'on. Remove it from data.datasets, or set data.deduplicate to "none"'
            )
        remedy = "Add different text" if self.held_out else "Set validation.path to text that is not in data.datasets"
        return (
            f"Every document of {self.name} is also a validation document or overlaps one, so none is left to train "
            f"on. {remedy}"
        )


def write_splits(
    stores: dict[str, TokenStore],
    validation_store: TokenStore | None,
    is_continuation: Array,
    deduplicate: str,
    max_validation_tokens: int,
    directory: Path,
) -> None:
    """Write the spans of every split of `stores`, and `split.json` with their statistics, to `directory`.

    Up to `max_validation_tokens` of `validation_store` are scored; without one, text is held out of each of `stores`.
    `deduplicate` is the value of `data.deduplicate`, and `is_continuation` whether each token id continues a word.
    """
    document_ends = np.cumsum([len(store.hashes) for store in stores.values()])
    is_dropped = create_scratch_array(directory, int(document_ends[-1]), bool)
    splits = [
        _TrainingSplit(name, store, None if validation_store else select_held_out_text(store), store_is_dropped)
        for (name, store), store_is_dropped in zip(
            stores.items(), np.split(is_dropped, document_ends[:-1]), strict=True
        )
    ]
    held_out_texts = [split.held_out for split in splits if split.held_out]
    if validation_store:
        sources = [(validation_store, select_explicit_spans(validation_store, max_validation_tokens))]
        validation_hashes = create_scratch_array(directory, len(validation_store.hashes), np.uint64)
        validation_hashes[:] = validation_store.hashes
    else:
        sources = [(held_out.store, held_out.spans) for held_out in held_out_texts]
        validation_hashes = np.concatenate([held_out.hashes for held_out in held_out_texts])
    validation_hashes.sort()
    for split in splits:
        split.drop_validation_documents(validation_hashes)
    if deduplicate != "none":
        _drop_duplicates(splits, is_dropped, is_continuation, deduplicate == "near", directory)

    index = PassageIndex(sources, is_continuation)
    was_cut, is_boilerplate = np.zeros((2, len(index)), bool)
    statistics: dict[str, list[dict[str, Any]]] = {"training": [], "validation": []}
    for split_index, split in enumerate(splits):
        remover = OverlapRemover(split.store, split.get_documents, index)
        should_cut, is_dataset_boilerplate = remover.select_passages(is_explicit=bool(validation_store))
        statistics["training"].append(split.write_spans(remover, should_cut, directory / f"training-{split_index}.npy"))
        was_cut |= should_cut & (remover.occurrence_counts > 0)
        is_boilerplate |= is_dataset_boilerplate

    for source_index, (store, spans) in enumerate(sources):
        if validation_store:
            counter = _count_store(store)
        else:
            covered_counts = count_covered_tokens(spans, index.locate_passages(source_index, was_cut))
            has_twin = covered_counts >= MIN_TWIN_COVERAGE * (spans[1] - spans[0])
            spans = held_out_texts[source_index].select_scored_spans(has_twin)
            counter = splits[source_index].held_out_counter
        spans, boilerplate_count = _remove_boilerplate(
            store, spans, index.locate_passages(source_index, is_boilerplate)
        )
        write_spans([spans], directory / f"validation-{source_index}.npy")
        statistics["validation"].append(
            counter.build_statistics()
            | {
                "scored_tokens": int((spans[1] - spans[0]).sum()),
                "scored_boilerplate_tokens": boilerplate_count,
            }
        )
    write_json(directory / "split.json", statistics)


def _drop_duplicates(
    splits: list[_TrainingSplit], is_dropped: Array, is_continuation: Array, includes_near: bool, directory: Path
) -> None:
    """Drop the repeated documents of `splits`, whose masks are views of `is_dropped`. `directory` is for scratch."""
    stores = [split.store for split in splits]
    for reason in (DUPLICATES_REASON, NEAR_DUPLICATES_REASON)[: 1 + includes_near]:
        previous_counts = [np.count_nonzero(split.is_dropped) for split in splits]
        if reason == DUPLICATES_REASON:
            mark_exact_duplicates(stores, is_dropped, directory)
        else:
            mark_near_duplicates(stores, is_continuation, is_dropped, directory)
        for split, previous_count in zip(splits, previous_counts, strict=True):
            split.dropped[reason] = int(np.count_nonzero(split.is_dropped) - previous_count)


def _count_store(store: TokenStore) -> SpanCounter:
    counter = SpanCounter(store)
    counter.add_spans(np.array([[0], [len(store.tokens)]]))
    for block in iterate_blocks(store.documents[1:]):
        starts, ends = get_document_spans(store, block)
        counter.add_documents(ends - starts)
    return counter


def _remove_boilerplate(store: TokenStore, spans: Array, boilerplate: Array) -> tuple[Array, int]:
    """Return the validation `spans` of `store` without the spans `boilerplate`, and 0.

    If too little would remain, return `spans` and their number of boilerplate tokens.
    """
    covered_counts = count_covered_tokens(spans, boilerplate)
    if not covered_counts.any():
        return spans, 0
    if store.is_pretokenized:
        fragments = spans[:, covered_counts == 0]
    else:
        fragments, _ = subtract_spans(spans, align_cuts(store, boilerplate))
        fragments = fragments[:, fragments[1] - fragments[0] >= MIN_PASSAGE_TOKENS]
    is_sufficient = (fragments[1] - fragments[0]).sum() >= MIN_SCORED_FRACTION * (spans[1] - spans[0]).sum()
    return (fragments, 0) if is_sufficient else (spans, int(covered_counts.sum()))
