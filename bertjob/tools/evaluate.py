"""`bertjob evaluate`: evaluates any transformers BERT on a job's validation examples, in fp32."""

import logging
from typing import Any

from bertjob.batch import IGNORE_INDEX
from bertjob.config.options import LaunchOptions
from bertjob.config.schema import JobConfig, ModelConfig
from bertjob.data.pipeline import prepare_corpus
from bertjob.data.sampler import sample_validation_examples
from bertjob.data.tokenizer import load_job_tokenizer
from bertjob.distributed.process_group import create_single_process_context
from bertjob.errors import InputError
from bertjob.model.family import MLM_HEAD
from bertjob.model.loading import build_model_config, get_model_family, load_and_resize_pretrained
from bertjob.model.memory import require_memory
from bertjob.runner.builders import map_added_tokens
from bertjob.training.autotune import choose_dtype_and_kernels
from bertjob.training.evaluation import evaluate_model

logger = logging.getLogger(__name__)
MICRO_BATCH_TOKEN_COUNT = 4096


def evaluate_pretrained(job: JobConfig, options: LaunchOptions, model_name: str) -> dict[str, Any]:
    """Return the losses and accuracies of the hub model or directory `model_name` on the validation set of `job`."""
    tokenizer = load_job_tokenizer(job)
    distributed = create_single_process_context(options)
    added_tokens = map_added_tokens(job, model_name, tokenizer)
    # The architecture comes from `model_name` alone, whatever model the job trains.
    pretrained_job = job.model_copy(
        update={"use_pretrain": True, "bert_model_file": model_name, "bert_model_config": ModelConfig(), "phases": []}
    )
    config = build_model_config(pretrained_job, tokenizer.vocab_size, tokenizer.pad_token_id)
    require_memory(get_model_family(config), config, model_name, device=distributed.device)
    model, missing_modules = load_and_resize_pretrained(model_name, config, added_tokens)
    if MLM_HEAD in missing_modules:
        raise InputError(f"{model_name} has no {MLM_HEAD}, so its MLM loss cannot be computed")
    corpus = prepare_corpus(job, tokenizer, options.get_cache_directory(job.name), distributed.thread_count)
    examples = sample_validation_examples(job, corpus)
    if missing_modules and job.data.next_sentence:
        logger.warning("%s has no %s, so the NSP loss is not computed", model_name, " and no ".join(missing_modules))
        examples.next_sentence_labels[:] = IGNORE_INDEX
    micro_batch_size = max(MICRO_BATCH_TOKEN_COUNT // job.data.max_seq_length, 1)
    dtype, kernels = choose_dtype_and_kernels(config, "fp32", distributed)
    packed_model = get_model_family(config).build_packed_model(model.to(distributed.device), kernels, dtype)
    return evaluate_model(packed_model, examples, micro_batch_size, distributed) | {"examples": len(examples)}
