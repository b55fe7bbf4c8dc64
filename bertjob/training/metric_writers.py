"""Writes metrics records to `metrics.jsonl`, TensorBoard and MLflow, behind one interface."""

import json
import logging
import os
import queue
import threading
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from bertjob.config.schema import JobConfig
from bertjob.errors import Stopped
from bertjob.filesystem import read_json, write_json, write_text
from bertjob.run_directory import MetricsRecord, RunDirectory

logger = logging.getLogger(__name__)
MLFLOW_CLOSE_TIMEOUT_SECONDS = 15


class MetricWriter(ABC):
    """A destination of metrics records. As a context manager, it closes itself."""

    @abstractmethod
    def write(self, record: MetricsRecord) -> None:
        """Append `record`."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Release the destination. `error` is what ended the launch, or None if the run finished."""

    def sync_to_disk(self) -> None:  # noqa: B027
        """Make the records so far durable, if they are kept in the run directory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)


def _get_tagged_scalars(record: MetricsRecord) -> dict[str, float]:
    """Return the finite values of `record` under tags such as `train/loss`."""
    return {
        f"{record['split']}/{name}": value
        for name, value in record.items()
        if name not in ("split", "step") and value is not None
    }


def _format_json_line(record: MetricsRecord) -> str:
    return json.dumps(record, allow_nan=False) + "\n"


class JsonLinesWriter(MetricWriter):
    """Appends to `metrics.jsonl`. `resumed_step` is that of the last record that it kept, or -1 if there is none."""

    def __init__(self, run_directory: RunDirectory, checkpoint_step: int) -> None:
        """Discard corrupt lines and the records after `checkpoint_step`, or all records if that is 0."""
        path = run_directory.metrics_file
        records = [
            record for record in run_directory.read_metrics() if checkpoint_step and record["step"] <= checkpoint_step
        ]
        self.resumed_step: int = records[-1]["step"] if records else -1
        content = "".join(map(_format_json_line, records))
        if path.exists() and not path.read_bytes().startswith(content.encode()):
            write_text(path, content)
        self._file = path.open("a")
        self._file.truncate(len(content))  # in place, so that `tail -f` continues

    def write(self, record: MetricsRecord) -> None:
        self._file.write(_format_json_line(record))
        self._file.flush()

    def sync_to_disk(self) -> None:
        os.fsync(self._file.fileno())

    def close(self, error: BaseException | None) -> None:
        self._file.close()


class TensorBoardWriter(MetricWriter):
    """Writes a new event file in `directory`, which purges earlier launches' events from `purge_step` on."""

    def __init__(self, directory: Path, purge_step: int) -> None:
        directory.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names, which must not depend on any node's clock.
        file_index = len(list(directory.glob("events.*")))
        self._file = (directory / f"events.out.tfevents.{file_index:06}.{int(time.time())}").open("wb")
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=purge_step, session_log=SessionLog(status=SessionLog.START))

    def _write_event(self, **fields: Any) -> None:
        RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()

    def write(self, record: MetricsRecord) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _get_tagged_scalars(record).items()]
        self._write_event(step=record["step"], summary=Summary(value=values))

    def sync_to_disk(self) -> None:
        os.fsync(self._file.fileno())

    def close(self, error: BaseException | None) -> None:
        self._file.close()


class MlflowWriter(MetricWriter):
    """Sends records to MLflow from a background thread, so that a slow or failing server never blocks training."""

    def __init__(self, job: JobConfig, hyperparameters: dict[str, Any], run_id_file: Path) -> None:
        """A new MLflow run gets `hyperparameters`. `run_id_file` stores its id, so that a resume continues it."""
        self._job, self._hyperparameters, self._run_id_file = job, hyperparameters, run_id_file
        self._queue: queue.SimpleQueue[MetricsRecord | str] = queue.SimpleQueue()  # records, then the final status
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._thread.start()

    def write(self, record: MetricsRecord) -> None:
        self._queue.put(record)

    def close(self, error: BaseException | None) -> None:
        self._queue.put("FINISHED" if error is None else "KILLED" if isinstance(error, Stopped) else "FAILED")
        self._thread.join(MLFLOW_CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            logger.warning(
                "MLflow did not respond within %d s; metrics.jsonl has every record", MLFLOW_CLOSE_TIMEOUT_SECONDS
            )

    def _process_queue(self) -> None:
        client, run_id, has_warned, item = None, "", False, None
        while not isinstance(item, str):
            item = self._queue.get()
            try:
                if client is None:
                    client, run_id = self._open_run()
                self._send_item(client, run_id, item)
                has_warned = False
            except Exception as error:
                if not has_warned:
                    logger.warning("MLflow tracking failed, and training continues without it: %s", error)
                has_warned = True

    def _open_run(self) -> tuple[Any, str]:
        """Return a client and the run id. Azure ML creates the run itself, and passes it in `MLFLOW_RUN_ID`."""
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = MlflowClient()
        if self._run_id_file.exists():
            run_id = read_json(self._run_id_file)["run_id"]
            client.update_run(run_id, status="RUNNING")
            return client, run_id
        run_id = (
            os.environ.get("MLFLOW_RUN_ID")
            or client.create_run(self._resolve_experiment_id(client), run_name=self._job.name).info.run_id
        )
        write_json(self._run_id_file, {"run_id": run_id})
        client.log_batch(run_id, params=[Param(key, str(value)) for key, value in self._hyperparameters.items()])
        return client, run_id

    def _resolve_experiment_id(self, client: Any) -> str:
        if not (name := self._job.tracking.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        experiment = client.get_experiment_by_name(name)
        return str(experiment.experiment_id if experiment else client.create_experiment(name))

    def _send_item(self, client: Any, run_id: str, item: MetricsRecord | str) -> None:
        from mlflow.entities import Metric

        if isinstance(item, str):
            client.set_terminated(run_id, item)
        else:
            timestamp_ms = int(time.time() * 1000)
            scalars = _get_tagged_scalars(item).items()
            client.log_batch(run_id, metrics=[Metric(tag, value, timestamp_ms, item["step"]) for tag, value in scalars])
