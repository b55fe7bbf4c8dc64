"""Which backends are candidates for kernel selection."""

import pytest
import torch
from transformers import BertConfig

from bertjob.model.backends import list_candidates

CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("capability", "dtype", "changes", "expected_tile_set_counts"),
    [
        ((9, 0), torch.bfloat16, {}, {"attention": 1, "feed_forward": 1, "layer_norm": 1}),
        ((8, 0), torch.float16, {}, {"attention": 2, "feed_forward": 3, "layer_norm": 2}),
        ((9, 0), torch.bfloat16, {"hidden_act": "relu", "hidden_size": 312}, {"layer_norm": 1}),
        ((9, 0), torch.float32, {}, {}),
        ((7, 5), torch.float16, {}, {}),
    ],
)
def test_candidates_depend_on_gpu_dtype_and_model(capability, dtype, changes, expected_tile_set_counts, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    candidates = list_candidates(BertConfig(**changes), dtype, CUDA)
    assert {operator: len(names) for operator, names in candidates} == expected_tile_set_counts
    config_without_dropout = BertConfig(**changes, attention_probs_dropout_prob=0.0)
    varlen_candidates = [("attention", ("varlen",))] if expected_tile_set_counts else []
    assert list_candidates(config_without_dropout, dtype, CUDA) == varlen_candidates + candidates
