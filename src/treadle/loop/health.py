"""Watching steps for non-finite values and loss spikes."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from treadle.data.stream import Draw
from treadle.engine.objective import is_loss
from treadle.errors import DivergedError
from treadle.loop.progress import Progress
from treadle.optim.scaler import PATIENCE

log = logging.getLogger(__name__)


class Spike(Exception):
    """Asks for a rollback."""

    def __init__(self, step: int, loss: float, start: int) -> None:
        self.step, self.loss, self.start = step, loss, start


def _some(draw: Draw) -> str:
    return ", ".join(map(str, draw.ids[:8])) + (", ..." if len(draw.ids) > 8 else "")


@dataclass
class Health:
    progress: Progress
    max_skips: int
    scaled: bool
    """Whether fp16's loss scale is in use, which finds its level by overflowing."""
    spike_factor: float | None

    def skipped(self, step: int, draw: Draw, means: dict[str, float]) -> dict[str, Any]:
        """Count a skipped step, and return its row for the log."""
        self.progress.skipped += 1
        self.progress.streak += 1
        terms = [name for name, value in means.items() if is_loss(name) and not math.isfinite(value)]
        cause = terms[-1] if terms else "gradient"
        if self.progress.streak == 1 and (terms or not self.scaled):
            log.warning("Skipped step %d: its %s is non-finite (examples %s).", step, cause, _some(draw))
        return {"step": step, "event": "non-finite", "cause": cause, "examples": draw.ids.tolist()}

    def check_streak(self, row: dict[str, Any], draw: Draw, last: bool) -> None:
        progress = self.progress
        overflow = self.scaled and row["cause"] == "gradient"
        never_learned = last and not overflow and 1 < progress.streak == row["step"] - progress.first_step
        if never_learned or progress.streak >= self.max_skips + (PATIENCE if overflow else 0):
            hint = "a square root, logarithm or norm at 0" if row["cause"] == "gradient" else "NaN in the data"
            raise DivergedError(
                f"{progress.streak} steps in a row, up to step {row['step']}, had a non-finite {row['cause']} "
                f"(the last on examples {_some(draw)}); none was applied. Look for {hint}"
                f"{', try precision=bf16' if self.scaled else ''}, or lower optimizer.lr and set clip_norm. "
                "metrics.jsonl lists each step's examples."
            )

    def applied(self, step: int, draw: Draw, loss: float | None) -> None:
        """Raises `Spike` if this step's loss is one."""
        self.progress.streak = 0
        recent = self.progress.recent_losses
        if self.spike_factor is None or loss is None:
            return
        if len(recent) >= 5 and loss - max(recent) > (self.spike_factor - 1) * max(map(abs, recent)):
            raise Spike(step, loss, draw.start)
        recent[:] = [*recent[-19:], loss]
