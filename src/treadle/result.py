"""What a training call returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    step: int
    finished: bool
    """False if the run was paused; the same call continues it."""
    metrics: dict[str, float]
    """The latest value of each `train/*` and `val/*` metric."""
    run_dir: Path
