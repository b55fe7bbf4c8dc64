"""The defaults of each recipe."""

from support import resolve_job_file


def test_fast_recipe_sets_defaults_without_overriding_configured_values(write_job_file):
    fast_job = resolve_job_file(write_job_file({"recipe": "fast", "data.masked_lm_prob": 0.2}))
    assert (fast_job.training.initialization, fast_job.bert_model_config.hidden_dropout_prob) == ("informed", 0)
    assert (fast_job.data.masked_lm_prob, fast_job.training.learning_rate) == (0.2, 3e-3)


def test_default_recipe_uses_published_settings(write_job_file):
    job = resolve_job_file(write_job_file())
    assert (job.training.initialization, job.training.optimizer, job.data.masked_lm_prob) == ("normal", "adamw", 0.15)
