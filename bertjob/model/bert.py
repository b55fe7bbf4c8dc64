"""The BERT family: its packed forward pass, parameter roles, and FLOP and memory estimates.

transformers initializes, loads and saves the parameters; none of its forward code runs. Parameters and the residual
stream stay in fp32, and matmuls run in the compute dtype.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertForPreTraining, BertForSequenceClassification

from bertjob.batch import Array, PackedBatch, round_up
from bertjob.model import initialization
from bertjob.model.attention import AttentionMetadata
from bertjob.model.backends import KernelConfig, compute_source_fingerprint, get_backend
from bertjob.model.encoder_layer import DropoutKeys, LayerParameters, LayerSettings, run_encoder_layer
from bertjob.model.family import MLM_HEAD, ActivationCounts, LossSums, ModelFamily, PackedModel
from bertjob.model.ops import biased_linear, cross_entropy_sum, layer_norm, linear, look_up_tokens, sample_keys
from bertjob.model.parameters import ParameterFuser, ParameterRole
from bertjob.model.sublayers import ResidualStream, create_stream

VOCAB_ALIGNMENT = 64


class BertFamily(ModelFamily):
    """transformers' `model_type` "bert"."""

    config_class = BertConfig
    pretraining_class = BertForPreTraining
    classification_class = BertForSequenceClassification
    shape_keys = (
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
        "max_position_embeddings",
        "type_vocab_size",
    )
    function_keys = ("hidden_act", "layer_norm_eps")
    fixed_keys = ("position_embedding_type", "tie_word_embeddings", "is_decoder", "add_cross_attention")
    optional_modules = {"bert.pooler.": "pooler", "cls.predictions.": MLM_HEAD, "cls.seq_relationship.": "NSP head"}
    position_offset = 0

    def build_packed_model(
        self, model: BertForPreTraining, plain_kernels: KernelConfig, dtype: torch.dtype
    ) -> PackedModel:
        return PackedBertForPreTraining(model, plain_kernels, dtype)

    def freeze_nsp_head(self, model: BertForPreTraining) -> None:
        model.bert.pooler.requires_grad_(False)
        model.cls.seq_relationship.requires_grad_(False)

    def list_untrained_nsp_modules(self, model: BertForPreTraining) -> list[str]:
        # A bias is initialized to zero, and one optimizer step changes it, so this holds for a model of any origin.
        biases = {"pooler": model.bert.pooler.dense.bias, "NSP head": model.cls.seq_relationship.bias}
        return [module for module, bias in biases.items() if not bias.any()]

    def count_parameters(self, config: BertConfig) -> int:
        hidden_size, intermediate_size = config.hidden_size, config.intermediate_size
        dense, norm = hidden_size * (hidden_size + 1), 2 * hidden_size
        embeddings = (config.vocab_size + config.max_position_embeddings + config.type_vocab_size) * hidden_size + norm
        feed_forward = 2 * hidden_size * intermediate_size + intermediate_size + hidden_size
        layer = 4 * dense + feed_forward + 2 * norm
        mlm_head, pooler_and_nsp_head = dense + norm + config.vocab_size, dense + 2 * (hidden_size + 1)
        return embeddings + config.num_hidden_layers * layer + mlm_head + pooler_and_nsp_head

    def initialize_from_corpus(self, model: BertForPreTraining, token_ids: Array) -> None:
        initialization.initialize_from_corpus(model, token_ids)

    def estimate_flops_per_token(self, config: BertConfig, seq_length: int, mask_probability: float) -> float:
        hidden_size = config.hidden_size
        layer_parameter_count = 4 * hidden_size**2 + 2 * hidden_size * config.intermediate_size
        layer_flops = 6 * layer_parameter_count + 12 * hidden_size * seq_length
        head_flops = 6 * mask_probability * hidden_size * (hidden_size + config.vocab_size)
        return config.num_hidden_layers * layer_flops + head_flops

    def estimate_activations_per_token(
        self, config: BertConfig, stored_attention_length: int, mask_probability: float
    ) -> ActivationCounts:
        attention_elements = 2 * config.num_attention_heads * stored_attention_length
        elements_per_layer = 14 * config.hidden_size + 2 * config.intermediate_size + attention_elements
        return ActivationCounts(elements_per_layer, mask_probability * config.vocab_size)


def get_parameter_role(name: str, parameter: Tensor) -> ParameterRole:
    """Return the role of the `parameter` that transformers calls `name`. The MLM decoder is tied to an embedding."""
    if parameter.dim() == 1:
        return ParameterRole.VECTOR
    return ParameterRole.EMBEDDING if name.startswith("bert.embeddings.") else ParameterRole.MATRIX


