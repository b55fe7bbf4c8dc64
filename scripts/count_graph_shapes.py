"""Count the CUDA graph shapes that 1,000 micro-batches of a job use, and their padding. It needs no GPU.

Usage: python scripts/count_graph_shapes.py JOB CACHE_DIRECTORY
"""

import json
import sys
from pathlib import Path
from typing import Any

from bertjob import BertJobConfiguration
from bertjob.batch import compute_gpu_shape, count_targets
from bertjob.config.phases import Phase, resolve_phases
from bertjob.data.pipeline import prepare_data
from bertjob.data.sampler import Sampler
from bertjob.data.tokenizer import load_job_tokenizer
from bertjob.training.static_shapes import plan_static_shapes, sample_examples_for_shapes

BATCH_COUNT = 1000
FIRST_EXAMPLE_INDEX = 100_000  # beyond the examples that the shapes are fitted to


def count_shapes(phase: Phase, sampler: Sampler) -> dict[str, Any]:
    """Return the shape count and padding fractions of `phase`, with and without CUDA graphs."""
    batch_size = phase.micro_batch_size or phase.global_batch_size
    static_shapes = plan_static_shapes(sample_examples_for_shapes(sampler), [batch_size], sampler.max_target_count)
    batches = [
        sampler.sample_examples(FIRST_EXAMPLE_INDEX + index * batch_size, batch_size) for index in range(BATCH_COUNT)
    ]
    token_count = sum(int(batch.lengths.sum()) for batch in batches)
    target_count = sum(int(count_targets(batch).sum()) for batch in batches)
    result = {"length": phase.max_seq_length, "batch": batch_size, "captured_shapes": len(static_shapes.batches)}
    for name, policy in (("graphs", static_shapes), ("eager", compute_gpu_shape)):
        shapes = list(map(policy, batches))
        result[name] = {
            "shapes": len(set(shapes)),
            "token_padding": round(sum(shape.token_count for shape in shapes) / token_count - 1, 4),
            "target_padding": round(sum(shape.target_count for shape in shapes) / target_count - 1, 4),
        }
    return result


if __name__ == "__main__":
    job = BertJobConfiguration(sys.argv[1]).resolve_job()
    data = prepare_data(job, load_job_tokenizer(job), Path(sys.argv[2]), 1)
    for phase, sampler in zip(resolve_phases(job), data.samplers, strict=True):
        print(json.dumps(count_shapes(phase, sampler)))
