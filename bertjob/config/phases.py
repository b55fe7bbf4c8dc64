"""Resolved training phases. A job without `phases` has exactly one."""

from dataclasses import dataclass
from itertools import accumulate

from bertjob.config.schema import JobConfig, MaskingStrategy, PhaseConfig

PHASE_KEYS = [key for key in PhaseConfig.model_fields if key != "share"]  # the keys that a phase can override


@dataclass(frozen=True)
class Phase:
    """A range of steps and its settings. Step n, counted from 1, belongs to the phase if `n - 1 in steps`."""

    index: int
    steps: range
    schedule_steps: range  # the span of its learning rate schedule, which may cover several phases
    max_seq_length: int
    masked_lm_prob: float
    masking: MaskingStrategy
    max_predictions_per_seq: int | None
    global_batch_size: int
    micro_batch_size: int | None
    learning_rate: float
    warmup_proportion: float

    @property
    def example_count(self) -> int:
        """The number of examples in the phase, over all ranks."""
        return len(self.steps) * self.global_batch_size

    @property
    def max_token_count(self) -> int:
        """The number of tokens in the phase if every example has `max_seq_length` tokens."""
        return self.example_count * self.max_seq_length


def resolve_phases(job: JobConfig) -> list[Phase]:
    """Return the phases of `job`, with inherited settings applied. In a very short run, a phase may have no steps."""
    configs = job.phases or [PhaseConfig(share=1)]
    total_steps = job.training.total_training_steps
    cumulative_fractions = accumulate(config.share for config in configs[:-1])
    boundaries = [0, *(round(total_steps * fraction) for fraction in cumulative_fractions), total_steps]
    # A phase that sets warmup_proportion restarts the learning rate schedule.
    restarts = [index for index, config in enumerate(configs) if index == 0 or config.warmup_proportion is not None]
    job_settings = {key: value for key, value in (dict(job.data) | dict(job.training)).items() if key in PHASE_KEYS}
    phases = []
    for index, config in enumerate(configs):
        last_restart = max(restart for restart in restarts if restart <= index)
        next_restart = min((restart for restart in restarts if restart > index), default=len(configs))
        settings = job_settings | configs[last_restart].model_dump(include={"warmup_proportion"}, exclude_none=True)
        settings |= config.model_dump(exclude={"share"}, exclude_none=True)
        steps = range(boundaries[index], boundaries[index + 1])
        schedule_steps = range(boundaries[last_restart], boundaries[next_restart])
        phases.append(Phase(index, steps, schedule_steps, **settings))
    return phases
