"""Where a run stands. With the tensors, this is all that a resume needs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """Plain JSON data. All but `step` starts anew in each stage."""

    step: int = 0
    cursor: int = 0
    """The place in the stream of the next step's first example."""
    previous_cursor: int = 0
    stage: int = 0
    first_step: int = 0
    """The step at which this stage began."""
    origin: list[int] = field(default_factory=lambda: [0, 0])
    """The step and cursor from which the present batch size holds: the stage's start, or a branch point."""
    reported: int = 0
    """The last step whose logging and validation are done."""
    validated: int = -1
    stopped_early: bool = False
    finished: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    since_log: dict[str, list[float]] = field(default_factory=dict)
    since_line: dict[str, list[float]] = field(default_factory=dict)
    """The training tallies since the last logged row and since the last printed line."""
    rate: float = 0.0
    norm: float | None = None
    skipped: int = 0
    streak: int = 0
    recent_losses: list[float] = field(default_factory=list)
    rollbacks: list[dict[str, Any]] = field(default_factory=list)
    """For each: the `step` and `loss` of the spike, and the `start` and `end` of the places passed over."""
    best: list[list[float]] = field(default_factory=list)
    """The score and step of the best checkpoints, the best first. Lower scores are better."""
    ranked: int = 0
    permanent: list[int] = field(default_factory=list)
    record_score: float | None = None
    stale: int = 0
    """Validations since `record_score`, for early stopping."""

    @property
    def keep(self) -> list[int]:
        return sorted({*self.permanent, *(int(step) for _, step in self.best)})
