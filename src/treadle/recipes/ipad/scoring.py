"""From what the network measures in each frame to a score. It streams, so validation and `predict` share it."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle.recipes.ipad.settings import Model

T = TypeVar("T")


def surroundings(items: Iterable[T], width: int) -> Iterator[tuple[tuple[T, ...], int]]:
    """For each item, the `width` items around it and its place among them: the middle, except near the ends."""
    items = iter(items)
    window = deque(itertools.islice(items, width), width)
    middle = min(width // 2, len(window))
    yield from ((tuple(window), place) for place in range(middle))
    for item in items:
        yield tuple(window), middle
        window.append(item)
    yield from ((tuple(window), place) for place in range(middle, len(window)))


class Reading(NamedTuple):
    """One frame, as the network sees it."""

    error: float
    phase: float
    tag: Any = None
    """Whatever the caller wants back."""


class Cues(NamedTuple):
    """The two signs of a fault, before scaling."""

    appearance: float
    timing: float
    reading: Reading


def period_error(phases: np.ndarray, place: int, period: float) -> float:
    """The mean distance, in frames, of consecutive phases from a steady ramp through the one at `place`."""
    ramp = phases[place] + (np.arange(len(phases)) - place) / period
    return float(abs((phases - ramp + 0.5) % 1 - 0.5).mean() * period)


def cues(readings: Iterable[Reading], model: Model, period: float | None) -> Iterator[Cues]:
    """For each frame of one video. Without a period check, `timing` is 0."""
    width = max(5, round((period or 0) / 5) | 1) if model.period_window is None else model.period_window

    def timed() -> Iterator[tuple[Reading, float]]:
        for window, place in surroundings(readings, width or 1):
            phases = np.array([reading.phase for reading in window])
            yield window[place], period_error(phases, place, period) if period and width else 0.0

    for window, place in surroundings(timed(), model.smoothing):
        reading, timing = window[place]
        yield Cues(float(np.median([each.error for each, _ in window])), timing, reading)


@dataclass(frozen=True)
class Calibration:
    """Puts both cues on one scale: 0 at the median of held-out normal footage, and 1 at its 95th percentile."""

    appearance_median: float
    appearance_spread: float
    timing_median: float
    timing_spread: float
    threshold: float = math.inf

    @classmethod
    def fit(cls, appearance: np.ndarray, timing: np.ndarray, false_alarms: float) -> "Calibration":
        figures = []
        for cue in (appearance, timing):
            median, high = np.quantile(cue, [0.5, 0.95])
            figures += [float(median), float(high - median)]
        scaling = cls(*figures)
        scores = scaling.scores(appearance, timing)[0]
        return replace(scaling, threshold=float(np.quantile(scores, 1 - false_alarms, method="higher")))

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float]) -> "Calibration":
        return cls(*(metrics[f"val/{field.name}"] for field in fields(cls)))

    def metrics(self) -> dict[str, float]:
        return asdict(self)

    def scores(self, appearance: Any, timing: Any) -> tuple[Any, Any, Any]:
        """The score, which is the larger of the scaled cues, and then those two. A cue that is off stays at -inf."""
        appearance = (appearance - self.appearance_median) / max(self.appearance_spread, 1e-12)
        timing = (timing - self.timing_median) / self.timing_spread if self.timing_spread else timing - math.inf
        return np.maximum(appearance, timing), appearance, timing
