"""What `predict` keeps of a stream of scores, in memory that does not grow with its length."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

POINTS = 4000
WORST = 6


class Scored(NamedTuple):
    frame: int
    seconds: float | None
    score: float
    appearance: float
    timing: float
    phase: float | None
    errors: np.ndarray
    """Each pixel's, (H, W)."""

    @property
    def cause(self) -> str:
        return "timing" if self.timing > self.appearance else "appearance"


class Interval(NamedTuple):
    """Both ends are included."""

    first_frame: int
    last_frame: int
    first_second: float | None
    last_second: float | None
    peak_frame: int
    peak_score: float
    cause: str
    """The larger cue at the peak."""


def intervals(frames: Iterable[Scored], threshold: float, gap: int) -> Iterator[Interval]:
    """The stretches above the threshold. Fewer than `gap` frames below it do not end one."""
    flagged = (each for each in frames if each.score > threshold)
    following = next(flagged, None)
    while following:
        first = last = peak = following
        while (following := next(flagged, None)) and following.frame - last.frame <= gap:
            last, peak = following, following if following.score > peak.score else peak
        yield Interval(first.frame, last.frame, first.seconds, last.seconds, peak.frame, peak.score, peak.cause)


class Worst:
    """The highest scores, at least `gap` frames apart, so that they do not all show one moment."""

    def __init__(self, gap: int) -> None:
        self._gap = gap
        self._kept: list[Scored] = []

    def add(self, new: Scored) -> None:
        if self._kept and new.frame - self._kept[-1].frame < self._gap:
            new = max(self._kept.pop(), new, key=lambda each: each.score)
        self._kept.append(new)
        if len(self._kept) > WORST:
            del self._kept[int(np.argmin([each.score for each in self._kept]))]

    def frames(self) -> list[Scored]:
        """In the order of time."""
        return self._kept


class Curve:
    """Both cues over time. A long video's points each stand for several frames and keep their peak."""

    def __init__(self) -> None:
        self.count, self.timed, self._step = 0, True, 1
        self.points: list[tuple[float, ...]] = []
        """The last frame, its seconds, and the appearance and timing scores."""

    def add(self, new: Scored) -> None:
        if self.count == POINTS * self._step:
            self.points = [_peaks(*self.points[at : at + 2]) for at in range(0, POINTS, 2)]
            self._step *= 2
        point = (new.frame, new.seconds or 0.0, new.appearance, new.timing)
        self.points.append(_peaks(self.points.pop(), point) if self.count % self._step else point)
        self.count, self.timed = self.count + 1, self.timed and new.seconds is not None


def _peaks(*points: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(itertools.starmap(max, zip(*points, strict=True)))
