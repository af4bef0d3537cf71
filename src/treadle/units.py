"""Durations, intervals and sizes as people write them."""

import math
import re
from dataclasses import dataclass
from typing import Literal

_NUMBER = r"(\d+(?:\.\d+)?)"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(rf"{_NUMBER}\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:rs?|ours?)?|d(?:ays?)?)\s*")


def seconds(value: float | str) -> float:
    """The seconds in `90`, `"50m"`, `"1h 30m"` or `"1:30:00"`."""
    text = str(value).strip().lower()
    total = 0.0
    if not isinstance(value, str) or re.fullmatch(_NUMBER, text):
        total = float(value)
    elif clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        total = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif not _PART.sub("", text):
        total = sum(float(number) * _SECONDS[unit[0]] for number, unit in _PART.findall(text))
    if not total > 0:
        raise ValueError("give a positive number of seconds, or a duration such as '50m' or '1h 30m'")
    return total


@dataclass(frozen=True)
class Interval:
    size: float
    unit: Literal["step", "epoch", "second"]

    @classmethod
    def parse(cls, value: int | str) -> "Interval":
        """Read `100`, `"100 steps"`, `"2 epochs"` or `"10m"`."""
        text = str(value).strip().lower()
        if steps := re.fullmatch(r"(\d+)\s*(?:steps?)?", text):
            interval = cls(int(steps[1]), "step")
        elif epochs := re.fullmatch(rf"{_NUMBER}?\s*epochs?", text):
            interval = cls(float(epochs[1] or 1), "epoch")
        else:
            interval = cls(0 if _PART.sub("", text) or not text else seconds(text), "second")
        if interval.size <= 0:
            raise ValueError("give a positive number of steps, or epochs as in '2 epochs'")
        return interval

    def ends(self, step: int, epoch_before: float, epoch: float) -> bool:
        """Whether `step`, which took the run from one fractional epoch to another, ends an interval."""
        if self.unit == "epoch":
            return math.floor(epoch / self.size + 1e-12) > math.floor(epoch_before / self.size + 1e-12)
        return self.unit == "step" and step % self.size == 0


def show_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def show_seconds(duration: float) -> str:
    minutes, rest = divmod(round(duration), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
