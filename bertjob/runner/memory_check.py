"""Rejects a job whose training state cannot fit on its devices, before data is prepared or a tensor is allocated."""

from transformers import PreTrainedConfig

from bertjob.config.schema import JobConfig
from bertjob.distributed.process_group import DistributedContext
from bertjob.model.loading import get_model_family
from bertjob.model.memory import FP32_BYTES, require_memory

# A parameter, its gradient and two moments. It is a lower bound, so that no job that fits is rejected.
TRAINING_BYTES_PER_PARAMETER = 4 * FP32_BYTES


def require_training_memory(job: JobConfig, config: PreTrainedConfig, distributed: DistributedContext) -> None:
    """Raise `InputError` if this rank of `distributed` cannot hold the training state of `job`'s model `config`."""
    family, pretrained_name = get_model_family(config), job.bert_model_file if job.use_pretrain else None
    process_count = len(distributed.local_ranks) if distributed.device.type == "cpu" else 1
    require_memory(family, config, pretrained_name, TRAINING_BYTES_PER_PARAMETER, distributed.device, process_count)
