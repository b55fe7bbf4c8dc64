"""The Triton kernels without a GPU: interpreted for their results, and compiled for real architectures."""

import os
import sys
from unittest import mock

import pytest
import torch
from reference_model import (
    TRITON_KERNELS,
    assert_kernels_equal_the_plain_path,
    build_packed_model,
    build_random_examples,
    build_small_model,
    compute_packed_gradients,
    trace_on_meta_device,
)
from support import Process

from bertjob.batch import VarlenLayout, compute_gpu_shape, pack_examples
from bertjob.model.attention import AttentionMetadata
from bertjob.model.backends import KernelConfig, get_backend
from bertjob.model.kernel_checks import OperatorChecker
from bertjob.model.kernels.tiles import TILES
from bertjob.model.ops import DropoutState, sample_keys
from bertjob.model.transfer import move_to_device

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.triton
CPU = torch.device("cpu")
UNALIGNED_SIZES = dict(hidden_size=96, num_attention_heads=3, intermediate_size=168)
LARGE_SIZES = dict(hidden_size=1024, num_attention_heads=16, intermediate_size=4096)
MAX_SHARED_MEMORY_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}  # per program, by capability


def run_interpreted(function, *arguments):
    """Call `function(*arguments)` in Triton's interpreter. That takes a subprocess, since it is enabled at import."""
    script = f"from {__name__} import *; {function.__name__}(*{arguments!r})"
    environment = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    Process(sys.executable, "-c", script, env=environment).wait_for_exit()


