"""The training loop: parity with a reference loop, skipped steps, divergence and the checkpoint interval."""

import pytest
import torch
from reference_model import build_padded_inputs
from support import FP32_NO_DROPOUT, read_last_step, read_metrics, run_cli
from training_runs import RUN_PATH, build_adaptation_settings, list_checkpoint_steps, pretrain_until_step
from transformers import BertForPreTraining

from bertjob.training.engine import TrainingEngine


def build_reference_optimizer(model):
    """Return torch's AdamW for `model`, without weight decay on biases and layer norms."""
    decayed, undecayed = [], []
    for name, parameter in model.named_parameters():
        (undecayed if "bias" in name or "LayerNorm" in name else decayed).append(parameter)
    return torch.optim.AdamW([{"params": decayed}, {"params": undecayed, "weight_decay": 0}], eps=1e-6)


def inject_nan_gradients(monkeypatch, steps):
    """Set one gradient element to NaN in each of `steps`."""
    forward_backward = TrainingEngine.forward_backward

    def forward_backward_with_nan(engine, local_batch, global_target_count, global_example_count, step):
        metric_sums = forward_backward(engine, local_batch, global_target_count, global_example_count, step)
        if step in steps:
            next(engine.model.parameters()).grad[0, 0] = torch.nan
        return metric_sums

    monkeypatch.setattr(TrainingEngine, "forward_backward", forward_backward_with_nan)


def test_training_matches_a_reference_loop_on_transformers(write_job_file, reference_run):
    step_count, batch_size = 8, 7
    job_file = write_job_file(
        build_adaptation_settings(reference_run / "model"),
        {"training.precision": "fp32", "training.micro_batch_size": 3},
    )
    run_cli("pretrain", job_file)
    examples = run_cli("inspect", job_file, "--examples", step_count * batch_size, "--json").parse_json_lines()
    model = BertForPreTraining.from_pretrained(reference_run / "model")
    optimizer = build_reference_optimizer(model)
    for step, record in enumerate(read_metrics(RUN_PATH, "train"), 1):
        consumed_examples = examples[: step * batch_size]
        loss = model(**build_padded_inputs(consumed_examples[-batch_size:])).loss
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), grad_norm.item()), rel=1e-4)
        assert record["tokens"] == sum(len(example["labels"]) for example in consumed_examples)
        for group in optimizer.param_groups:
            group["lr"] = record["lr"]
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(BertForPreTraining.from_pretrained(RUN_PATH / "model").state_dict(), model.state_dict())


def test_checkpoint_minutes_triggers_checkpoints(write_job_file):
    pretrain_until_step(write_job_file({"training.checkpoint_minutes": 1e-9, "training.keep_checkpoints": 9}), 3)
    assert list_checkpoint_steps() == [1, 2, 3]


def test_nonfinite_step_is_skipped_and_counted_and_consumes_its_examples(write_job_file, reference_run, monkeypatch):
    inject_nan_gradients(monkeypatch, {2, 4})
    run_cli("pretrain", write_job_file(FP32_NO_DROPOUT))
    records, reference_records = read_metrics(RUN_PATH, "train"), read_metrics(reference_run, "train")
    assert [record["skipped_steps"] for record in records] == [0, 1, 1, 2, 2, 2, 2, 2]
    assert records[1]["grad_norm"] is None
    assert [record["tokens"] for record in records] == [record["tokens"] for record in reference_records]
    assert list_checkpoint_steps() == [5, 8]  # step 4 was skipped, which postpones its checkpoint
    assert records[-1]["loss"] < records[0]["loss"]


# After 5 finite steps, fp16 first halves its loss scale 16 times, from 2**16 to 1.
@pytest.mark.parametrize(("precision", "expected_last_step"), [("fp32", 5 + 10), ("fp16", 5 + 16 + 10)])
def test_ten_consecutive_nonfinite_gradients_abort_training(write_job_file, monkeypatch, precision, expected_last_step):
    inject_nan_gradients(monkeypatch, range(6, 100))
    job_file = write_job_file(
        {"training.total_training_steps": 99, "training.precision": precision, "training.validation_steps": 99}
    )
    assert "--from-checkpoint" in run_cli("pretrain", job_file, "--device=cpu", status=1).stderr
    assert read_last_step(RUN_PATH) == expected_last_step
    assert not (RUN_PATH / "model").exists()
    if precision != "fp16":
        assert list_checkpoint_steps() == [4]
    assert "diverged" in run_cli("status", RUN_PATH).stdout


def test_diverged_model_is_not_exported(write_job_file):
    assert "diverged" in run_cli("pretrain", write_job_file({"training.learning_rate": 1e30}), status=1).stderr
    assert not (RUN_PATH / "model").exists()
    assert read_metrics(RUN_PATH)[-1]["loss"] is None
