"""What observers are told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Record:
    kind: Literal["log", "eval", "save"]
    step: int
    epoch: float
    metrics: Mapping[str, float]
    """Read-only. For `log` and `eval`, what was just measured; for `save`, the latest of everything."""


Observer = Callable[[Record], bool | None]
"""Called on rank 0. Returning True saves and pauses the run."""
