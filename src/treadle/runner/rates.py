"""The `schedule` setting as a function of the step, with its epochs turned into steps."""

import functools
from collections.abc import Callable

from treadle.config.schema import Settings
from treadle.data.stream import Stream
from treadle.optim.schedules import schedule, stepwise
from treadle.units import Interval


def make_schedule(settings: Settings, total: int, stream: Stream, examples: int) -> Callable[[int], float]:
    rates = settings.schedule

    @functools.cache
    def per_epoch() -> float:
        return stream.steps_between(0, examples) if settings.batch_length else examples / settings.batch_size

    def steps(span: int | str) -> float:
        interval = Interval.parse(span)
        return interval.size * per_epoch() if interval.unit == "epoch" else interval.size

    warmup = max(1, steps(rates.warmup)) if isinstance(rates.warmup, str) else rates.warmup
    shape = schedule(rates.name, total, warmup, rates.final, rates.start)
    if rates.name != "step":
        return shape
    decay = stepwise(rates.gamma or 0.1, steps(rates.every) if rates.every else None, list(map(steps, rates.at or [])))
    return lambda step: shape(step) * decay(step)
