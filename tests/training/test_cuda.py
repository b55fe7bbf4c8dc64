"""The tests of the model and of training that need a GPU.

`scripts/gpu_check.py` runs this file by its path, and runs the tests that have "nccl" in their names separately.
"""

from types import SimpleNamespace

import pytest
import torch
from reference_model import (
    TRITON_KERNELS,
    assert_kernels_equal_the_plain_path,
    assert_same_gradients,
    build_packed_model,
    build_random_examples,
    build_small_model,
    compute_packed_gradients,
    compute_reference_gradients,
)
from support import (
    BERTJOB_COMMAND,
    FP32_NO_DROPOUT,
    NO_DROPOUT,
    Process,
    read_log,
    read_loss_curve,
    read_metrics,
    read_model_bytes,
    run_cli,
)

from bertjob.batch import compute_gpu_shape, pack_examples
from bertjob.distributed.process_group import DistributedContext
from bertjob.model.backends import KernelConfig
from bertjob.model.kernel_checks import OperatorChecker, choose_plain_kernels
from bertjob.model.kernels.tiles import TILES
from bertjob.model.transfer import move_to_device
from bertjob.training.cuda_graphs import GraphedPasses
from bertjob.training.trainer import Trainer

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
needs_ampere = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs sm_80 or later"
)
CUDA = torch.device("cuda")
ONE_GPU = "--device=cuda", "--devices=1"
GRAPHS = {"training.cuda_graphs": True}
ACCUMULATION = {"training.micro_batch_size": 3}


@pytest.fixture
def replay_counter(monkeypatch):
    """An object whose `count` is the number of replayed steps, without the warmup steps that skip the all-reduce."""
    counter, replay_step = SimpleNamespace(count=0), GraphedPasses.replay_step

    def count_replay(graphs, micro_batches, should_reduce):
        if should_reduce:
            counter.count += 1
        replay_step(graphs, micro_batches, should_reduce)

    monkeypatch.setattr(GraphedPasses, "replay_step", count_replay)
    return counter


# The slowest tests come first, so that parallel workers finish together.
@pytest.mark.parametrize("changes", [{}, pytest.param({"training.kernels": "triton"} | GRAPHS, marks=needs_ampere)])
def test_deterministic_resume_is_bitwise_identical(write_job_file, changes):
    command = *BERTJOB_COMMAND, "pretrain", write_job_file(changes), *ONE_GPU, "--deterministic", "--cache-dir=cache"
    Process(*command, "--output-dir=uninterrupted").wait_for_exit()
    Process(*command, "--stop-at-step=3").wait_for_exit(75)
    output = Process(*command).wait_for_exit()
    assert read_model_bytes("runs/test") == read_model_bytes("uninterrupted")
    assert not changes or ("triton attention" in output and "with CUDA graphs" in output), read_log("uninterrupted")


def test_varlen_attention_backend_passes_self_check():
    expected = "flash" if torch.cuda.get_device_capability() >= (8, 0) else "efficient"
    assert choose_plain_kernels(CUDA, torch.float16, 64).attention == expected


@pytest.mark.parametrize(
    "kernels",
    [
        KernelConfig("efficient"),
        *(
            pytest.param(kernels, marks=needs_ampere)
            for kernels in (KernelConfig("flash"), KernelConfig("varlen"), TRITON_KERNELS)
        ),
    ],
    ids=lambda kernels: kernels.attention,
)
def test_kernels_write_all_padding_rows(kernels):
    model, examples = build_small_model().cuda(), build_random_examples([128] * 257)
    torch.cuda.empty_cache()
    torch.full([1 << 28], torch.nan, device="cuda")  # freed at once, so that the next allocations contain NaN
    actual = compute_packed_gradients(build_packed_model(model, torch.float16, kernels), examples)
    assert_same_gradients(actual, compute_reference_gradients(model, examples), 0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.02)])
def test_gradients_match_transformers(dtype, tolerance):
    model, examples = build_small_model().cuda(), build_random_examples([37, 5, 192, 18])
    kernels = choose_plain_kernels(CUDA, dtype, 32)
    actual = compute_packed_gradients(build_packed_model(model, dtype, kernels), examples)
    assert_same_gradients(actual, compute_reference_gradients(model, examples), tolerance)