def _fuse_layer_parameters(layer: Any, fuser: ParameterFuser) -> LayerParameters:
    projections = layer.attention.self.query, layer.attention.self.key, layer.attention.self.value
    vectors = [projection.bias for projection in projections]
    for output in (layer.attention.output, layer.output):
        vectors += [output.dense.bias, output.LayerNorm.weight, output.LayerNorm.bias]
    return LayerParameters(
        qkv_weight=fuser.fuse_parameters([projection.weight for projection in projections]),
        attention_output_weight=layer.attention.output.dense.weight,
        up_weight=layer.intermediate.dense.weight,
        down_weight=layer.output.dense.weight,
        vectors=fuser.fuse_parameters([*vectors, layer.intermediate.dense.bias]),
    )


class MlmHead(NamedTuple):
    """transformers' prediction transform, and the decoder's weight and bias."""

    transform: Any
    weight: Tensor
    bias: Tensor


def embed_tokens(
    norm: nn.LayerNorm, embeddings: tuple[Tensor, Tensor, Tensor], keys: DropoutKeys, settings: LayerSettings
) -> ResidualStream:
    """Return the first layer's input from the token, token type and position `embeddings`."""
    normalized = layer_norm(embeddings[0] + embeddings[1] + embeddings[2], norm.weight, norm.bias, settings.epsilon)
    return create_stream(keys.get_hidden_dropout(0, settings).apply_dropout(normalized), settings.dtype)


def compute_mlm_loss(
    head: MlmHead, hidden_states: Tensor, labels: Tensor, settings: LayerSettings
) -> tuple[Tensor, Tensor]:
    """Return the summed loss and the count of correct predictions, for `hidden_states` [targets, hidden]."""
    dense, norm, dtype = head.transform.dense, head.transform.LayerNorm, settings.dtype
    hidden_states = settings.activation(biased_linear(hidden_states.to(dtype), dense.weight, dense.bias))
    hidden_states = layer_norm(hidden_states, norm.weight, norm.bias, settings.epsilon)
    weight, bias = head.weight.to(dtype), head.bias
    if dtype != torch.float32:  # the cast copies the table anyway, and an aligned one multiplies faster
        padding = round_up(len(bias), VOCAB_ALIGNMENT) - len(bias)  # these tokens have no probability and no gradient
        weight, bias = functional.pad(weight, (0, 0, 0, padding)), functional.pad(bias, (0, padding), value=-torch.inf)
    return cross_entropy_sum(linear(hidden_states.to(dtype), weight), bias, labels)


