"""Kernel selection through `bertjob pretrain`, with real trial processes and the CPU as the device."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import fake_kernels
import pytest
import torch
from support import list_checkpoints, read_log, read_loss_curve, read_model_bytes, resolve_job_file, run_cli
from transformers import BertConfig

from bertjob.model import backends
from bertjob.model.backends import KernelConfig
from bertjob.training import kernel_selection, trial_processes
from bertjob.training.autotune import ExecutionPlan
from bertjob.training.kernel_selection import KernelSelection, KernelSelector, serialize_selection
from bertjob.training.trial_processes import TrialResult

FP32 = {"training.precision": "fp32"}
CACHE_DIRECTORY = Path("runs/prepared")
PLAIN_KERNELS_LINE = "Kernels: padded attention, torch feed-forward, torch layer norm, without CUDA graphs"


@pytest.fixture
def set_candidates(monkeypatch):
    """A function that sets the candidates, and the operators whose plain backends are slow in trials.

    Each candidate is an operator, followed by the names of the fake backends to sweep.
    """
    monkeypatch.setattr(kernel_selection, "MIN_JOB_SECONDS", 0)
    for operator, functions in fake_kernels.FAKE_BACKENDS.items():
        monkeypatch.setitem(backends.TORCH_BACKENDS, operator, backends.TORCH_BACKENDS[operator] | functions)

    def patch_candidates(*candidates, slow_operators=()):
        candidates = [(operator, tuple(names)) for operator, *names in candidates]
        monkeypatch.setattr(backends, "list_candidates", lambda *_: candidates)
        monkeypatch.setattr(trial_processes, "TRIAL_COMMAND", [sys.executable, fake_kernels.__file__, *slow_operators])

    return patch_candidates


def list_cached_selections():
    return list(CACHE_DIRECTORY.glob("kernels-v1/*.json"))


def build_selector(job_file, all_gather_json=lambda value: [value], rank=0):
    """Return the selector of `job_file` on a CPU, as `rank` of a mock context with the collective `all_gather_json`."""
    distributed = SimpleNamespace(device=torch.device("cpu"), world_size=1, rank=rank, all_gather_json=all_gather_json)
    plan = ExecutionPlan(torch.float32, KernelConfig(), compiled=False, micro_batch_sizes=[7])
    return KernelSelector(resolve_job_file(job_file), BertConfig(), plan, distributed)


def test_incorrect_slow_raising_and_crashing_candidates_fall_back_to_plain_path(write_job_file, set_candidates):
    run_cli("pretrain", write_job_file(FP32), "--output-dir=runs/plain")
    set_candidates(
        *[("attention", name) for name in ("wrong-gradient", "raises", "triton-slow")],
        *[("feed_forward", name) for name in ("wrong-token", "crashes")],
        ("layer_norm", "no-dropout"),
    )
    output = run_cli("pretrain", write_job_file(FP32)).stderr
    assert "Rejected wrong-gradient attention: MismatchError: result 1 differs" in output
    assert "Rejected wrong-token feed_forward: MismatchError: result 0 differs" in output
    assert "Rejected no-dropout layer_norm: MismatchError" in output
    assert "Rejected raises attention: RuntimeError\n" in output
    assert "Rejected crashes feed_forward: its process terminated: Segmentation fault" in output
    assert "Trial of triton-slow attention" in output and f"{PLAIN_KERNELS_LINE}; 1.00x" in output
    assert read_model_bytes("runs/test") == read_model_bytes("runs/plain") and len(list_cached_selections()) == 1


def test_hanging_candidate_times_out_and_selection_is_not_cached(write_job_file, set_candidates, monkeypatch):
    def run_with_short_timeout(requests, max_concurrency):
        plain_results = trial_processes.run_trials(requests[:1], 1)
        monkeypatch.setattr(trial_processes, "STAGE_TIMEOUT_SECONDS", 30)
        return plain_results + trial_processes.run_trials(requests[1:], 1)

    monkeypatch.setattr(kernel_selection, "run_trials", run_with_short_timeout)
    set_candidates(("attention", "hangs"))
    output = run_cli("pretrain", write_job_file(FP32)).stderr
    assert "Rejected hangs attention: timed out after 30 s" in output and PLAIN_KERNELS_LINE in output
    assert "Finished" in output and not list_cached_selections()


def test_fastest_correct_kernels_are_combined_cached_and_checkpointed(write_job_file, set_candidates, monkeypatch):
    expected_line = "Kernels: correct attention, torch feed-forward, correct layer norm"
    set_candidates(
        ("attention", "correct"),
        ("feed_forward", "triton-slow"),
        ("layer_norm", "no-dropout", "triton-slow", "correct"),
        slow_operators=["attention", "layer_norm"],
    )
    assert expected_line in run_cli("pretrain", write_job_file(FP32), "--output-dir=runs/uninterrupted").stderr
    assert "Trial of correct attention + no-dropout layer_norm" in read_log("runs/uninterrupted")

    monkeypatch.setattr(kernel_selection, "run_trials", lambda *_: pytest.fail("the trials ran again"))
    assert expected_line in run_cli("pretrain", write_job_file(FP32), "--stop-at-step=3", status=75).stderr
    recorded_selection = json.loads((list_checkpoints("runs/test")[-1] / "state.json").read_text())["kernels"]
    assert recorded_selection["plain_seconds"] > recorded_selection["seconds"]
    shutil.rmtree(CACHE_DIRECTORY / "kernels-v1")
    assert expected_line in run_cli("pretrain", write_job_file(FP32)).stderr
    assert read_model_bytes("runs/test") == read_model_bytes("runs/uninterrupted")

    torch_job_file = write_job_file(FP32, {"training.kernels": "torch"})
    assert PLAIN_KERNELS_LINE in run_cli("pretrain", torch_job_file, "--output-dir=runs/torch").stderr
    assert read_loss_curve("runs/torch") == read_loss_curve("runs/test")


def test_short_job_skips_trials_unless_triton_is_forced(write_job_file, set_candidates, monkeypatch):
    monkeypatch.setattr(kernel_selection, "MIN_JOB_SECONDS", 360)
    set_candidates(("attention", "correct"), ("feed_forward", "triton-slow"))
    output = run_cli("pretrain", write_job_file(FP32), "--output-dir=runs/short").stderr
    assert "Skipping kernel selection" in output and PLAIN_KERNELS_LINE in output
    output = run_cli("pretrain", write_job_file(FP32, {"training.kernels": "triton"})).stderr
    assert "Kernels: padded attention, triton-slow feed-forward" in output


@pytest.mark.parametrize(
    "content",
    ["", "{", "[]", '{"kernels": ["os.system", "torch", "torch"]}', '{"kernels": ["padded"], "seconds": "x"}'],
)
def test_corrupt_cache_file_is_replaced(write_job_file, set_candidates, content, monkeypatch):
    def run_fake_trials(requests, max_concurrency):
        return [TrialResult(list(KernelConfig()), 2.0), TrialResult(list(KernelConfig("correct")), 1.0)]

    monkeypatch.setattr(kernel_selection, "run_trials", run_fake_trials)
    set_candidates(("attention", "correct"))
    expected = build_selector(write_job_file()).select_kernels(CACHE_DIRECTORY)
    list_cached_selections()[0].write_text(content)
    assert build_selector(write_job_file()).select_kernels(CACHE_DIRECTORY, recorded_selection=content) == expected
    assert json.loads(list_cached_selections()[0].read_text())["kernels"][0] == "correct"


def test_ranks_with_different_gpus_use_intersection_of_their_selections(write_job_file, set_candidates):
    set_candidates(("attention", "correct"), ("layer_norm", "correct"))
    rank_selections = [
        KernelSelection(KernelConfig("correct", "torch", "correct"), cuda_graphs=True),
        KernelSelection(KernelConfig("correct"), cuda_graphs=False),
    ]

    def all_gather_json(value):
        """Simulate three ranks for rank 2, which has the GPU model of rank 0 and so runs no trials."""
        if isinstance(value, str):
            return [value, "another GPU", value]
        return [*map(serialize_selection, rank_selections), None] if value is None else [value] * 3

    selection = build_selector(write_job_file(), all_gather_json, rank=2).select_kernels(CACHE_DIRECTORY)
    assert (selection.kernels, selection.cuda_graphs) == (KernelConfig("correct"), False)
