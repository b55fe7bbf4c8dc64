"""`bertjob finetune`: measures a model's accuracy on a text classification task, with stock transformers classes."""

import logging
import random
import statistics
from collections import Counter
from itertools import batched, chain
from typing import Any

import torch
from transformers import PreTrainedModel, get_linear_schedule_with_warmup
from transformers.modeling_outputs import SequenceClassifierOutput

from bertjob.allocator import disable_heap_trimming
from bertjob.config.options import build_options
from bertjob.data.tokenizer import load_tokenizer
from bertjob.distributed.process_group import create_single_process_context
from bertjob.errors import InputError
from bertjob.logging_utils import track_progress
from bertjob.model.loading import get_model_family, load_pretrained
from bertjob.tools.input_data import LabeledRow, normalize_text
from bertjob.training import autotune

logger = logging.getLogger(__name__)
MAX_SEQ_LENGTH = 128
MAX_GRAD_NORM = 1.0
BATCHES_PER_SORT_GROUP = 20
# The same for every model, whatever dropout it was pretrained with.
DROPOUT_CONFIG = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}

type Example = dict[str, Any]  # `input_ids` and `labels`, as the classifier takes them


def separate_rows(
    rows: list[LabeledRow], test_rows: list[LabeledRow] | None
) -> tuple[list[LabeledRow], list[LabeledRow]]:
    """Return training rows and test rows that have no text in common, in any case or spacing.

    If `test_rows` is None, a fixed random tenth of the distinct texts in `rows` is held out, each with all its copies.
    Otherwise `test_rows` stay complete, so that the accuracy is comparable, and their copies in `rows` are dropped.
    """
    if test_rows is not None:
        test_texts = {normalize_text(text) for text, _ in test_rows}
        training_rows = [row for row in rows if normalize_text(row[0]) not in test_texts]
        if not training_rows:
            raise InputError("Every text of --train is also in --test. Omit --test to hold out a tenth of --train")
        return training_rows, test_rows
    rows_by_text: dict[str, list[LabeledRow]] = {}
    for row in rows:
        rows_by_text.setdefault(normalize_text(row[0]), []).append(row)
    groups = random.Random(0).sample(list(rows_by_text.values()), len(rows_by_text))
    test_group_count = len(groups) // 10 + 1
    return list(chain(*groups[test_group_count:])), list(chain(*groups[:test_group_count]))


