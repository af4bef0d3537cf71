"""What all stages of one call share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from treadle.config.schema import Settings
from treadle.engine.hardware import Hardware
from treadle.job import Job
from treadle.loop.stopping import Stop
from treadle.runner.folder import RunFolder
from treadle.tracking.outputs import Outputs
from treadle.world import World

Build = Callable[[Settings, dict[str, Any] | None], Job]
"""Makes a stage's job from its settings and, if its weights will come from elsewhere, their assets."""


@dataclass
class Context:
    settings: Settings
    world: World
    hardware: Hardware
    folder: RunFolder
    outputs: Outputs
    stop: Stop
    returns_task: bool
    """Whether the caller holds the task, which must then end up whole even if it was sharded."""
    details: dict[str, Any]
    """For `run.json`."""
    rollbacks: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    """By stage, those that this call took. No checkpoint may know them yet."""
    started: bool = False
