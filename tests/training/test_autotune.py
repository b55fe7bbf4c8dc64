"""The peak FLOP/s measurement, and the choice of precision."""

from types import SimpleNamespace

import pytest
import torch

from bertjob.training import autotune


def test_measure_peak_flops_amortizes_a_large_overhead_per_matmul(monkeypatch):
    peak_flops, overhead_seconds = 1e11, 0.01  # as on a loaded machine
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)

    def simulate_matmul(matrix, _weight):
        clock.seconds += overhead_seconds + 2 * len(matrix) ** 3 / peak_flops
        return matrix

    monkeypatch.setattr(autotune, "time", clock)
    monkeypatch.setattr(autotune, "linear", simulate_matmul)
    assert autotune.measure_peak_flops(torch.device("cpu"), torch.float32) == pytest.approx(peak_flops, rel=0.1)


@pytest.mark.parametrize(
    ("cpu_name", "features", "expected"),
    [
        ("AMD EPYC", "avx2", "fp32"),
        ("AMD EPYC", "avx512_bf16", "bf16"),
        ("Intel Xeon", "avx512_bf16", "bf16"),
        ("Intel Xeon", "avx512_bf16 avx512_fp16", "fp32"),
        ("Intel Xeon", "avx512_bf16 avx512_fp16 amx_bf16", "bf16"),
    ],
)
def test_auto_precision_depends_on_cpu_features(cpu_name, features, expected, monkeypatch):
    capabilities = {"cpu_name": cpu_name} | dict.fromkeys(features.split(), True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert autotune.choose_fastest_precision(torch.device("cpu")) == expected
