"""Translation of AzureML-BERT's flags."""

import json
from pathlib import Path

import pytest
from support import run_cli, run_expecting_input_error

BASE_COMMAND = (
    "pretrain --cf bert.json --config_file_path . --train_path train --validation_path held_out --tokenizer_path vocab"
)


def test_azureml_flags_are_translated_to_job_keys(azureml_job):
    flags = (
        "--fp16 True --loss_scale 128 --seed 3 --mlm_prob 0.2 --accumulate_gradients True "
        "--backend nccl --load_cp False --use_pretrain=False --output_dir run"
    )
    run_cli(*BASE_COMMAND.split(), *flags.split(), "--stop-at-step", 1, status=75)
    content = json.loads(Path("run/job.json").read_text())
    expected_training = dict(
        precision="fp16", loss_scale=128, seed=3, global_batch_size=32, log_steps=50, schedule="exponential"
    )
    expected_data = dict(max_seq_length=512, max_predictions_per_seq=80, masked_lm_prob=0.2)
    assert content["training"].items() >= expected_training.items()
    assert content["data"].items() >= expected_data.items()


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--best_cp_dir x", "--output_dir"),
        ("--load_cp a.tar", "use_pretrain"),
        ("--fp16 yes", "True or False"),
        ("--backend mpi", "nccl"),
    ],
)
def test_invalid_azureml_flag_is_rejected_with_remedy(azureml_job, flags, remedy):
    assert remedy in run_expecting_input_error(*BASE_COMMAND.split(), *flags.split())
