"""The check that the installed torch build has kernels for a GPU."""

import pytest
import torch

from bertjob import BertJobError
from bertjob.distributed.gpu_support import require_supported_gpu


def test_gpu_without_kernels_in_this_build_is_rejected_with_the_install_command(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    # The device index encodes the compute capability: cuda:75 is sm_75.
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(device.index, 10))
    for capability in (75, 89, 121):
        require_supported_gpu(torch.device("cuda", capability))
    with pytest.raises(BertJobError, match=r"(?s)Tesla V100 \(sm_70\).*pip install .*cu126"):
        require_supported_gpu(torch.device("cuda", 70))
