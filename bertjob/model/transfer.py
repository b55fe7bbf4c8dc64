"""Converts packed batches to tensors, and copies them from the host to a device."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from bertjob.batch import Array, PackedBatch


def create_host_batch(batch: PackedBatch[Array], device: torch.device) -> PackedBatch[Tensor]:
    """Return `batch` as CPU tensors, pinned if `device` is a GPU so that the copy to it does not block."""
    tensors: PackedBatch[Tensor] = tree_map(torch.from_numpy, batch)
    if device.type != "cuda":
        return tensors
    with torch.cuda.device(device):  # a new thread would otherwise create a CUDA context on GPU 0
        return tree_map(Tensor.pin_memory, tensors)


def move_to_device(
    batch: PackedBatch[Array] | PackedBatch[Tensor], device: torch.device, copy: bool = False
) -> PackedBatch[Tensor]:
    """Return `batch` on `device` without blocking. With `copy`, tensors that are already there are copied too."""
    return tree_map(lambda values: torch.as_tensor(values).to(device, non_blocking=True, copy=copy), batch)
