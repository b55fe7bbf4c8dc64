"""The parameters that autograd, DDP and the optimizer see.

Their host overhead is per tensor, so a family concatenates the small parameters of each layer. transformers' parameters
become views of the result, and loading, checkpoints and the export keep transformers' names.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor, nn


class ParameterRole(Enum):
    """What a parameter is for, which determines its optimizer and weight decay."""

    EMBEDDING = auto()
    MATRIX = auto()
    VECTOR = auto()  # biases and layer norms


class FusedParameter(NamedTuple):
    """One or more of transformers' parameters that have the same role, concatenated along dimension 0."""

    parameter: nn.Parameter
    lengths: dict[str, int]  # along dimension 0, by transformers' name
    role: ParameterRole

    def split_by_name(self, tensor: Tensor) -> dict[str, Tensor]:
        """Return views of `tensor`, which has the parameter's shape, by transformers' name."""
        return dict(zip(self.lengths, tensor.split(list(self.lengths.values())), strict=True))


class ParameterFuser:
    """Concatenates groups of the parameters of `model`, which must not be moved to another device afterwards."""

    def __init__(self, model: nn.Module, get_role: Callable[[str, Tensor], ParameterRole]) -> None:
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._fused_by_first_member = {
            parameter: FusedParameter(parameter, {name: len(parameter)}, get_role(name, parameter))
            for parameter, name in self._names.items()
        }

    def fuse_parameters(self, members: list[nn.Parameter]) -> nn.Parameter:
        """Return the concatenation of `members`, and turn each member into a view of it."""
        parameter = nn.Parameter(torch.cat([member.detach() for member in members]))
        lengths = {self._names[member]: len(member) for member in members}
        fused = FusedParameter(parameter, lengths, self._fused_by_first_member[members[0]].role)
        for member, view in zip(members, fused.split_by_name(parameter.detach()).values(), strict=True):
            member.data = view
        self._fused_by_first_member[members[0]] = fused
        for member in members[1:]:
            del self._fused_by_first_member[member]
        return parameter

    def list_parameters(self) -> list[FusedParameter]:
        """Return all parameters, concatenated or not, in the model's order."""
        return list(self._fused_by_first_member.values())
