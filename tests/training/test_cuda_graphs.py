"""Graph capture and replay on a CPU, with `fake_graphs`. `test_cuda.py` tests real CUDA graphs."""

import time

import fake_graphs
import pytest
from fake_graphs import FakeGraph
from support import FP32_NO_DROPOUT, Process, approx_loss_curve, read_log, read_loss_curve, read_model_bytes, run_cli
from torch.utils._python_dispatch import _disable_current_modes

from bertjob.batch import compute_gpu_shape
from bertjob.model import bert
from bertjob.training.checkpoint import AsyncCheckpointWriter
from bertjob.training.cuda_graphs import GraphedPasses
from bertjob.training.static_shapes import StaticShapes

GRAPHS = {"training.cuda_graphs": True}
ACCUMULATION = {"training.micro_batch_size": 3}
TWO_PHASES = {"phases": [{"share": 0.5}, {"share": 0.5, "max_seq_length": 160, "micro_batch_size": 4}]}


@pytest.fixture
def fake_cuda(monkeypatch):
    """Replace CUDA graphs with `FakeGraph` in this process."""
    fake_graphs.install_fake_cuda(monkeypatch.setattr)
    monkeypatch.setattr(FakeGraph, "replay_count", 0)


@pytest.mark.parametrize("changes", [{}, ACCUMULATION])
def test_replayed_steps_match_eager_loss_curve(write_job_file, reference_run, fake_cuda, changes):
    assert "with CUDA graphs" in run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, GRAPHS, changes)).stderr
    assert FakeGraph.replay_count > 8 and read_loss_curve("runs/test") == approx_loss_curve(reference_run)


def test_replayed_dropout_matches_eager_across_phases_and_resume(write_job_file, fake_cuda, monkeypatch):
    job_file = write_job_file(GRAPHS, TWO_PHASES, {"training.precision": "fp32"})
    run_cli("pretrain", job_file, "--stop-at-step=5", status=75)
    assert "with CUDA graphs" in run_cli("pretrain", job_file).stderr
    monkeypatch.setattr(GraphedPasses, "has_graphs", lambda *_: False)
    run_cli("pretrain", job_file, "--output-dir=eager")  # in the same shapes, and so with the same masks
    assert read_loss_curve("runs/test") == approx_loss_curve("eager")


def test_capture_at_phase_boundary_waits_for_checkpoint_write(write_job_file, fake_cuda, monkeypatch):
    events = []

    def write_with_delay(writer, *arguments, write_checkpoint=AsyncCheckpointWriter._write_checkpoint):
        time.sleep(0.5)
        write_checkpoint(writer, *arguments)
        events.append("written")

    def record_calls(owner_class, method_name):
        method = getattr(owner_class, method_name)

        def record_call(*arguments):
            events.append(method_name)
            return method(*arguments)

        monkeypatch.setattr(owner_class, method_name, record_call)

    monkeypatch.setattr(AsyncCheckpointWriter, "_write_checkpoint", write_with_delay)
    record_calls(AsyncCheckpointWriter, "save_checkpoint")
    record_calls(GraphedPasses, "capture_graphs")
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, GRAPHS, TWO_PHASES, {"training.checkpoint_steps": 1}))
    assert events[:2] == ["capture_graphs"] * 2 and events.count("capture_graphs") == 3
    first_phase_events = events[: events.index("capture_graphs", 2)]
    assert first_phase_events.count("save_checkpoint") == first_phase_events.count("written") == 3


def test_batch_without_graph_runs_eagerly_between_replays(write_job_file, reference_run, fake_cuda, monkeypatch):
    def select_shape(policy, examples, select_static_shape=StaticShapes.__call__):
        return compute_gpu_shape(examples) if examples.lengths.sum() % 2 else select_static_shape(policy, examples)

    monkeypatch.setattr(StaticShapes, "__call__", select_shape)
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, GRAPHS))
    assert read_loss_curve("runs/test") == approx_loss_curve(reference_run)


def test_graphs_with_stale_dropout_masks_are_rejected(write_job_file, fake_cuda, monkeypatch):
    def sample_keys_outside_graph(*shape, device, sample_keys=bert.sample_keys):
        with _disable_current_modes():
            return sample_keys(*shape, device=device)

    job_file = write_job_file({"training.precision": "fp32"})
    run_cli("pretrain", job_file, "--set=training.cuda_graphs=false", "--output-dir=eager")
    monkeypatch.setattr(bert, "sample_keys", sample_keys_outside_graph)
    output = run_cli("pretrain", job_file, "--set=training.cuda_graphs=true").stderr
    assert "Training without CUDA graphs. Their test pass failed with MismatchError: a replayed gradient" in output
    assert read_model_bytes("runs/test") == read_model_bytes("eager")


@pytest.mark.parametrize(
    ("changes", "tolerance"), [({}, 2e-5), (ACCUMULATION, 2e-5), ({"training.gradient_reduction": "bf16"}, 0.005)]
)
def test_replayed_steps_all_reduce_ddp_buckets(write_job_file, reference_run, changes, tolerance):
    """With accumulation, one rank has two micro-batches and the other has one."""
    torchrun_command = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    job_file = write_job_file(FP32_NO_DROPOUT, GRAPHS, changes)
    Process(*torchrun_command, fake_graphs.__file__, "pretrain", job_file, "--device=cpu").wait_for_exit()
    assert all("with CUDA graphs" in read_log("runs/test", rank) for rank in (0, 1))
    loss_curve = read_loss_curve("runs/test")
    assert loss_curve == pytest.approx(read_loss_curve(reference_run), rel=tolerance)
    reduces_in_fp32 = "training.gradient_reduction" not in changes
    assert (loss_curve == approx_loss_curve(reference_run)) == reduces_in_fp32
