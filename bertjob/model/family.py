"""The interface between a model family and the rest of bertjob. `bert.py` implements it.

Code outside a family's module uses these two classes and transformers' base classes, never a family's classes.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from bertjob.batch import Array, PackedBatch
from bertjob.model.backends import KernelConfig
from bertjob.model.parameters import FusedParameter

MLM_HEAD = "MLM head"


class LossSums(NamedTuple):
    """Losses and correct predictions, summed rather than averaged so that batches of any size add up."""

    mlm_loss: Tensor
    mlm_correct: Tensor
    nsp_loss: Tensor
    nsp_correct: Tensor


class ActivationCounts(NamedTuple):
    """The activation elements that one token stores for the backward pass."""

    per_layer: float
    mlm_head: float


class PackedModel(nn.Module, ABC):
    """A forward pass over packed batches, on the parameters of `transformers_model`.

    Dropout follows the device's default generator. Evaluation always runs uncompiled on `plain_kernels`: it is too
    short to amortize compilation, and `kernels` are checked only with the training dropout.
    """

    transformers_model: PreTrainedModel

    def __init__(
        self,
        transformers_model: PreTrainedModel,
        fused_parameters: list[FusedParameter],
        plain_kernels: KernelConfig,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.fused_parameters = fused_parameters
        self._parameter_list = nn.ParameterList(fused.parameter for fused in fused_parameters)
        # As a submodule, it would make DDP wait for gradients of the views into the fused parameters.
        object.__setattr__(self, "transformers_model", transformers_model)
        self.plain_kernels = self.kernels = plain_kernels
        self.dtype = dtype
        self.recompute_activations = False

    @abstractmethod
    def forward(self, batch: PackedBatch[Tensor]) -> LossSums:
        """Return the summed losses and correct predictions of `batch`."""

    @abstractmethod
    def compile_blocks(self) -> None:
        """Run later training passes through `torch.compile`."""

    @abstractmethod
    def discard_compiled_blocks(self) -> None:
        """Undo `compile_blocks`."""


class ModelFamily(ABC):
    """The transformers classes, packed forward pass and cost estimates of one `model_type`."""

    config_class: ClassVar[type[PreTrainedConfig]]
    pretraining_class: ClassVar[type[PreTrainedModel]]
    classification_class: ClassVar[type[PreTrainedModel]]
    shape_keys: ClassVar[tuple[str, ...]]  # config keys that determine parameter shapes
    function_keys: ClassVar[tuple[str, ...]]  # other config keys that change what the parameters compute
    fixed_keys: ClassVar[tuple[str, ...]]  # config keys for which only the job schema's default is supported
    optional_modules: ClassVar[dict[str, str]]  # by parameter prefix, the modules that a pretrained model may omit
    position_offset: ClassVar[int]  # the position id of a sequence's first token

    @abstractmethod
    def build_packed_model(
        self, model: PreTrainedModel, plain_kernels: KernelConfig, dtype: torch.dtype
    ) -> PackedModel:
        """Return the packed forward pass of `model`, with matmuls in `dtype`. Do not move `model` afterwards."""

    @abstractmethod
    def freeze_nsp_head(self, model: PreTrainedModel) -> None:
        """Stop training the parameters of `model` that only next-sentence prediction uses."""

    @abstractmethod
    def list_untrained_nsp_modules(self, model: PreTrainedModel) -> list[str]:
        """Return the modules of `model` that only next-sentence prediction uses, and that were never trained."""

    @abstractmethod
    def count_parameters(self, config: PreTrainedConfig) -> int:
        """Return the parameter count of the pretraining model for `config`, in constant time and memory."""

    @abstractmethod
    def initialize_from_corpus(self, model: PreTrainedModel, token_ids: Array) -> None:
        """Apply `training.initialization: informed` to `model`, from the statistics of the text `token_ids`."""

    @abstractmethod
    def estimate_flops_per_token(self, config: PreTrainedConfig, seq_length: int, mask_probability: float) -> float:
        """Return the model FLOPs of a forward and backward pass, with no deduction for work that the pass skips."""

    @abstractmethod
    def estimate_activations_per_token(
        self, config: PreTrainedConfig, stored_attention_length: int, mask_probability: float
    ) -> ActivationCounts:
        """Return the activation counts. `stored_attention_length` is 0 if attention stores no probabilities."""

    def build_empty_model(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Return a pretraining model for `config` whose parameters are allocated but not initialized."""
        with no_init_weights():
            model = self.pretraining_class(config)
        model.tie_weights()
        return model
