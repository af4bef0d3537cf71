"""MLflow. Its client, unlike `start_run`, records nothing about the source."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from treadle.tracking.trackers.client import Row, Start

_ID_TAG = "treadle.run_id"


def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one name such as `recall@5`."""
    return re.sub(r"[^\w./ -]", "_", name)[:240]


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, f"{name}.{key}" if name else key)
    else:
        yield _allowed(name), (value if isinstance(value, str) else json.dumps(value))[:6000]


class Tracker:
    def __init__(self, start: Start) -> None:
        options = dict(start.options)
        uri = options.pop("tracking_uri", None) or os.environ.get("MLFLOW_TRACKING_URI")
        artifacts = options.pop("artifact_location", None if uri else (start.folder / "artifacts").as_uri())
        uri = uri or f"sqlite:///{start.folder / 'mlflow.db'}"
        name = options.pop("experiment_name", None) or os.environ.get("MLFLOW_EXPERIMENT_NAME", "treadle")
        run_name, tags = options.pop("run_name", start.run_name), options.pop("tags", {})
        self._client = client = MlflowClient(uri, **options)
        if not client.get_experiment_by_name(name):
            try:
                client.create_experiment(name, artifacts)
            except MlflowException as error:  # Another run of a sweep may have been faster.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment: Any = client.get_experiment_by_name(name)
        earlier = client.search_runs([experiment.experiment_id], f"tags.`{_ID_TAG}` = '{start.run_id}'")
        tags = {**{key: str(value) for key, value in tags.items()}, _ID_TAG: start.run_id}
        run = earlier[0] if earlier else client.create_run(experiment.experiment_id, None, tags, run_name)
        self._id = run.info.run_id
        self._time = 0
        client.update_run(self._id, "RUNNING")
        # A parameter cannot change, so a setting that a resume changed becomes a tag.
        settings, known = dict(_flat(start.settings)), run.data.params
        new = [Param(key, value) for key, value in settings.items() if key not in known]
        changed = [
            RunTag(f"resumed.{key}", value)
            for key, value in settings.items()
            if known.get(key, value) != value or f"resumed.{key}" in run.data.tags
        ]
        client.log_batch(self._id, params=new, tags=changed)
        start.tell(logging.INFO, f"run {self._id} of the experiment '{name}' in {uri}")

    def log(self, rows: list[Row]) -> None:
        # Of a step's values MLflow shows the one with the latest time, so times must not tie.
        self._time = max(self._time + 1, time.time_ns() // 10**6)
        metrics = [Metric(_allowed(k), v, self._time, step) for step, values in rows for k, v in values.items()]
        self._client.log_batch(self._id, metrics)

    def rewind(self, step: int) -> None:
        """MLflow cannot delete values."""

    def send_code(self, archive: Path) -> None:
        self._client.log_artifact(self._id, str(archive))

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")
