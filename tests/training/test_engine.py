"""`TrainingEngine`: micro-batches, dropout seeds, precisions, and the fallbacks of its warmup passes."""

from pathlib import Path

import pytest
import torch
from support import BERTJOB_COMMAND, FP32_NO_DROPOUT, NO_DROPOUT, Process, approx_loss_curve, read_loss_curve, run_cli
from training_runs import RUN_PATH, TORCHRUN_TWO_RANKS

from bertjob.distributed.process_group import DistributedContext
from bertjob.training.forward_backward import ForwardBackward

# Runs `bertjob`, and writes the start of each row of dropout keys to one file per process.
RECORD_DROPOUT_KEYS_SCRIPT = """
import os

from bertjob.cli.main import main
from bertjob.model import bert

sample_keys = bert.sample_keys
keys_file = open(f"keys-{os.getpid()}", "w", buffering=1)


def sample_and_record_keys(*shape, device):
    keys = sample_keys(*shape, device=device)
    for row in keys.flatten(0, -2):
        print(row[:4].tolist(), file=keys_file)
    return keys


bert.sample_keys = sample_and_record_keys
main()
"""


def inject_pass_error(monkeypatch, error, only_when_compiled):
    """Make forward and backward passes raise `error`: all of them, or only the compiled ones."""
    run_pass = ForwardBackward._run_pass

    def run_failing_pass(passes, *arguments):
        if passes.model._compiled_blocks or not only_when_compiled:
            raise error
        run_pass(passes, *arguments)

    monkeypatch.setattr(ForwardBackward, "_run_pass", run_failing_pass)


@pytest.mark.parametrize("changes", [{"training.micro_batch_size": 2}, {"training.activation_checkpointing": True}])
def test_memory_settings_do_not_change_the_loss_curve(write_job_file, reference_run, changes):
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, changes))
    assert read_loss_curve(RUN_PATH) == approx_loss_curve(reference_run)


def test_rank_without_examples_does_not_change_the_loss_curve(write_job_file):
    job_file = write_job_file(FP32_NO_DROPOUT, {"training.global_batch_size": 1, "validation.examples": 1})
    run_cli("pretrain", job_file, "--output-dir", "one_rank")
    run_cli("pretrain", job_file, "--output-dir", "two_ranks", "--devices", 2, "--device", "cpu")
    assert read_loss_curve("two_ranks") == approx_loss_curve("one_rank")


def test_dropout_keys_differ_between_steps_and_ranks(write_job_file):
    Path("record_keys.py").write_text(RECORD_DROPOUT_KEYS_SCRIPT)
    Process(*TORCHRUN_TWO_RANKS, "record_keys.py", "pretrain", write_job_file(), "--device=cpu").wait_for_exit()
    first_rank_keys, second_rank_keys = (path.read_text().splitlines() for path in Path().glob("keys-*"))
    assert len(set(first_rank_keys + second_rank_keys)) == 2 * len(first_rank_keys) > 200


@pytest.mark.parametrize(
    "changes", [{"training.precision": "bf16", "training.compile": True}, {"training.precision": "fp16"}]
)
def test_half_precision_approximates_the_fp32_loss_curve(write_job_file, reference_run, changes):
    torch.compiler.reset()
    run_cli("pretrain", write_job_file(NO_DROPOUT, changes))
    assert read_loss_curve(RUN_PATH) == pytest.approx(read_loss_curve(reference_run), rel=0.01)
    assert read_loss_curve(RUN_PATH) != read_loss_curve(reference_run)


def test_bf16_gradient_reduction_approximates_the_fp32_loss_curve(write_job_file, reference_run):
    job_file = write_job_file(FP32_NO_DROPOUT, {"training.gradient_reduction": "bf16"})
    run_cli("pretrain", job_file, "--devices=2", "--device=cpu")
    assert read_loss_curve(RUN_PATH) == pytest.approx(read_loss_curve(reference_run), rel=0.005)
    assert read_loss_curve(RUN_PATH) != approx_loss_curve(reference_run)


def test_missing_compiler_falls_back_to_eager_with_a_warning(write_job_file, reference_run, tmp_path):
    environment = {"CXX": "/nonexistent/g++", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "empty_cache"}
    job_file = write_job_file(FP32_NO_DROPOUT, {"training.compile": True})
    output = Process(*BERTJOB_COMMAND, "pretrain", job_file, "--device=cpu", env=environment).wait_for_exit()
    assert "No working C++ compiler" in output
    assert "Training uncompiled" in output
    assert read_loss_curve(RUN_PATH) == approx_loss_curve(reference_run)


@pytest.mark.parametrize(("error", "expected"), [(KeyError("tile"), "KeyError: 'tile'"), (OSError(), "OSError")])
def test_fallback_warning_quotes_the_compiled_pass_error(write_job_file, reference_run, error, expected, monkeypatch):
    inject_pass_error(monkeypatch, error, only_when_compiled=True)
    stderr = run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, {"training.compile": True})).stderr
    assert f"The test pass failed with {expected}\n" in stderr
    assert "C++" not in stderr
    assert read_loss_curve(RUN_PATH) == approx_loss_curve(reference_run)


def test_error_unrelated_to_compilation_aborts_without_a_fallback_warning(write_job_file, monkeypatch):
    inject_pass_error(monkeypatch, IndexError("row 9"), only_when_compiled=False)
    stderr = run_cli("pretrain", write_job_file({"training.compile": True}), status=1).stderr
    assert "IndexError: row 9" in stderr
    assert "uncompiled" not in stderr


def test_memory_is_probed_after_ddp_allocates_its_buckets(write_job_file, reference_run, monkeypatch):
    run_pass = ForwardBackward._run_pass

    def run_pass_with_memory_limit(passes, batch, wrapper=None):
        has_buckets = passes._reducer and passes._reducer.buckets
        if has_buckets and len(batch.next_sentence_labels) > 3:
            raise torch.OutOfMemoryError
        run_pass(passes, batch, wrapper)

    monkeypatch.setattr(ForwardBackward, "_run_pass", run_pass_with_memory_limit)
    # A single rank uses DDP only if it has a process group.
    monkeypatch.setattr(DistributedContext, "connect_backends", DistributedContext.init_process_group)
    monkeypatch.setattr(torch, "compile", lambda block, options: block)
    stderr = run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, {"training.compile": True})).stderr
    assert "3 gradient accumulation steps x up to 3 examples" in stderr
    assert read_loss_curve(RUN_PATH) == approx_loss_curve(reference_run)
