"""All-reduces gradients in buckets, overlapped with the backward pass."""

import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

BUCKET_MEGABYTES = 50


class GradientBucket(NamedTuple):
    """One DDP bucket: the flat `buffer` that is all-reduced, and the gradients stored in it."""

    buffer: Tensor
    gradients: dict[Tensor, Tensor]  # views of `buffer`, by parameter


class GradientReducer:
    """Wraps `model` in DDP, with a communication hook that sums gradients in `dtype` instead of averaging them.

    A CUDA graph bypasses the hook: it writes to the same buckets, and its caller runs `all_reduce` on each.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.buckets: list[GradientBucket] = []  # of the last backward pass, in reduction order
        # Later releases deprecate `broadcast_buffers`, but torch 2.11 has no other name for it.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.ddp = DistributedDataParallel(
                model, broadcast_buffers=False, gradient_as_bucket_view=True, bucket_cap_mb=BUCKET_MEGABYTES
            )
        self.ddp.register_comm_hook(self, _reduce_bucket)

    def all_reduce(self, buffer: Tensor) -> Future[Tensor]:
        """Start summing `buffer` over all ranks in place, and return a future that resolves to `buffer`."""
        future: Future[list[Tensor]] = dist.all_reduce(buffer.to(self._dtype), async_op=True).get_future()
        # Without a dtype conversion, this copies `buffer` onto itself, which is a no-op.
        return future.then(lambda completed: buffer.copy_(completed.value()[0]))


def _reduce_bucket(reducer: GradientReducer, bucket: dist.GradBucket) -> Future[Tensor]:
    """Record `bucket` in `reducer.buckets` and start its all-reduce. DDP calls this as its communication hook."""
    gradients = dict(zip(bucket.parameters(), bucket.gradients(), strict=True))
    reducer.buckets[bucket.index() :] = [GradientBucket(bucket.buffer(), gradients)]
    return reducer.all_reduce(bucket.buffer())
