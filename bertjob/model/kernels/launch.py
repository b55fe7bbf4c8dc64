"""Launches Triton kernels, and computes their grid sizes."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.library import wrap_triton

PROGRAMS_PER_MULTIPROCESSOR = 2
INTERPRETED_PROGRAM_COUNT = 3

# Triton's default for fused multiply-adds depends on its release.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def launch_kernel(kernel: Any, program_count: int, *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on a 1D grid of `program_count` programs, in a way that `torch.compile` can trace."""
    wrap_triton(kernel)[(program_count,)](*arguments, **options)


def count_persistent_programs(tensor: Tensor) -> int:
    """Return the grid size of a kernel whose programs loop over tiles on the device of `tensor`."""
    if not tensor.is_cuda:
        return INTERPRETED_PROGRAM_COUNT
    return PROGRAMS_PER_MULTIPROCESSOR * torch.cuda.get_device_properties(tensor.device).multi_processor_count


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Return the ceiling of `dividend / divisor`. Unlike `triton.cdiv`, it keeps a size symbolic in every release."""
    return (dividend + divisor - 1) // divisor