@needs_ampere
def test_pretrain_reuses_kernel_selection_cached_by_doctor(write_job_file):
    job_file = write_job_file({"training.kernels": "triton"})
    kernels_line = run_cli("doctor", job_file, *ONE_GPU).stdout.splitlines()[-1]
    output = run_cli("pretrain", job_file, *ONE_GPU).stderr
    assert "Kernels: triton attention" in kernels_line
    assert kernels_line in output and "Read the kernel selection" in output


@needs_ampere
@pytest.mark.parametrize("operator", TILES)
def test_every_tile_set_matches_plain_path(operator):
    config = build_small_model(0.1, 0.1, hidden_size=192, num_attention_heads=3, intermediate_size=328).config
    for examples in map(build_random_examples, ([37, 1, 128], [150, 1, 3, 201])):
        batch = move_to_device(pack_examples(examples, compute_gpu_shape(examples)), CUDA)
        checker = OperatorChecker(config, torch.bfloat16, batch)
        for name in TILES[operator]:
            checker.check_backend(operator, name)


@needs_ampere
@pytest.mark.parametrize("lengths", [[37, 1, 128], [150, 1, 3, 201]])
def test_compiled_triton_kernels_match_plain_path(lengths):
    torch.compiler.reset()
    model = build_small_model(0.1, 0.1).cuda()
    assert_kernels_equal_the_plain_path(
        model, build_random_examples(lengths), TRITON_KERNELS, torch.float16, 0.01, compiled=True
    )


def test_compiled_run_matches_cpu_loss_curve(write_job_file, reference_run, replay_counter):
    torch.compiler.reset()
    job_file = write_job_file(NO_DROPOUT, {"training.compile": True}, GRAPHS, ACCUMULATION)
    output = run_cli("pretrain", job_file, *ONE_GPU).stderr
    assert "uncompiled" not in output and replay_counter.count == 8
    assert read_loss_curve("runs/test") == pytest.approx(read_loss_curve(reference_run), rel=0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        ACCUMULATION,
        {"training.optimizer": "lamb", "training.precision": "fp16"},
        {"phases": [{"share": 0.5}, {"share": 0.5, "max_seq_length": 160, "micro_batch_size": 4}]},
        {"training.activation_checkpointing": True},
    ],
)
def test_replayed_steps_match_eager_steps(write_job_file, changes, replay_counter):
    """Dropout is off, since its masks depend on the padded shape. The warmup compares the two with dropout."""
    changes = changes | NO_DROPOUT
    run_cli("pretrain", write_job_file(changes, {"training.cuda_graphs": False}), *ONE_GPU, "--output-dir=eager")
    run_cli("pretrain", write_job_file(changes, GRAPHS), *ONE_GPU)
    assert replay_counter.count == 8, read_log("runs/test")
    assert read_loss_curve("runs/test") == pytest.approx(read_loss_curve("eager"), rel=0.02)


@pytest.mark.parametrize("changes", [{}, GRAPHS, {"training.optimizer": "lamb"}])
def test_train_step_does_not_synchronize_with_gpu(write_job_file, changes, monkeypatch):
    train_step = Trainer._train_step

    def run_step_with_sync_errors(*arguments, **options):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return train_step(*arguments, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "_train_step", run_step_with_sync_errors)
    run_cli("pretrain", write_job_file(changes), *ONE_GPU)
    assert read_metrics("runs/test")[-1]["step"] == 8


@pytest.mark.parametrize(
    "changes", [{}, GRAPHS, GRAPHS | ACCUMULATION, GRAPHS | {"training.gradient_reduction": "bf16"}]
)
def test_nccl_ddp_at_world_size_1_matches_cpu_loss_curve(
    write_job_file, reference_run, changes, replay_counter, monkeypatch
):
    monkeypatch.setattr(DistributedContext, "connect_backends", DistributedContext.init_process_group)
    monkeypatch.setattr("bertjob.distributed.gradient_reducer.BUCKET_MEGABYTES", 0.01)
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, changes), *ONE_GPU)
    # The warmup replays one more step, to check the all-reduce.
    assert replay_counter.count == (9 if changes else 0), read_log("runs/test")
    tolerance = 0.01 if "training.gradient_reduction" in changes else 1e-3
    assert read_loss_curve("runs/test") == pytest.approx(read_loss_curve(reference_run), rel=tolerance)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("changes", [{}, GRAPHS | ACCUMULATION])
def test_nccl_on_two_gpus_matches_cpu_loss_curve(write_job_file, reference_run, changes):
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT, changes), "--devices=2")
    assert read_loss_curve("runs/test") == pytest.approx(read_loss_curve(reference_run), rel=1e-3)
