"""Long curves made short enough to draw, with their spikes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

MOST_POINTS = 2_000


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray
    trend: "Curve | None" = None
    """The local means of a curve that has lost points."""

    @classmethod
    def of(cls, steps: np.ndarray, values: np.ndarray) -> "Curve":
        """The finite values, less those whose steps a resume or a rollback went over again."""
        known = np.isfinite(steps) & np.isfinite(values)
        steps, values = steps[known], values[known]
        stands = steps < np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1][1:]
        return cls(steps[stands], values[stands]).within(MOST_POINTS)

    def within(self, limit: int) -> "Curve":
        """About `limit` points: both ends, and the lowest and highest of each stretch."""
        if len(self.steps) <= max(limit, 4):
            return self
        kept = {0, len(self.steps) - 1}
        for part in _stretches(len(self.steps), limit * 2 // 5):
            kept |= {part.start + self.values[part].argmin(), part.start + self.values[part].argmax()}
        source = self.trend or self
        parts = _stretches(len(source.steps), limit // 5)
        steps, means = (np.array([a[part].mean() for part in parts]) for a in (source.steps, source.values))
        return Curve(self.steps[sorted(kept)], self.values[sorted(kept)], Curve(steps, means))


def _stretches(length: int, count: int) -> list[slice]:
    count = max(1, min(count, length))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def thinned(curve: Curve, limit: int) -> dict[str, Any]:
    """The curve as JSON data, of about `limit` points at most."""
    curve = curve.within(limit)
    data = {"x": [round(step) for step in curve.steps], "y": [float(f"{value:.6g}") for value in curve.values]}
    return data if curve.trend is None else {**data, "trend": thinned(curve.trend, MOST_POINTS)}
