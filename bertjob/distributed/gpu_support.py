"""Rejects a GPU that the installed build of torch has no kernels for."""

import re

import torch

from bertjob.errors import BertJobError

# Builds for CUDA 13, which `pip install torch` selects, do not support Maxwell, Pascal or Volta.
LEGACY_BUILD_INDEX_URL = "https://download.pytorch.org/whl/cu126"


def require_supported_gpu(device: torch.device) -> None:
    """Raise `BertJobError` if `device` is older than every architecture that torch was built for.

    Without this check, the first kernel launch fails with "no kernel image is available".
    """
    major, minor = torch.cuda.get_device_capability(device)
    matches = [re.match(r"(?:sm|compute)_(\d+)", architecture) for architecture in torch.cuda.get_arch_list()]
    min_capability = min((int(match[1]) for match in matches if match), default=0)  # ROCm's names do not match
    if 10 * major + minor < min_capability:
        raise BertJobError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} (sm_{major}{minor}); "
            f"its oldest architecture is sm_{min_capability}. Install the build for CUDA 12.6, or pass --device cpu:\n"
            f"  pip install --force-reinstall torch --index-url {LEGACY_BUILD_INDEX_URL}"
        )
