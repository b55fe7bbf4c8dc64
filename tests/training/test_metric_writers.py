"""The MLflow metric writer."""

from pathlib import Path

from mlflow import MlflowClient
from support import read_metrics, run_cli


def test_mlflow_writer_resumes_the_same_mlflow_run(write_job_file, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    job_file = write_job_file({"tracking": {"mlflow": True, "experiment": "berts"}})
    run_cli("pretrain", job_file, "--stop-at-step=3", status=75)
    run_cli("pretrain", job_file)
    client = MlflowClient()
    [mlflow_run] = client.search_runs([client.get_experiment_by_name("berts").experiment_id])
    assert (mlflow_run.info.status, mlflow_run.data.params["training.learning_rate"]) == ("FINISHED", "0.003")
    history = client.get_metric_history(mlflow_run.info.run_id, "train/loss")
    expected_losses = [(record["step"], record["loss"]) for record in read_metrics("runs/test", "train")]
    assert sorted((metric.step, metric.value) for metric in history) == expected_losses


def test_mlflow_failure_neither_stops_training_nor_leaks_credentials(write_job_file, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nosuch://user:hunter2@127.0.0.1/x")
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    assert "MLflow tracking failed" in run_cli("pretrain", write_job_file({"tracking.mlflow": True})).stderr
    run_cli("report", "runs/test", "--output", "runs/report.html")
    assert not any(b"hunter2" in path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