def fill_new_tensors_with_nan():
    """Make `torch.empty` return NaN, so that an element that a kernel does not write is detected."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan().all()


def check_every_tile_set(dropout_probability, lengths):
    fill_new_tensors_with_nan()
    config = build_small_model(dropout_probability, dropout_probability, **UNALIGNED_SIZES).config
    examples = build_random_examples(lengths)
    batch = move_to_device(pack_examples(examples, compute_gpu_shape(examples)), CPU)
    checker = OperatorChecker(config, torch.float16, batch)
    for operator, tile_sets in TILES.items():
        for name in tile_sets:
            checker.check_backend(operator, name)


def check_model_gradients(dropout_probability, lengths):
    fill_new_tensors_with_nan()
    model = build_small_model(dropout_probability, dropout_probability, layers=2, **UNALIGNED_SIZES)
    assert_kernels_equal_the_plain_path(model, build_random_examples(lengths), TRITON_KERNELS, torch.float16, 0.005)


@pytest.mark.parametrize("check_function", [check_every_tile_set, check_model_gradients])
@pytest.mark.parametrize(
    ("dropout_probability", "lengths"), [(0.1, [37, 1, 128]), (0.1, [150, 1, 3, 201]), (0.0, [129, 64]), (0.0, [1, 77])]
)
def test_interpreted_kernels_match_plain_path(check_function, dropout_probability, lengths):
    run_interpreted(check_function, dropout_probability, lengths)


def check_last_rows_of_huge_tensors(operator):
    """Assert that `operator` has the same results for 128 rows after 2**31 elements as for those rows alone.

    Only the programs of those rows run, so the rest of each tensor is never paged in.
    """
    from triton.runtime.interpreter import interpreter_builder

    from bertjob.model.kernels import attention, feed_forward, layer_norm

    width, tail_count = 256, 128
    set_program_id = interpreter_builder.set_grid_idx

    def launch_last_programs(kernel, program_count, *arguments, **options):
        if operator == "attention":  # `cu_seqlens` already excludes the other rows
            return kernel[(program_count,)](*arguments, **options)
        block_rows = options.get("BLOCK_ROWS") or options["BLOCK_M"]
        programs_per_block = width // options.get("BLOCK_N", width)
        first_program_id = (len(arguments[0]) - tail_count) // block_rows * programs_per_block
        program_count = tail_count // block_rows * programs_per_block

        def set_shifted_program_id(x, y, z):
            set_program_id(x, y, z)
            interpreter_builder.grid_idx = x + first_program_id, y, z

        with mock.patch.object(interpreter_builder, "set_grid_idx", set_shifted_program_id):
            kernel[(program_count,)](*arguments, **options)

    def run_forward_and_backward(row_count):
        torch.manual_seed(0)

        def sample_rows(*shape, dtype=torch.float16):
            tensor = torch.empty(row_count, *shape, dtype=dtype)
            tensor[-tail_count:] = (
                torch.randn(tail_count, *shape) if dtype.is_floating_point else sample_keys(tail_count, device=CPU)
            )
            return tensor

        row_keys, vectors = sample_rows(dtype=torch.int32), list(torch.randn(3, width))
        if operator == "attention":
            results = []
            for max_seqlen in (128, 256):  # which use different backward kernels
                cu_seqlens = torch.tensor([row_count - tail_count, row_count], dtype=torch.int32)
                layout = VarlenLayout(cu_seqlens, *[None] * 4)
                metadata = AttentionMetadata(layout, layout, max_seqlen)
                dropout_state = DropoutState(0.1, row_keys, sample_keys(4, max_seqlen, device=CPU))
                projections = sample_rows(3, 4, 64).requires_grad_()
                output = get_backend(operator, "triton")([projections], metadata, dropout_state)
                results += [output, *torch.autograd.grad(output, projections, sample_rows(4, 64))]
        elif operator == "layer_norm":
            keys, fp32_rows = [row_keys, sample_keys(width, device=CPU)], sample_rows(width, dtype=torch.float32)
            results = layer_norm._layer_norm(fp32_rows, sample_rows(width), vectors, keys, 1e-12, 0.1, "triton")
            with mock.patch.object(layer_norm, "count_persistent_programs", lambda _: row_count // 4):
                saved = [vectors[1], *keys, *results[2:]]
                gradients = layer_norm._compute_input_gradients(fp32_rows, sample_rows(width), saved, 0.1, "triton")
                results += gradients[:2]
        else:
            weight, tiles = torch.randn(width, width).half() / 16, TILES[operator]["triton"]
            inputs, activations, derivatives, d_preactivations = (sample_rows(width) for _ in range(4))
            column_sums = torch.empty(row_count // 128, width)
            tensors = inputs, weight, vectors[0], activations, derivatives
            feed_forward._launch_persistent(feed_forward._gelu_linear_forward, tiles["forward"], width, *tensors)
            tensors = inputs, weight, derivatives, d_preactivations, column_sums
            feed_forward._launch_persistent(feed_forward._gelu_linear_backward, tiles["backward"], width, *tensors)
            results = activations, derivatives, d_preactivations
        return [result[-tail_count:].detach().clone() for result in results]

    module = {"attention": attention, "feed_forward": feed_forward, "layer_norm": layer_norm}[operator]
    with mock.patch.object(module, "launch_kernel", launch_last_programs):
        actual = run_forward_and_backward(2**31 // width + tail_count)
        torch.testing.assert_close(actual, run_forward_and_backward(tail_count), rtol=0, atol=0)


@pytest.mark.xdist_group("address space")
@pytest.mark.parametrize("operator", TILES)
def test_offsets_do_not_overflow_int32(operator):
    run_interpreted(check_last_rows_of_huge_tensors, operator)


def install_fake_driver(capability, monkeypatch):
    """Make Triton compile for a GPU of compute `capability`."""

    class FakeDriver:
        get_current_device = get_current_stream = staticmethod(lambda *_: capability)
        get_current_target = staticmethod(lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32))

    monkeypatch.setattr(triton.runtime.driver, "_active", FakeDriver)


@pytest.mark.parametrize("capability", MAX_SHARED_MEMORY_BYTES)
def test_every_tile_set_compiles_within_shared_memory(capability, monkeypatch):
    def compile_without_launch(kernel, *arguments, warmup, run_kernel=triton.JITFunction.run, **options):
        compiled = run_kernel(kernel, *arguments, warmup=True, **options)
        shared_bytes[compiled.hash] = compiled.metadata.shared

    shared_bytes = {}
    install_fake_driver(capability, monkeypatch)
    monkeypatch.setattr(triton.JITFunction, "run", compile_without_launch)
    model = build_small_model(0.1, 0.1, layers=1, **LARGE_SIZES)
    for operator, tile_sets in TILES.items():
        for name in tile_sets:
            for lengths in ([9], [129]):
                packed_model = build_packed_model(model, torch.bfloat16, KernelConfig(**{operator: name}))
                compute_packed_gradients(packed_model, build_random_examples(lengths))
    kernel_count = sum(len(kernels) for tile_sets in TILES.values() for kernels in tile_sets.values())
    # Each attention tile set compiles its forward kernel twice, once for each length.
    assert len(shared_bytes) == kernel_count + len(TILES["attention"])
    assert max(shared_bytes.values()) <= MAX_SHARED_MEMORY_BYTES[capability]


def test_compiled_graphs_launch_kernels_directly_and_identify_mutated_buffers(monkeypatch):
    install_fake_driver(90, monkeypatch)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *arguments, **options: None)
    graphs = trace_on_meta_device(TRITON_KERNELS, monkeypatch)
    launches = [node for graph in graphs for node in graph.graph.nodes if "triton_kernel_wrapper" in str(node.target)]
    assert len(graphs) == 8 and len(launches) == 16 and not any("ops.bertjob" in graph.code for graph in graphs)
    assert {name for node in launches for name in node.kwargs["tensors_to_clone"]} == {
        *("output", "logsumexp", "d_projections", "d_key_values"),
        *("activations", "derivatives", "d_preactivations", "column_sums"),
        *("rounded_output", "normalized", "rstd", "d_residual", "d_branch"),
    }
    assert all(
        "derivatives" not in node.kwargs["tensors_to_clone"] for node in launches if "d_output" in node.kwargs["kwargs"]
    )