class FineTuner:
    """Trains and tests classifiers on the hub model or directory `model_name`.

    With `from_scratch`, it uses only that model's architecture and tokenizer.
    """

    def __init__(
        self,
        model_name: str,
        epoch_count: int,
        learning_rate: float,
        batch_size: int,
        from_scratch: bool,
        device_type: str,
    ) -> None:
        self._epoch_count = epoch_count
        self._learning_rate = learning_rate
        self._batch_size = batch_size
        self._from_scratch = from_scratch
        self._device = create_single_process_context(build_options(device=device_type)).device
        self._pretrained_model = load_pretrained(model_name).model
        self._tokenizer = load_tokenizer(model_name).transformers_tokenizer
        self._uses_bf16 = autotune.choose_fastest_precision(self._device) == "bf16"
        disable_heap_trimming()

    def train_and_evaluate(
        self, rows: list[LabeledRow], test_rows: list[LabeledRow] | None, seed_count: int
    ) -> dict[str, Any]:
        """Train `seed_count` classifiers and test them, and return the `--json` output.

        `separate_rows` derives the training and test rows from `rows` and `test_rows`.
        """
        labels = sorted({label for _, label in rows})
        training_rows, separated_test_rows = separate_rows(rows, test_rows)
        dropped_row_count = 0 if test_rows is None else len(rows) - len(training_rows)
        test_rows = separated_test_rows
        if dropped_row_count:
            logger.warning("Dropped %d rows of --train whose text is also in --test", dropped_row_count)
        label_counts = Counter(label for _, label in training_rows)
        if len(label_counts) < 2:
            raise InputError(
                f"--train: the training rows need at least two different labels, but have {list(label_counts)!r:.40}"
            )
        if unseen_labels := {label for _, label in test_rows}.difference(labels):
            raise InputError(f"The label {min(unseen_labels)!r:.40} is in the test rows but not in the training rows")
        logger.info("%d training rows, %d test rows, %d classes", len(training_rows), len(test_rows), len(labels))
        training_examples = self._encode_rows(training_rows, labels)
        test_examples = self._encode_rows(test_rows, labels)
        accuracies = [self._run_seed(training_examples, test_examples, len(labels), seed) for seed in range(seed_count)]
        [(majority_label, _)] = label_counts.most_common(1)
        return {
            "accuracies": accuracies,
            "mean": statistics.mean(accuracies),
            "spread": statistics.stdev(accuracies) if seed_count > 1 else 0.0,
            "majority": statistics.mean(label == majority_label for _, label in test_rows),
            "labels": labels,
            "training_rows": len(training_rows),
            "test_rows": len(test_rows),
            "dropped_rows": dropped_row_count,
        }

    def _encode_rows(self, rows: list[LabeledRow], labels: list[str]) -> list[Example]:
        """Tokenize the text of `rows`, and replace each label by its index in `labels`."""
        max_length = min(MAX_SEQ_LENGTH, self._pretrained_model.config.max_position_embeddings)
        texts = [text for text, _ in rows]
        encodings = self._tokenizer(texts, truncation=True, max_length=max_length, split_special_tokens=True)
        return [
            {"input_ids": input_ids, "labels": labels.index(label)}
            for input_ids, (_, label) in zip(encodings["input_ids"], rows, strict=True)
        ]

    def _run_seed(
        self, training_examples: list[Example], test_examples: list[Example], label_count: int, seed: int
    ) -> float:
        """Train one classifier with `seed`, and log and return its accuracy on `test_examples`."""
        torch.manual_seed(seed)
        model = self._build_classifier(label_count)
        self._train_classifier(model, training_examples, seed)
        accuracy = self._measure_accuracy(model, test_examples)
        logger.info("Seed %d: accuracy %.1f%%", seed, 100 * accuracy)
        return accuracy

    def _build_classifier(self, label_count: int) -> PreTrainedModel:
        config = self._pretrained_model.config
        config.update({"num_labels": label_count} | DROPOUT_CONFIG)
        model = get_model_family(config).classification_class(config)
        if not self._from_scratch:
            model.base_model.load_state_dict(self._pretrained_model.base_model.state_dict())
        return model.to(self._device)

    def _train_classifier(self, model: PreTrainedModel, examples: list[Example], seed: int) -> None:
        """Train `model` on `examples`, in an order that `seed` determines."""
        model.train()
        rng = random.Random(seed)
        epochs = [self._build_batches(rng.sample(examples, len(examples))) for _ in range(self._epoch_count)]
        batches = [batch for epoch in epochs for batch in rng.sample(epoch, len(epoch))]
        optimizer = torch.optim.AdamW(model.parameters(), self._learning_rate, fused=True)
        lr_scheduler = get_linear_schedule_with_warmup(
            optimizer, num_warmup_steps=len(batches) // 10, num_training_steps=len(batches)
        )
        with track_progress(f"Seed {seed}", len(batches)) as advance_progress:
            for batch in batches:
                self._run_forward_pass(model, batch).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
                optimizer.step()
                lr_scheduler.step()
                optimizer.zero_grad()
                advance_progress(1)

    @torch.no_grad()
    def _measure_accuracy(self, model: PreTrainedModel, examples: list[Example]) -> float:
        model.eval()
        correct_count = 0
        for batch in self._build_batches(examples):
            predictions = self._run_forward_pass(model, batch).logits.argmax(1).tolist()
            correct_count += sum(
                prediction == example["labels"] for prediction, example in zip(predictions, batch, strict=True)
            )
        return correct_count / len(examples)

    def _build_batches(self, examples: list[Example]) -> list[list[Example]]:
        """Split `examples` into batches. Groups of batches are sorted by length, which avoids most of the padding."""
        batches: list[list[Example]] = []
        for group in batched(examples, self._batch_size * BATCHES_PER_SORT_GROUP):
            sorted_group = sorted(group, key=lambda example: len(example["input_ids"]))
            batches += map(list, batched(sorted_group, self._batch_size))
        return batches

    def _run_forward_pass(self, model: PreTrainedModel, batch: list[Example]) -> SequenceClassifierOutput:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_bf16):
            return model(**self._tokenizer.pad(batch, return_tensors="pt").to(self._device))
