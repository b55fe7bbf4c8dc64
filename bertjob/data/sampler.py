"""Shuffles and mixes the datasets.

Example i is a pure function of the corpus, the job and i, so it is the same on any rank, in any batch and after any
resume.
"""

import numpy as np

from bertjob.batch import IGNORE_INDEX, Array, Examples
from bertjob.config.phases import Phase
from bertjob.config.schema import JobConfig
from bertjob.data.example_datasets import ConcatenatedTextDataset, UnmaskedExamples, open_example_dataset
from bertjob.data.masking import Masker
from bertjob.data.rng import create_key, fold_in, permute_indices
from bertjob.data.splits import Corpus, DatasetSplit
from bertjob.errors import InputError

SAMPLER_VERSION = 2  # increment it with every change that alters any example
WEIGHTED_CYCLE_LENGTH = 10_000
DEFAULT_VALIDATION_TOKENS = 65_536
TOKEN_SAMPLE_SEQ_LENGTH = 1024
TOKEN_SAMPLE_BATCH_COUNT = 32  # bounds the memory of intermediate arrays


class Sampler:
    """An infinite sequence of masked examples from `splits`, seeded by `key`.

    The sequence consists of shuffled cycles, each with `examples_per_cycle[i]` examples of dataset i. If the datasets
    have no weights, a cycle is one epoch of all of them.
    """

    def __init__(
        self, splits: list[DatasetSplit], masker: Masker, max_seq_length: int, next_sentence: bool, key: Array
    ) -> None:
        self.masker = masker
        self.max_seq_length = max_seq_length
        self.next_sentence = next_sentence
        self.key = key
        self.datasets = [
            open_example_dataset(split, masker.tokenizer, max_seq_length, next_sentence) for split in splits
        ]
        self.dataset_sizes = np.array([len(dataset) for dataset in self.datasets])
        self.examples_per_cycle = self.dataset_sizes
        if splits[0].weight is not None:
            weights = np.array([split.weight for split in splits])
            example_counts = np.rint(WEIGHTED_CYCLE_LENGTH * weights / weights.sum())
            self.examples_per_cycle = np.maximum(example_counts, 1).astype(np.int64)

    @property
    def max_target_count(self) -> int:
        """The prediction count of an example with the maximum number of maskable tokens."""
        max_content_length = self.max_seq_length - self.masker.tokenizer.template.single_token_count
        return int(self.masker.count_predictions(np.array(max_content_length)))

    def count_epochs(self, example_count: int) -> Array:
        """Return the number of epochs of each dataset in `example_count` examples."""
        return example_count * self.examples_per_cycle / self.examples_per_cycle.sum() / self.dataset_sizes

    def sample_examples(self, first_index: int, example_count: int) -> Examples:
        """Return `example_count` consecutive examples of the sequence, starting at `first_index`."""
        example_indices = np.arange(first_index, first_index + example_count)
        keys = fold_in(fold_in(self.key, "example"), example_indices)
        if len(self.datasets) == 1:
            unmasked = self._sample_dataset(0, example_indices, keys)
        else:
            unmasked = self._sample_mixture(example_indices, keys)
        if not self.next_sentence:
            unmasked.next_sentence_labels[:] = IGNORE_INDEX
        return self.masker.mask_examples(unmasked, keys)

    def _sample_dataset(self, dataset_index: int, positions: Array, keys: Array) -> UnmaskedExamples:
        """Return the examples at `positions` in the shuffled epochs of the dataset at `dataset_index`."""
        shuffle_key = fold_in(fold_in(self.key, "order"), dataset_index)
        indices = permute_indices(positions, int(self.dataset_sizes[dataset_index]), shuffle_key)
        return self.datasets[dataset_index].build_examples(indices, keys)

    def _sample_mixture(self, example_indices: Array, keys: Array) -> UnmaskedExamples:
        """Return the examples at `example_indices`, each from the dataset that has its slot in the cycle."""
        slot_offsets = np.append(0, self.examples_per_cycle.cumsum())
        cycle_length = int(slot_offsets[-1])
        slots = permute_indices(example_indices, cycle_length, fold_in(self.key, "mix"))
        dataset_indices = np.searchsorted(slot_offsets, slots, "right") - 1
        cycle_indices = example_indices // cycle_length
        positions = cycle_indices * self.examples_per_cycle[dataset_indices] + slots - slot_offsets[dataset_indices]
        batches = []
        for dataset_index in range(len(self.datasets)):
            is_selected = dataset_indices == dataset_index
            batches.append(self._sample_dataset(dataset_index, positions[is_selected], keys[is_selected]))
        original_order = dataset_indices.argsort(kind="stable").argsort()
        return UnmaskedExamples(*(np.concatenate(arrays)[original_order] for arrays in zip(*batches, strict=True)))


def build_training_sampler(job: JobConfig, phase: Phase, corpus: Corpus) -> Sampler:
    """Return the sampler for `phase` of `job`. Reject a `corpus` whose next-sentence labels are too imbalanced."""
    masker = Masker(corpus.tokenizer, phase.masked_lm_prob, phase.masking, phase.max_predictions_per_seq)
    key = create_key(job.training.seed, "training", phase.index)
    sampler = Sampler(corpus.training, masker, phase.max_seq_length, job.data.next_sentence, key)
    fractions = [dataset.random_pair_fraction for dataset in sampler.datasets]
    random_pair_fraction = np.average(fractions, weights=sampler.examples_per_cycle)
    if job.data.next_sentence and not 0.1 < random_pair_fraction < 0.9:
        raise InputError(
            f"data.datasets cannot produce both kinds of sentence pair: {random_pair_fraction:.0%} would be random. "
            "A true pair needs a document of several words, and a random pair needs two documents or one that is "
            "longer than an example. Add text, check the dataset's layout, or set data.next_sentence to false"
        )
    return sampler


def sample_validation_examples(job: JobConfig, corpus: Corpus) -> Examples:
    """Return the validation examples of `corpus`.

    They use the default masking and ignore the seed of `job`, so that runs and recipes are comparable.
    """
    splits = [split for split in corpus.validation if split.spans.size]
    if not splits:
        raise InputError("data.datasets is too small to hold out validation data. Add text, or set validation.path")
    max_seq_length, key = job.data.max_seq_length, create_key("validation")
    sampler = Sampler(splits, Masker(corpus.tokenizer), max_seq_length, job.data.next_sentence, key)
    max_example_count = job.validation.examples or DEFAULT_VALIDATION_TOKENS // max_seq_length
    return sampler.sample_examples(0, min(max_example_count, int(sampler.dataset_sizes.sum())))


def sample_training_tokens(corpus: Corpus, max_token_count: int) -> Array:
    """Return up to about `max_token_count` token ids, as long, evenly spaced slices of the training text."""
    datasets = [ConcatenatedTextDataset(split, corpus.tokenizer, TOKEN_SAMPLE_SEQ_LENGTH) for split in corpus.training]
    stride = 1 + sum(dataset.token_count for dataset in datasets) // max_token_count
    batches = []
    for dataset in datasets:
        content_end = len(dataset.template.prefix) + dataset.content_length
        for indices in np.array_split(np.arange(0, len(dataset), stride), TOKEN_SAMPLE_BATCH_COUNT):
            input_ids = dataset.build_examples(indices, keys=indices).input_ids
            batches.append(input_ids[:, :content_end].ravel().astype(np.int32))
    return np.concatenate(batches)
