"""Weights & Biases."""

import logging
import os
from pathlib import Path

import wandb

from treadle.errors import brief
from treadle.tracking.trackers.client import Row, Start

# Left to itself, or to the account's preferences, W&B uploads the script, a diff and the package list.
_NO_CODE = {"save_code": False, "disable_code": True, "disable_git": True, "x_save_requirements": False}
# These would describe the tracker's process, not the trainer's, and may query a cloud's metadata service.
_NO_PROBES = {"x_disable_meta": True, "x_disable_machine_info": True, "x_disable_stats": True}


class Tracker:
    def __init__(self, start: Start) -> None:
        options = dict(start.options)
        settings = {"console": "off", "x_stats_pid": os.getppid(), **_NO_PROBES, **options.pop("settings", {})}
        options.pop("save_code", None)
        defaults = {"id": start.run_id, "resume": "allow", "dir": str(start.folder)}
        for key, default in (("name", start.run_name), ("project", "treadle")):
            defaults[key] = os.environ.get(f"WANDB_{key.upper()}", default)
        if "run_name" in options:  # `name` chooses the tracker.
            options["name"] = options.pop("run_name")
        config = start.settings | options.pop("config", {})
        options = {**defaults, **options, "config": config, "settings": settings | _NO_CODE}
        try:
            self._run = wandb.init(**options)
        except wandb.Error as error:
            self._run = wandb.init(**{**options, "mode": "offline"})
            start.tell(logging.WARNING, f"logging offline ({brief(error)}). Check `wandb login` and the network.")
        self._run.config.update(config, allow_val_change=True)  # A resume may have raised `steps`.
        # W&B drops values whose own step goes back, as it does after a crash. So ours is a plain metric.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        later = f"upload with `wandb sync {Path(self._run.dir).parent}`"
        start.tell(logging.INFO, later if self._run.offline else str(self._run.url))

    def log(self, rows: list[Row]) -> None:
        for step, values in rows:
            self._run.log({**values, "step": step})

    def rewind(self, step: int) -> None:
        """The abandoned values stay, and the repeated steps follow them."""

    def send_code(self, archive: Path) -> None:
        self._run.save(archive, base_path=archive.parent, policy="now")

    def close(self, finished: bool) -> None:
        self._run.summary["finished"] = finished
        self._run.finish()
