"""AdamW and LAMB by parameter role, with loss scaling, gradient clipping and skipping of non-finite steps.

Everything runs as a few multi-tensor operations, and nothing synchronizes with the device.
"""

from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from bertjob.config.schema import TrainingConfig
from bertjob.model.family import PackedModel
from bertjob.model.parameters import FusedParameter, ParameterRole

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 1000  # consecutive finite steps
GROWTH_TRACKER_KEY = "calm_steps"  # as checkpoints store it


class ParameterGroup(Protocol):
    """An update rule, and its state for some parameters."""

    def step(self, learning_rate: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        """Update the parameters from their gradients divided by `grad_scale`. If `found_inf` is 1, change nothing.

        Unscaling, clipping and skipping depend on these two tensors, which most of `torch.optim` would ignore.
        """

    def state_dict(self) -> dict[str, Tensor]:
        """Return views of the live state, keyed as `KIND/NAME` with transformers' parameter name."""


class AdamWGroup:
    """AdamW. It calls the kernel of `torch.optim.AdamW(fused=True)`, since that class costs milliseconds of Python."""

    def __init__(self, members: list[FusedParameter], training: TrainingConfig, weight_decay: float) -> None:
        self._members, self._training, self._weight_decay = members, training, weight_decay
        self._parameters: list[Tensor] = [member.parameter for member in members]
        self._exp_avgs = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._exp_avg_sqs = [torch.zeros_like(parameter) for parameter in self._parameters]
        # Checkpoints have a step count for each of transformers' parameters. A fused one uses its first member's.
        *first_indices, name_count = accumulate((len(member.lengths) for member in members), initial=0)
        self._all_steps = self._parameters[0].new_zeros(name_count)
        self._steps = [self._all_steps[index] for index in first_indices]

    def state_dict(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        steps = iter(self._all_steps)
        for member, exp_avg, exp_avg_sq in zip(self._members, self._exp_avgs, self._exp_avg_sqs, strict=True):
            state |= {f"step/{name}": next(steps) for name in member.lengths}
            for kind, moment in (("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq)):
                state |= {f"{kind}/{name}": view for name, view in member.split_by_name(moment).items()}
        return state

    def step(self, learning_rate: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        self._run_adamw(self._parameters, learning_rate, self._weight_decay, grad_scale, found_inf)

    def _run_adamw(
        self, targets: list[Tensor], learning_rate: float, weight_decay: float, grad_scale: Tensor, found_inf: Tensor
    ) -> None:
        """Update the moments from the parameters' gradients, and apply AdamW's step to `targets`."""
        self._all_steps += 1 - found_inf
        torch._fused_adamw_(
            targets,
            [parameter.grad for parameter in self._parameters],  # type: ignore[misc]
            self._exp_avgs,
            self._exp_avg_sqs,
            [],
            self._steps,
            lr=learning_rate,
            beta1=self._training.betas[0],
            beta2=self._training.betas[1],
            weight_decay=weight_decay,
            eps=self._training.epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=grad_scale,
            found_inf=found_inf,
        )


class LambGroup(AdamWGroup):
    """LAMB (You et al., 2020): AdamW's update, rescaled for each of transformers' matrices to that matrix's norm."""

    def __init__(self, members: list[FusedParameter], training: TrainingConfig, weight_decay: float) -> None:
        super().__init__(members, training, weight_decay)
        self._updates = [torch.empty_like(parameter) for parameter in self._parameters]
        self._parameter_views = self._split_tensors([parameter.detach() for parameter in self._parameters])
        self._update_views = self._split_tensors(self._updates)

    def _split_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        pairs = zip(self._members, tensors, strict=True)
        return [view for member, tensor in pairs for view in member.split_by_name(tensor).values()]

    def step(self, learning_rate: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        # At a learning rate of 1 and this decay, AdamW turns a copy of w into -(Adam's direction + weight_decay * w).
        torch._foreach_copy_(self._updates, self._parameters)
        self._run_adamw(self._updates, 1.0, 1 + self._weight_decay, grad_scale, found_inf)
        norms = torch.stack(torch._foreach_norm(self._parameter_views + self._update_views))
        parameter_norms, update_norms = norms.chunk(2)
        trust_ratios = torch.where((parameter_norms > 0) & (update_norms > 0), parameter_norms / update_norms, 1)
        step_sizes = trust_ratios * (learning_rate * (1 - found_inf))
        torch._foreach_addcmul_(self._parameter_views, self._update_views, step_sizes.unbind())


def build_parameter_group(
    role: ParameterRole, members: list[FusedParameter], training: TrainingConfig
) -> ParameterGroup:
    """Return the update rule for `members`, which have `role`."""
    if role is ParameterRole.VECTOR:  # as in the original BERT, neither decayed nor rescaled by LAMB
        return AdamWGroup(members, training, weight_decay=0.0)
    group_class = {"adamw": AdamWGroup, "lamb": LambGroup}[training.optimizer]
    return group_class(members, training, training.weight_decay)


class MixedPrecisionOptimizer:
    """Applies loss scaling, gradient clipping and the skipping of non-finite steps to any parameter groups."""

    def __init__(
        self,
        parameters: list[Tensor],
        groups: list[ParameterGroup],
        training: TrainingConfig,
        dtype: torch.dtype,
        world_size: int,
    ) -> None:
        self._parameters, self._groups = parameters, groups
        self._max_grad_norm = training.max_grad_norm or torch.inf
        create_scalar, is_fp16 = parameters[0].new_tensor, dtype == torch.float16
        self._scale_multiplier = world_size if is_fp16 else 1
        self._is_scale_dynamic = is_fp16 and training.loss_scale is None
        self._static_scale = create_scalar((training.loss_scale or 1.0) if is_fp16 else 1.0)
        self._dynamic_scale, self._growth_tracker = create_scalar(INITIAL_LOSS_SCALE), create_scalar(0.0)
        self.skipped_steps = create_scalar(0.0)
        self.consecutive_failures = create_scalar(0.0)  # skipped steps that a lower loss scale cannot recover

    @property
    def loss_scale(self) -> Tensor:
        """The factor on each rank's mean loss; 1 except in fp16."""
        return self._dynamic_scale if self._is_scale_dynamic else self._static_scale

    @property
    def gradient_scale(self) -> Tensor:
        """The factor on the gradient of the global batch, which in fp16 is a sum of the ranks' scaled means."""
        return self.loss_scale * self._scale_multiplier

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live state under its checkpoint keys. A resume copies into these tensors."""
        state = {key: tensor for group in self._groups for key, tensor in group.state_dict().items()}
        scaler_state = {"loss_scale": self._dynamic_scale, GROWTH_TRACKER_KEY: self._growth_tracker}
        return state | scaler_state | {"skipped": self.skipped_steps}

    @torch.no_grad()
    def step(self, learning_rate: float) -> Tensor:
        """Update the parameters, clear their gradients, and return the gradient norm before clipping.

        If that norm is not finite, no parameter or moment changes.
        """
        norms = torch._foreach_norm([parameter.grad for parameter in self._parameters])  # type: ignore[misc]
        scale = self.gradient_scale
        grad_norm = torch.stack(norms).norm() / scale
        found_inf = ~grad_norm.isfinite()
        # Each group divides by this as it reads a gradient, so clipping needs no pass over the gradients.
        grad_scale = scale * torch.where(found_inf, 1, grad_norm / self._max_grad_norm).clamp(min=1)
        for group in self._groups:
            group.step(learning_rate, grad_scale, found_inf.float())
        for parameter in self._parameters:
            parameter.grad = None
        self.skipped_steps += found_inf
        is_unrecoverable = found_inf & (self.loss_scale <= 1) if self._is_scale_dynamic else found_inf
        self.consecutive_failures.add_(1).mul_(is_unrecoverable)
        if self._is_scale_dynamic:
            self._update_loss_scale(found_inf)
        return grad_norm

    def _update_loss_scale(self, found_inf: Tensor) -> None:
        """Halve the scale if `found_inf`, and double it after `LOSS_SCALE_GROWTH_INTERVAL` finite steps."""
        should_grow = self._growth_tracker.add_(1).mul_(~found_inf) >= LOSS_SCALE_GROWTH_INTERVAL
        self._growth_tracker.mul_(~should_grow)
        self._dynamic_scale.mul_(torch.where(found_inf, 0.5, 1 + should_grow.float())).clamp_(min=1)


def build_optimizer(model: PackedModel, training: TrainingConfig, world_size: int = 1) -> MixedPrecisionOptimizer:
    """Return the optimizer that `training` configures, with one group for each role of the trainable parameters."""
    trainable = [fused for fused in model.fused_parameters if fused.parameter.requires_grad]
    members_by_role = {role: [fused for fused in trainable if fused.role is role] for role in ParameterRole}
    groups = [build_parameter_group(role, members, training) for role, members in members_by_role.items() if members]
    return MixedPrecisionOptimizer([fused.parameter for fused in trainable], groups, training, model.dtype, world_size)
