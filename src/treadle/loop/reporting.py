"""From the outcomes of steps to rows, lines and records."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.data.loader import Sizes
from treadle.data.stream import Draw
from treadle.engine import tally
from treadle.engine.step import Outcome
from treadle.loop.health import Health
from treadle.loop.progress import Progress
from treadle.tracking.display import show_metrics
from treadle.tracking.outputs import Outputs
from treadle.trees import to_floats
from treadle.world import World

log = logging.getLogger(__name__)

_MOST_PENDING = 64


@dataclass
class Reporter:
    progress: Progress
    outputs: Outputs
    health: Health
    world: World
    sums_losses: bool
    epoch_size: int
    total: int
    memory_used: Callable[[], int]
    labels: Mapping[str, Any]
    """Added to each row, such as the stage."""
    norm: Callable[[], Any]
    """Gives the last step's gradient norm, if its outcome has none."""

    def __post_init__(self) -> None:
        self._pending: list[tuple[int, Draw, Outcome, Sizes]] = []
        self._began = time.monotonic(), self.progress.step, self.progress.cursor

    @property
    def epoch(self) -> float:
        return self.progress.cursor / self.epoch_size

    def add(self, draw: Draw, outcome: Outcome, sizes: Sizes) -> None:
        """Note the step that just ended, without waiting for the device."""
        progress = self.progress
        self._pending.append((progress.step, draw, outcome, sizes))
        self.outputs.examples += len(draw.ids)
        if len(self._pending) >= _MOST_PENDING or (isinstance(outcome.skipped, float) and outcome.skipped):
            self.settle()
        if (now := time.monotonic()) >= self.outputs.display.next_update:
            began, step, cursor = self._began
            rates = (progress.step - step) / (now - began), (progress.cursor - cursor) / (now - began)
            self.outputs.display.progress(progress.step, self.total, *rates, self.memory_used())

    def settle(self) -> None:
        """Read the noted steps back and judge them. This precedes every save, so none holds a bad step."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        own = tally.tallies([outcome.measured for _, _, outcome, _ in pending], self.sums_losses)
        for sums, (*_, sizes) in zip(own, pending, strict=True):
            if sizes.padded:
                sums[tally.PADDING] = [sizes.padded - sizes.real, sizes.padded]
        norm = pending[-1][2].norm
        norm = self.norm() if norm is None else norm
        *verdicts, self.progress.norm = to_floats([*(outcome.skipped for _, _, outcome, _ in pending), norm])
        for (step, draw, *_), sums, skipped in zip(pending, tally.over_ranks(own, self.world), verdicts, strict=True):
            if skipped:
                row = self.health.skipped(step, draw, tally.means(sums))
                self.outputs.event(row)
                self.health.check_streak(row, draw, step == self.total)
                continue
            self.health.applied(step, draw, tally.means(sums).get("loss"))
            tally.add(self.progress.since_log, sums)
            tally.add(self.progress.since_line, sums)

    def report(self, logs: bool, prints: bool, validation: Mapping[str, float]) -> None:
        """Write this step's one row, and its line."""
        progress = self.progress
        training: dict[str, Any] = {}
        if logs:
            training = tally.prefixed("train", tally.means(progress.since_log))
            progress.metrics |= training
            training |= {"lr": progress.rate, "grad_norm": progress.norm} | tally.padding(progress.since_log)
            training |= {"skipped": progress.skipped} if progress.skipped else {}
            progress.since_log = {}
        if logs or validation:
            self.outputs.row(progress.step, self.epoch, self.labels, training, validation)
        if prints or validation:
            shown = tally.prefixed("train", tally.means(progress.since_line)) | dict(validation)
            shown |= tally.padding(progress.since_line)
            ended = progress.cursor // self.epoch_size > progress.previous_cursor // self.epoch_size
            epoch = int(self.epoch) if ended else f"{self.epoch:.2f}"
            log.info("epoch %s  step %d  %s", epoch, progress.step, show_metrics(shown))
            progress.since_line = {}
