"""transformers' forward pass as the reference for the packed one, with small models and examples to compare them on."""

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForPreTraining

from bertjob.batch import IGNORE_INDEX, Examples, compute_cpu_shape, compute_gpu_shape, pack_examples
from bertjob.model.backends import KernelConfig
from bertjob.model.bert import PackedBertForPreTraining
from bertjob.model.transfer import move_to_device

VOCAB_SIZE = 101
FP16_LOSS_SCALE = 1024
PLAIN_KERNELS = KernelConfig()
TRITON_KERNELS = KernelConfig("triton", "triton", "triton")


def build_padded_inputs(records):
    """Return the keyword arguments of `BertForPreTraining` for the example `records`."""

    def pad_rows(rows, padding_value):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=padding_value)

    inputs = {name: pad_rows([record[name] for record in records], 0) for name in ("input_ids", "token_type_ids")}
    inputs["labels"] = pad_rows([record["labels"] for record in records], IGNORE_INDEX)
    inputs["attention_mask"] = pad_rows([[1] * len(record["labels"]) for record in records], 0)
    return inputs | {"next_sentence_label": torch.tensor([record["next_sentence_label"] for record in records])}


def build_random_examples(lengths, seed=0):
    """Return random examples of `lengths` from `seed`. Position 1 and a fifth of the later tokens are targets."""
    generator, lengths = np.random.default_rng(seed), np.array(lengths)
    input_ids = generator.integers(0, VOCAB_SIZE, (len(lengths), lengths.max()))
    positions = np.arange(lengths.max())
    is_selected = (generator.random(input_ids.shape) < 0.2) | (positions == 1)
    is_target = is_selected & (positions > 0) & (positions < lengths[:, None])
    labels = np.where(is_target, (input_ids + 1) % VOCAB_SIZE, IGNORE_INDEX)
    return Examples(input_ids, labels, lengths, lengths // 2, generator.integers(0, 2, len(lengths)))


def build_small_model(hidden_dropout=0.0, attention_dropout=0.0, layers=3, **sizes):
    """Return a seeded `BertForPreTraining` of depth `layers`. The config keys in `sizes` override the defaults."""
    torch.manual_seed(0)
    default_sizes = dict(hidden_size=64, num_attention_heads=2, intermediate_size=96, vocab_size=VOCAB_SIZE)
    config = BertConfig(
        **default_sizes | sizes,
        num_hidden_layers=layers,
        hidden_dropout_prob=hidden_dropout,
        attention_probs_dropout_prob=attention_dropout,
    )
    model = BertForPreTraining(config)
    for parameter in model.parameters():  # a special value, such as a zero bias, could hide an error
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def build_packed_model(model, dtype=torch.float32, kernels=PLAIN_KERNELS):
    """Return the packed forward pass of `model` in training mode, with `kernels` and matmuls in `dtype`."""
    return PackedBertForPreTraining(model.train(), kernels, dtype)


def compute_reference_gradients(model, examples):
    """Return the loss of transformers' `model` on `examples`, and its gradients by parameter name."""
    inputs = build_padded_inputs([examples.to_record(index) for index in range(len(examples))])
    loss = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}).loss
    names, parameters = zip(*model.named_parameters(), strict=True)
    return loss.item(), dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def compute_packed_gradients(packed_model, examples, shape=None):
    """Return the loss of `packed_model` on `examples` padded to `shape`, and its gradients by parameter name."""
    padding_policy = compute_cpu_shape if packed_model.kernels.attention == "padded" else compute_gpu_shape
    batch = pack_examples(examples, shape or padding_policy(examples))
    loss_sums = packed_model(move_to_device(batch, packed_model.transformers_model.device))
    loss = loss_sums.mlm_loss / (examples.labels != IGNORE_INDEX).sum() + loss_sums.nsp_loss / len(examples)
    # As in training, fp16 needs a loss scale: without it, the gradients of a large batch underflow.
    loss_scale = FP16_LOSS_SCALE if packed_model.dtype == torch.float16 else 1
    packed_model.zero_grad()
    (loss * loss_scale).backward()
    gradients = {}
    for fused in packed_model.fused_parameters:
        gradients |= fused.split_by_name(fused.parameter.grad / loss_scale)
    return loss.item(), gradients


def assert_same_gradients(actual, expected, tolerance):
    """Assert that `actual` matches `expected`, each a loss and its gradients, within the relative `tolerance`."""
    actual_loss, actual_gradients = actual
    expected_loss, expected_gradients = expected
    assert abs(actual_loss - expected_loss) < tolerance * expected_loss
    # The key projection's bias has a true gradient of 0, so the bound needs an absolute term.
    max_norm = max(gradient.norm() for gradient in expected_gradients.values())
    for name, gradient in expected_gradients.items():
        assert (actual_gradients[name] - gradient).norm() <= tolerance * (gradient.norm() + 0.01 * max_norm), name


def assert_kernels_equal_the_plain_path(model, examples, kernels, dtype, tolerance, compiled=False):
    """Assert that `kernels` in `dtype` match the fp32 plain path within `tolerance`, with the same dropout masks."""
    fast_model, plain_model = build_packed_model(model, dtype, kernels), build_packed_model(model)
    if compiled:
        fast_model.compile_blocks()
    results = []
    for packed_model in (fast_model, plain_model):
        torch.manual_seed(0)
        results.append(compute_packed_gradients(packed_model, examples, compute_gpu_shape(examples)))
    assert_same_gradients(*results, tolerance)


def trace_on_meta_device(kernels, monkeypatch):
    """Return the FX graphs of two training passes with `kernels`.

    The meta device takes the GPU's branches, and has no values to read.
    """
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    torch.compiler.reset()
    backend, compile_block = aot_autograd(fw_compiler=record_graph), torch.compile
    monkeypatch.setattr(torch, "compile", lambda block, options: compile_block(block, backend=backend, fullgraph=True))
    model = build_small_model(0.1, 0.1, layers=4).to("meta")
    model.tie_weights()
    packed_model = build_packed_model(model, torch.bfloat16, kernels)
    packed_model.compile_blocks()
    for examples in map(build_random_examples, ([37, 5, 64, 18], [100] * 9)):
        batch = move_to_device(pack_examples(examples, compute_gpu_shape(examples)), model.device)
        packed_model(batch).mlm_loss.backward()
    return graphs