class PackedBertForPreTraining(PackedModel):
    """The MLM and NSP losses of a `BertForPreTraining`. The last layer computes only [CLS] and masked tokens."""

    def __init__(self, model: BertForPreTraining, plain_kernels: KernelConfig, dtype: torch.dtype) -> None:
        fuser = ParameterFuser(model, get_parameter_role)
        layers = [_fuse_layer_parameters(layer, fuser) for layer in model.bert.encoder.layer]
        super().__init__(model, fuser.list_parameters(), plain_kernels, dtype)
        self._layers = layers
        self._compiled_blocks: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._compiled_lengths: set[int] = set()

    def compile_blocks(self) -> None:
        """Compile the embeddings, the MLM head, the last layer, and one block that all other layers reuse."""
        on_cpu = self.transformers_model.device.type == "cpu"
        torch._dynamo.config.optimize_ddp = False  # gradients already become ready block by block
        torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True  # those in `model` are pure
        torch.compiler.config.cache_key_tag = compute_source_fingerprint()
        # Recomputing casts, activations and dropout saves a third of a layer's memory on a CPU, but slows a GPU.
        torch._functorch.config.ban_recompute_materialized_backward = not on_cpu
        options: dict[str, Any] = {"size_asserts": False}
        if on_cpu:  # where the pattern matcher's addmm first copies the bias into every row of the result
            options |= {"cpp.enable_floating_point_contract_flag": "fast", "pattern_matcher": False}
        self._compiled_blocks = {
            embed_tokens: torch.compile(embed_tokens, options=options),
            # A layer's indices come from `pack_examples` and not from the data, so they need no bounds checks.
            run_encoder_layer: torch.compile(run_encoder_layer, options=options | {"assert_indirect_indexing": False}),
            compute_mlm_loss: torch.compile(compute_mlm_loss, options=options),
        }

    def discard_compiled_blocks(self) -> None:
        self._compiled_blocks = {}

    def forward(self, batch: PackedBatch[Tensor]) -> LossSums:
        bert, heads, settings = self.transformers_model.bert, self.transformers_model.cls, self._get_settings()
        max_seqlen = batch.tokens.token_indices.shape[1]
        # Marking is slow, and has an effect only on a pass that compiles.
        marks_dynamic = max_seqlen not in self._compiled_lengths

        def run_block(block: Callable[..., Any], *arguments: Any) -> Any:
            if not (self._compiled_blocks and self.training):
                return block(*arguments, settings)
            if marks_dynamic:
                _mark_dynamic_dimensions(arguments)
                self._compiled_lengths.add(max_seqlen)
            return self._compiled_blocks[block](*arguments, settings)

        def run_layer(*arguments: Any) -> ResidualStream:
            if self.recompute_activations and self.training:
                return checkpoint(run_block, run_encoder_layer, *arguments, use_reentrant=False)
            return run_block(run_encoder_layer, *arguments)

        # The lookups stay uncompiled, since compiled ones sum their gradients in a nondeterministic order.
        token_embeddings, decoder_weight = look_up_tokens(bert.embeddings.word_embeddings, batch.input_ids)
        embeddings = (
            token_embeddings,
            bert.embeddings.token_type_embeddings(batch.token_type_ids),
            bert.embeddings.position_embeddings(batch.position_ids + BertFamily.position_offset),
        )
        embedding_keys, *layer_keys, last_layer_keys = self._sample_dropout_keys(batch)
        stream = run_block(embed_tokens, bert.embeddings.LayerNorm, embeddings, embedding_keys)
        metadata = AttentionMetadata(batch.tokens, batch.tokens, max_seqlen)
        for parameters, keys in zip(self._layers[:-1], layer_keys, strict=True):
            stream = run_layer(parameters, stream, None, metadata, keys)
        query_states = stream.fp32.index_select(0, batch.token_of_output)
        metadata = metadata._replace(queries=batch.outputs)
        hidden_states = run_layer(self._layers[-1], stream, query_states, metadata, last_layer_keys).fp32

        target_states = hidden_states.index_select(0, batch.output_of_target)
        mlm_head = MlmHead(heads.predictions.transform, decoder_weight, heads.predictions.decoder.bias)
        mlm_sums: tuple[Tensor, Tensor] = run_block(compute_mlm_loss, mlm_head, target_states, batch.labels)
        pooled_states = bert.pooler.dense(hidden_states.index_select(0, batch.output_of_example)).tanh()
        nsp_logits = functional.linear(pooled_states, heads.seq_relationship.weight)
        nsp_sums = cross_entropy_sum(nsp_logits, heads.seq_relationship.bias, batch.next_sentence_labels)
        return LossSums(*mlm_sums, *nsp_sums)

    def _get_settings(self) -> LayerSettings:
        config, kernels = self.transformers_model.config, self.kernels if self.training else self.plain_kernels
        return LayerSettings(
            **{operator: get_backend(operator, name) for operator, name in kernels._asdict().items()},
            activation=self.transformers_model.cls.predictions.transform.transform_act_fn,
            dtype=self.dtype,
            head_count=config.num_attention_heads,
            epsilon=config.layer_norm_eps,
            attention_dropout=config.attention_probs_dropout_prob if self.training else 0.0,
            hidden_dropout=config.hidden_dropout_prob if self.training else 0.0,
        )

    def _sample_dropout_keys(self, batch: PackedBatch[Tensor]) -> list[DropoutKeys]:
        """Return the keys of the embeddings and of each layer, sampled in four calls."""
        config, device = self.transformers_model.config, batch.input_ids.device
        block_count, max_seqlen = len(self._layers) + 1, batch.tokens.token_indices.shape[1]
        rows = sample_keys(block_count - 1, 3, len(batch.input_ids), device=device).unbind()
        last_rows = sample_keys(3, len(batch.token_of_output), device=device)
        features = sample_keys(block_count, 2, config.hidden_size, device=device)
        positions = sample_keys(block_count, config.num_attention_heads, max_seqlen, device=device)
        return list(map(DropoutKeys, [*rows, last_rows], features.unbind(), positions.unbind()))


def _mark_dynamic_dimensions(arguments: tuple[Any, ...]) -> None:
    """Mark the batch-dependent dimensions of `arguments` as dynamic, so that one compilation serves all batches."""
    for leaf in tree_leaves(
        arguments, is_leaf=lambda node: isinstance(node, DropoutKeys | AttentionMetadata | MlmHead)
    ):
        if isinstance(leaf, DropoutKeys):
            torch._dynamo.maybe_mark_dynamic(leaf.rows, 1)
            torch._dynamo.maybe_mark_dynamic(leaf.positions, 1)
        elif isinstance(leaf, AttentionMetadata):
            for tensor in (*leaf.queries, *leaf.keys):
                torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
        elif isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
            torch._dynamo.maybe_mark_dynamic(leaf, 0)
