"""Builds this rank's local batch for each step, and prefetches one step ahead."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from bertjob.batch import (
    IGNORE_INDEX,
    PADDING_POLICIES,
    Examples,
    PackedBatch,
    PaddingPolicy,
    build_synthetic_examples,
    pack_examples,
)
from bertjob.config.phases import Phase
from bertjob.data.sampler import Sampler
from bertjob.distributed.process_group import DistributedContext
from bertjob.model.transfer import create_host_batch


@dataclass(frozen=True)
class LocalBatch:
    """One rank's examples of a global batch. The counts exclude padding."""

    micro_batches: list[PackedBatch[Tensor]]
    target_count: int
    token_count: int


def get_rank_range(example_count: int, distributed: DistributedContext) -> range:
    """Return the indices that this rank takes of `example_count` examples."""
    rank, world_size = distributed.rank, distributed.world_size
    return range(example_count * rank // world_size, example_count * (rank + 1) // world_size)


def split_evenly(example_count: int, micro_batch_size: int) -> list[slice]:
    """Return the fewest slices of at most `micro_batch_size` examples, whose sizes differ by at most one."""
    slice_count = -(-example_count // micro_batch_size)
    boundaries = (example_count * index // slice_count for index in range(slice_count + 1))
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def build_local_batch(
    examples: Examples, micro_batch_size: int, distributed: DistributedContext, policy: PaddingPolicy | None = None
) -> LocalBatch:
    """Pack `examples` into micro-batches on the host, padded by `policy` or by the device's default policy."""
    target_count, token_count = int((examples.labels != IGNORE_INDEX).sum()), int(examples.lengths.sum())
    if not len(examples):  # the rank must still take part in the gradient reduction
        examples = build_synthetic_examples(1, 8, target_count=0, next_sentence=False)
    policy = policy or PADDING_POLICIES[distributed.device.type]
    subsets = [examples[rows] for rows in split_evenly(len(examples), micro_batch_size)]
    micro_batches = [create_host_batch(pack_examples(subset, policy(subset)), distributed.device) for subset in subsets]
    return LocalBatch(micro_batches, target_count, token_count)


def iterate_local_batches(
    phase: Phase,
    sampler: Sampler,
    first_example_index: int,
    micro_batch_size: int,
    distributed: DistributedContext,
    policy: PaddingPolicy | None,
) -> Iterator[LocalBatch]:
    """Yield this rank's batches of `phase` indefinitely. The first global batch starts at `first_example_index`."""
    indices = get_rank_range(phase.global_batch_size, distributed)

    def load_batch(batch_start: int) -> LocalBatch:
        examples = sampler.sample_examples(batch_start + indices.start, len(indices))
        return build_local_batch(examples, micro_batch_size, distributed, policy)

    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(load_batch, first_example_index)
        while True:
            first_example_index += phase.global_batch_size
            current_batch, next_batch = next_batch, executor.submit(load_batch, first_example_index)
            yield current_batch.result()
