"""Sending a run's settings and metrics to TensorBoard, Weights & Biases and MLflow."""

import json
import logging
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import brief
from treadle.imports import require
from treadle.redaction import without_secrets
from treadle.tracking.trackers.link import Link

log = logging.getLogger(__name__)

FINISH_SECONDS = 60.0
PAUSE_SECONDS = 3.0
"""How long `close` waits for the trackers. A paused run may be about to lose its machine."""


def check(specs: Sequence[Mapping[str, Any]]) -> None:
    """Raise `InputError` if a tracker's client is not installed. It imports none."""
    for spec in specs:
        name = spec["name"]
        stores_here = name == "mlflow" and not (spec.get("tracking_uri") or os.getenv("MLFLOW_TRACKING_URI"))
        require(name, name, *(("sqlalchemy", "alembic") if stores_here else ()))


class Trackers:
    """A run's trackers, on rank 0. No call raises, and only `close` waits, for a bounded time.

    `run_id` is the same at each resume, and `step` is the step resumed from.
    """

    def __init__(
        self, specs: Sequence[Mapping[str, Any]], run_dir: Path, run_id: str, settings: Mapping[str, Any], step: int
    ) -> None:
        self._links: list[Link] = []
        seen: Counter[str] = Counter()
        for spec in specs:
            name = spec["name"]
            seen[name] += 1
            folder = Path(run_dir).absolute() / (name if seen[name] == 1 else f"{name}-{seen[name]}")
            try:
                # Of all settings, the trackers' own are the likeliest to hold keys.
                public = without_secrets({key: value for key, value in settings.items() if key != "trackers"})
                start = {"spec": dict(spec), "folder": folder, "id": run_id, "settings": public, "step": step}
                self._links.append(Link(name, folder, json.loads(json.dumps(start, default=str))))
            except Exception as error:
                log.warning("Training goes on without %s, which cannot start (%s).", name, brief(error))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """A step may be logged again with other keys."""
        for link in self._links:
            link.send("log", step, dict(values))

    def rewind(self, step: int) -> None:
        """The steps after `step` will be logged again."""
        for link in self._links:
            link.send("rewind", step)

    def close(self, finished: bool, latest: float = float("inf")) -> None:
        """Wait for the trackers, but not past `latest` on the monotonic clock."""
        deadline = min(latest, time.monotonic() + (FINISH_SECONDS if finished else PAUSE_SECONDS))
        links, self._links = self._links, []
        for link in links:
            link.send("close", finished)
        for link in links:
            link.wait(deadline)
