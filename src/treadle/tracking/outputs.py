"""Everything that hears of a run: its two logs, the trackers and the observers."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from treadle.layout import METRICS, TIMELINE
from treadle.tracking.display import Display
from treadle.tracking.journal import Journal
from treadle.tracking.records import Observer, Record

_TIMELINE_SECONDS = 5


class Outputs:
    """Writes nothing until it is opened, which only rank 0 does.

    `metrics.jsonl` is a function of the run, and is wound back with it. What depends on the clock goes to
    `timeline.jsonl`.
    """

    def __init__(self, display: Display, observers: Sequence[Observer], ask_to_stop: Callable[[], None]) -> None:
        self.display = display
        self.seconds = dict.fromkeys(("data", "compute", "save", "eval"), 0.0)
        self.examples = 0
        """The time spent and the examples trained on since the timeline's last row."""
        self.trackers: Any = None
        self._observers, self._ask_to_stop = observers, ask_to_stop
        self._metrics: Journal | None = None
        self._timeline: Journal | None = None
        self._marked_at = time.monotonic()

    @property
    def is_open(self) -> bool:
        return self._metrics is not None

    @property
    def log_bytes(self) -> int:
        return self._metrics.size if self._metrics else 0

    def open(self, folder: Path) -> None:
        self._metrics, self._timeline = Journal(folder / METRICS), Journal(folder / TIMELINE)

    def rewind(self, step: int, log_bytes: int) -> None:
        if self._metrics:
            self._metrics.rewind(log_bytes)
        if self.trackers:
            self.trackers.rewind(step)

    def event(self, row: Mapping[str, Any]) -> None:
        if self._metrics:
            self._metrics.write(row)

    def row(
        self, step: int, epoch: float, labels: Mapping[str, Any], training: Mapping[str, Any], val: Mapping[str, float]
    ) -> None:
        values = {name: value for name, value in {"epoch": epoch, **training, **val}.items() if value is not None}
        self.event({"step": step, **labels, **values})
        if self.trackers:
            self.trackers.log(step, values | self._throughput())
        if time.monotonic() - self._marked_at > _TIMELINE_SECONDS:
            self.mark(step, "progress")
        if training:
            self.tell(Record("log", step, epoch, MappingProxyType(dict(training))))
        if val:
            self.tell(Record("eval", step, epoch, MappingProxyType(dict(val))))

    def final(self, step: int, weights: str, metrics: Mapping[str, float]) -> None:
        """The metrics of the final weights, where the last validation was of others."""
        self.event({"step": step, "event": "final", "weights": weights, **metrics})
        if self.trackers:
            self.trackers.log(step, {f"final/{name}": value for name, value in metrics.items()})

    def tell(self, record: Record) -> None:
        for observer in self._observers if self.is_open else ():
            if observer(record) is True:
                self._ask_to_stop()

    def _throughput(self) -> dict[str, float]:
        spent = self.seconds["data"] + self.seconds["compute"]
        return {"examples_per_second": self.examples / spent} if spent else {}

    def mark(self, step: int, event: str, **details: Any) -> None:
        if self._timeline:
            seconds = {name: round(spent, 4) for name, spent in self.seconds.items()}
            row = {"step": step, "time": round(time.time(), 3), "event": event, "seconds": seconds}
            self._timeline.write(row | self._throughput() | details)
        self.seconds, self.examples, self._marked_at = dict.fromkeys(self.seconds, 0.0), 0, time.monotonic()

    def close(self, finished: bool, latest: float) -> None:
        for journal in filter(None, (self._metrics, self._timeline)):
            journal.close()
        if self.trackers:
            self.trackers.close(finished, latest)
