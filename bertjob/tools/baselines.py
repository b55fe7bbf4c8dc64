"""The benchmark's baselines: a pretraining step written with stock transformers.

stock   `BertForPreTraining` in fp32
tuned   the same, compiled and under autocast
expert  tuned, with the MLM head applied only to the masked positions

All use SDPA, gradient clipping and fused AdamW, on one padded batch that is already on the device. `python -m` on this
module takes the arguments of `build_step` as a JSON object, and prints the step times in seconds as a JSON array.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForPreTraining

from bertjob.batch import IGNORE_INDEX

WARMUP_STEPS, TIMED_STEPS = 2, 5
MASK_PROBABILITY = 0.15
MAX_GRAD_NORM = 1.0


def build_step(
    baseline: str, config: dict[str, Any], seq_length: int, batch_size: int, use_bf16: bool
) -> Callable[[], float]:
    """Return a function that runs one training step of `baseline` and returns its time in seconds.

    `config` holds the `BertConfig` arguments, the input has `batch_size` sequences of `seq_length` tokens, and
    `use_bf16` enables bf16 autocast for every baseline except `stock`.
    """
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = BertForPreTraining(BertConfig(**config)).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    input_ids = torch.randint(1, config["vocab_size"], (batch_size, seq_length), device=device)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[-1, -seq_length // 4 :] = 0  # real batches have some padding, so attention must apply its mask
    row_indices = torch.arange(batch_size, device=device)[:, None]
    masked_positions = torch.rand(input_ids.shape, device=device).argsort(1)[:, : round(MASK_PROBABILITY * seq_length)]
    mlm_labels = torch.full_like(input_ids, IGNORE_INDEX)
    mlm_labels[row_indices, masked_positions] = input_ids[row_indices, masked_positions]
    nsp_labels = row_indices[:, 0] % 2

    def compute_loss() -> Tensor:
        if baseline != "expert":
            return model(input_ids, attention_mask, labels=mlm_labels, next_sentence_label=nsp_labels).loss
        encoder_output = model.bert(input_ids, attention_mask)
        masked_states = encoder_output.last_hidden_state.take_along_dim(masked_positions[:, :, None], 1)
        mlm_logits, nsp_logits = model.cls(masked_states.flatten(0, 1), encoder_output.pooler_output)
        target_ids = input_ids[row_indices, masked_positions].flatten()
        return cross_entropy(mlm_logits, target_ids) + cross_entropy(nsp_logits, nsp_labels)

    loss_function = compute_loss if baseline == "stock" else torch.compile(compute_loss)

    def time_step() -> float:
        start_time = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bf16 and baseline != "stock"):
            loss = loss_function()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # synchronizes with the GPU
        return time.perf_counter() - start_time

    return time_step


if __name__ == "__main__":
    step_function = build_step(**json.loads(sys.argv[1]))
    step_seconds = [step_function() for _ in range(WARMUP_STEPS + TIMED_STEPS)]
    print(json.dumps(step_seconds[WARMUP_STEPS:]))
