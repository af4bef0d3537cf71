"""The learning rate as a function of the step, so there is no scheduler state to restore."""

import math
from collections.abc import Callable, Sequence


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def schedule(
    name: str, total: int, warmup: float = 0, final: float = 0, start: float | None = None
) -> Callable[[int], float]:
    """The fraction of the peak rate for each step, counted from 0."""
    rising = round(warmup * total if warmup < 1 else warmup)

    def one_cycle(step: int) -> float:
        peak = (warmup * total if 0 < warmup < 1 else warmup or 0.3 * total) - 1
        if step < peak:
            return _cosine(start or 1 / 25, 1, step / peak)
        return _cosine(1, final or 1 / 25e4, (step - peak) / max(total - 1 - peak, 1e-9))

    def after_warmup(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        progress = (step - rising) / max(total - rising, 1)
        if name == "linear":
            return 1 + (final - 1) * progress
        if name == "cosine":
            return _cosine(1, final, progress)
        return math.sqrt(max(rising, 1) / (step + 1)) if name == "inverse_sqrt" else 1.0

    def range_test(step: int) -> float:
        return float(1e-7 ** (1 - step / max(total - 1, 1)))

    return {"one_cycle": one_cycle, "range_test": range_test}.get(name, after_warmup)


def stepwise(gamma: float, every: float | None, milestones: Sequence[float]) -> Callable[[int], float]:
    """A factor that is multiplied by `gamma` after `every` steps again and again, and at each milestone."""
    return lambda step: (
        gamma ** (int((step + 1e-9) / every if every else 0) + sum(step + 1e-9 >= m for m in milestones))
    )
