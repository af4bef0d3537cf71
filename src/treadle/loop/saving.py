"""When to save, and how long that takes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.checkpoint.store import Parts, Store
from treadle.loop.progress import Progress
from treadle.units import Interval

_SHORTEST, _LONGEST = 60, 300


@dataclass
class Saver:
    store: Store
    progress: Progress
    parts: Callable[[], Parts]
    record: Callable[[bool], dict[str, Any]]
    """The checkpoint's JSON record. Its argument says whether the weights changed since the last one."""
    every: Interval | None
    last: int
    saved_step: int | None
    """The step of the newest checkpoint that this stage may amend."""
    expected_seconds: float
    """A guess at one save's length, until there is a measurement."""

    def __post_init__(self) -> None:
        self.saved_at = time.monotonic()
        self._stall = 0.0

    @property
    def seconds(self) -> float:
        """What a save that starts now may take, with the wait for one that is under way."""
        one = self.store.write_seconds or self.expected_seconds
        return (self._stall + 1.5 * one) * (2 if self.store.busy else 1)

    def overdue(self) -> bool:
        """By the clock. Saving may take 1% of the time, with the writer's share if that allows 5 minutes."""
        if self.every is None:
            interval = max(_SHORTEST, 100 * self._stall, min(_LONGEST, 100 * (self._stall + self.store.write_seconds)))
        elif self.every.unit == "second":
            interval = self.every.size
        else:
            return False
        return time.monotonic() - self.saved_at > interval and not self.store.busy

    def save(self, wait: bool = False) -> None:
        progress = self.progress
        if progress.step == self.saved_step:
            self.store.amend(progress.step, self.record(False))
        elif progress.step > progress.first_step or progress.stage == 0:  # Else the stage before holds this step.
            self.store.wait()
            began = time.monotonic()
            self.store.save(progress.step, self.parts(), self.record(True), self.last, progress.keep, wait)
            self._stall = self._stall if wait else time.monotonic() - began
            self.saved_step = progress.step
        self.saved_at = time.monotonic()
