"""Validation, and the losses and accuracies computed from sums over batches, steps and ranks."""

import math

import torch
from torch import Tensor

from bertjob.batch import IGNORE_INDEX, Examples, PackedBatch
from bertjob.distributed.process_group import DistributedContext
from bertjob.model.family import LossSums, PackedModel
from bertjob.model.transfer import move_to_device
from bertjob.training.dataloader import build_local_batch, get_rank_range

# Checkpoints store the sums in this order.
METRIC_SUM_NAMES = [*LossSums._fields, "target_count", "pair_count"]
type LossMetrics = dict[str, float | None]


def stack_metric_sums(loss_sums: LossSums, batch: PackedBatch[Tensor]) -> Tensor:
    """Return `loss_sums` and the label counts of `batch` as one float64 tensor, ordered as `METRIC_SUM_NAMES`."""
    counts = [(labels != IGNORE_INDEX).sum() for labels in (batch.labels, batch.next_sentence_labels)]
    return torch.stack([*loss_sums, *counts]).detach().double()


def compute_metrics(metric_sums: list[float], next_sentence: bool) -> LossMetrics:
    """Return the mean losses and accuracies of `metric_sums`, with those of NSP if `next_sentence` is true."""
    mlm_loss, mlm_correct, nsp_loss, nsp_correct, target_count, pair_count = metric_sums
    target_count, pair_count = target_count or math.nan, pair_count or math.nan
    metrics = {"mlm_loss": mlm_loss / target_count, "mlm_accuracy": mlm_correct / target_count}
    if next_sentence:
        metrics |= {"nsp_loss": nsp_loss / pair_count, "nsp_accuracy": nsp_correct / pair_count}
    metrics = {"loss": metrics["mlm_loss"] + metrics.get("nsp_loss", 0)} | metrics
    return {name: replace_nonfinite(value) for name, value in metrics.items()}


def replace_nonfinite(value: float) -> float | None:
    """Return `value`, or None if it is infinite or NaN, which JSON cannot represent."""
    return value if math.isfinite(value) else None


@torch.no_grad()
def sum_validation_losses(
    model: PackedModel, examples: Examples, micro_batch_size: int, distributed: DistributedContext
) -> Tensor:
    """Return the metric sums of `examples` without dropout, on this rank alone."""
    metric_sums = torch.zeros(len(METRIC_SUM_NAMES), dtype=torch.float64, device=distributed.device)
    model.eval()
    try:
        for host_batch in build_local_batch(examples, micro_batch_size, distributed).micro_batches:
            batch = move_to_device(host_batch, distributed.device)
            metric_sums += stack_metric_sums(model(batch), batch)
    finally:
        model.train()
    return metric_sums


def evaluate_model(
    model: PackedModel, examples: Examples, micro_batch_size: int, distributed: DistributedContext
) -> LossMetrics:
    """Return the losses and accuracies of `model` on `examples`, which all ranks divide among themselves."""
    indices = get_rank_range(len(examples), distributed)
    local_sums = sum_validation_losses(model, examples[indices.start : indices.stop], micro_batch_size, distributed)
    next_sentence = bool(examples.next_sentence_labels[0] != IGNORE_INDEX)
    return compute_metrics(distributed.all_reduce_sum(local_sums).tolist(), next_sentence)
