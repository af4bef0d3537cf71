"""The learning-rate range test: raise the rate geometrically until the loss runs away."""

import math
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.config.validate import given
from treadle.errors import DivergedError
from treadle.files import replacing
from treadle.tools.scratch import Scratch
from treadle.tracking.records import Record

_STEPS, _HIGHEST, _SMOOTHING = 140, 10.0, 0.8


@dataclass(frozen=True)
class RangeTest:
    rates: list[float]
    losses: list[float]
    """Smoothed."""
    plot: Path | None

    @property
    def suggestion(self) -> float:
        """A tenth of the rate at which the loss was lowest."""
        return min(zip(self.losses, self.rates, strict=True))[1] / 10

    def __str__(self) -> str:
        return f"Suggested: optimizer.lr={self.suggestion:.1e}" + (f"\nWrote {self.plot}." if self.plot else "")

    def _repr_svg_(self) -> str:
        low = min(self.losses)
        high = max(min(max(self.losses), 2 * self.losses[0] - low), low + 1e-9)

        def x(rate: float) -> float:
            return 70 + 540 * math.log(rate / self.rates[0]) / math.log(_HIGHEST / self.rates[0])

        def y(loss: float) -> float:
            return 310 - 280 * (min(loss, high) - low) / (high - low)

        points = " ".join(f"{x(rate):.1f},{y(loss):.1f}" for rate, loss in zip(self.rates, self.losses, strict=True))
        marks = [f'<text x="{x(10.0**power):.0f}" y="335">1e{power}</text>' for power in range(-6, 2)]
        marks += [f'<text x="35" y="{y(v) + 4:.0f}">{v:.3g}</text>' for v in (low, (low + high) / 2, high)]
        at = f"{x(max(self.suggestion, self.rates[0])):.0f}"
        return (
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 370" font-family="sans-serif" font-size="13" '
            'text-anchor="middle"><rect width="640" height="370" fill="white"/>'
            f'<path d="M70 25V318H615" fill="none" stroke="#888"/>{"".join(marks)}'
            f'<polyline points="{points}" fill="none" stroke="#2563eb" stroke-width="2"/>'
            f'<path d="M{at} 25V318" stroke="#dc2626" stroke-dasharray="4"/>'
            f'<text x="{at}" y="18" fill="#dc2626">suggested {self.suggestion:.1e}</text>'
            '<text x="340" y="360">learning rate</text><text x="35" y="14">loss</text></svg>'
        )


def lr_range(job: Any, *data: Any, plot: str | os.PathLike[str] | None = None, **keywords: Any) -> RangeTest:
    """Takes the arguments of `fit` or of `train`. The rate of every group goes from 1e-6 to 10 in 140 steps."""
    scratch = Scratch.of(job, data, keywords)
    rates: list[float] = []
    losses: list[float] = []
    mean = 0.0

    def observe(record: Record) -> bool:
        nonlocal mean
        if record.kind != "log" or "train/loss" not in record.metrics:
            return False
        mean = _SMOOTHING * mean + (1 - _SMOOTHING) * record.metrics["train/loss"]
        rates.append(record.metrics["lr"])
        losses.append(mean / (1 - _SMOOTHING ** len(rates)))
        return len(losses) > 10 and losses[-1] > max(losses[:10]) + 2 * abs(max(losses[:10]))

    groups = given(scratch.settings).get("optimizer", {}).get("groups", [])
    changes = {
        "steps": _STEPS,
        "schedule": {"name": "range_test", "warmup": 0},
        "optimizer.lr": _HIGHEST,
        "optimizer.groups": [{key: value for key, value in group.items() if key != "lr"} for group in groups],
    }
    with tempfile.TemporaryDirectory(prefix="treadle-range-") as home, suppress(DivergedError):
        scratch.run(Path(home), changes, [observe])
    if len(rates) < 2:
        raise DivergedError("The loss is not finite even at the lowest rate. Look for NaN in the data.")
    test = RangeTest(rates, losses, Path(plot) if plot else None)
    if test.plot:
        with replacing(test.plot) as file:
            file.write(test._repr_svg_().encode())
    return test
