"""GPU assignment, thread counts, and the NCCL and gloo environment variables."""

from dataclasses import replace

import pytest

from bertjob.distributed.topology import (
    RankInfo,
    assign_gpu_indices,
    compute_thread_count,
)
from bertjob.errors import InputError


def build_ranks(*overrides):
    """Return one `RankInfo` for each dict of fields in `overrides`. By default, all share one machine with 4 cores."""
    default = RankInfo(
        launcher_rank=0,
        process_count=len(overrides),
        worker_index=0,
        worker_count=1,
        shared_settings={},
        host="a",
        network_id="a",
        machine_id="a",
        cpu_ids=[0, 1, 2, 3],
        gpu_uuids=[],
        pid=0,
    )
    return [replace(default, launcher_rank=rank, **fields) for rank, fields in enumerate(overrides)]


def test_assign_gpu_indices_supports_slurm_bindings_and_rejects_shared_gpus():
    def assign_indices(*visible_gpus):
        """Each argument is one rank's visible GPUs, with one letter per GPU."""
        return assign_gpu_indices(build_ranks(*({"gpu_uuids": list(letters)} for letters in visible_gpus)))

    assert assign_indices("a", "b") == [0, 0]
    assert assign_indices("ab", "cd", "ab") == [0, 0, 1]
    for oversubscribed in (("a", "a"), ("ab", "ab", "ab"), ("ab", "a")):
        with pytest.raises(InputError, match="share a GPU"):
            assign_indices(*oversubscribed)


def test_thread_count_divides_cores_only_among_ranks_with_the_same_affinity():
    ranks = build_ranks({}, {}, {"cpu_ids": [4, 5, 6]}, {"machine_id": "b"})
    assert [compute_thread_count(ranks, rank, 64, {}) for rank in range(4)] == [2, 2, 3, 4]
    assert compute_thread_count(ranks, 0, 64, {"OMP_NUM_THREADS": "1"}) == 1
    torchrun_environment = {"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "", "LOCAL_WORLD_SIZE": "2"}
    assert compute_thread_count(ranks, 0, 64, torchrun_environment) == 2
    assert compute_thread_count(ranks, 0, 64, {"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": ""}) == 1
