"""The learning rate schedule: a linear warmup, then a decay, as a pure function of the step."""

import math

from bertjob.config.phases import Phase
from bertjob.config.schema import TrainingConfig


def compute_learning_rate(step: int, phase: Phase, training: TrainingConfig) -> float:
    """Return the learning rate of `step`, counted from 1. It is above 0 for both the first step and the last."""
    schedule_step, total_steps = step - phase.schedule_steps.start, len(phase.schedule_steps)
    warmup_steps = round(phase.warmup_proportion * total_steps)
    if schedule_step <= warmup_steps:
        return phase.learning_rate * schedule_step / warmup_steps
    remaining_steps = total_steps - schedule_step + 1
    remaining_fraction = remaining_steps / (total_steps - warmup_steps)
    match training.schedule:
        case "linear":
            factor = remaining_fraction
        case "cosine":
            factor = (1 - math.cos(math.pi * remaining_fraction)) / 2
        case "hold":
            factor = min(remaining_steps / max(training.decay_proportion * total_steps, 1), 1)
        case "exponential":
            assert training.decay_rate and training.decay_step
            factor = training.decay_rate ** ((schedule_step - warmup_steps) / training.decay_step)
    return phase.learning_rate * factor
