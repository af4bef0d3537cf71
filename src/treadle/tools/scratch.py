"""Short throwaway runs of a user's job, which touch neither its task nor its run folder."""

import copy
import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.api import builder, settings_for_fit
from treadle.config.schema import Settings
from treadle.config.validate import given, merge, stages_of, validate
from treadle.job import Job
from treadle.result import Result
from treadle.runner import session
from treadle.task import Task
from treadle.tracking.records import Observer

_ALONE: dict[str, Any] = {
    "devices": 1,
    "trackers": [],
    "mirror": None,
    "resume_from": None,
    "time_limit": None,
    "stages": [],
    "early_stopping": None,
    "rollback": None,
    "profile": False,
    "quiet": True,
    "log_every": 1,
}


@dataclasses.dataclass
class Scratch:
    settings: Settings
    """Those of the job's first stage, on one device."""
    _build: Callable[[Settings, Any], Job]
    on_build: Callable[[Job], None] = lambda job: None

    @classmethod
    def of(cls, job: Any, data: Sequence[Any], keywords: dict[str, Any]) -> "Scratch":
        """From the arguments of `train` (a recipe and overrides) or of `fit` (a task, data and keywords)."""
        if isinstance(job, (str, os.PathLike)):
            from treadle.config.compose import compose, locate

            settings = compose(locate(os.fspath(job)), data[0] if data else keywords.get("overrides", ()))
            build = builder(settings)
        else:
            parts = {key: keywords.pop(key, None) for key in ("collate", "lengths")}
            settings = settings_for_fit(keywords)

            def build(*_: Any) -> Job:
                task: Task = copy.deepcopy(job)
                return Job(task, data[0], **parts)

        first = stages_of(settings)[0]
        return cls(validate(type(first), merge(given(first) | {"keep": {}}, _ALONE)), build)

    def build(self, settings: Settings, assets: Any) -> Job:
        job = dataclasses.replace(self._build(settings, assets), val=None)
        self.on_build(job)
        return job

    def run(self, folder: Path, changes: Mapping[str, Any], observers: Sequence[Observer] = ()) -> Result:
        settings = validate(type(self.settings), merge(given(self.settings), {"run_dir": folder, **changes}))
        return session.run(self.build, settings, "scratch", time.monotonic(), observers)
