"""A generated production line. A belt brings a part, a press comes down on it, and a probe checks it from the side.

`python -m treadle.recipes.ipad.line FOLDER [LINE]` writes its footage as video files.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

CYCLE = 48
"""Frames in an average cycle."""
APPEARANCE_FAULTS = ("missing", "tilted", "stained", "debris")
TIMING_FAULTS = ("stall", "reversal", "skip")
SKIP_MARGIN = 4
"""A skipped stage takes no time, so this many frames on either side of the jump count as faulty."""

_PRESS, _PROBE = 0.4, 0.7  # The phases at which these stages start.
_WIDTH, _BELT, _PITCH = 4 / 3, 0.72, 1.0  # Lengths are in frame heights.

Value = float | np.ndarray
"""One for all frames, or one for each: (N, 1, 1)."""


class Take(NamedTuple):
    """One stretch of footage."""

    frames: np.ndarray
    """uint8, (N, 1, H, W)"""
    cycles: np.ndarray
    """(N,): how far the machine's program has run."""
    faulty: np.ndarray
    """bool, (N,)"""
    fault: str | None


def _stroke(phase: np.ndarray, start: float, end: float) -> np.ndarray:
    """From 0 to 1 and back."""
    return np.sin(np.pi * ((phase - start) / (end - start)).clip(0, 1)) ** 2


class Line:
    """One machine, whose proportions and shades follow from the seed."""

    def __init__(self, seed: int, size: tuple[int, int] = (48, 64)) -> None:
        self.seed, self.pixel = seed, 1 / size[0]
        self.y = ((np.arange(size[0]) + 0.5) / size[0])[:, None]
        self.x = (np.arange(size[1]) + 0.5) / size[1] * _WIDTH
        random = np.random.default_rng([seed, 0])
        self.station, self.half_part = random.uniform(0.55, 0.75), random.uniform(0.13, 0.17)
        self.part_shade, self.tool_shade = random.uniform(0.7, 0.85), random.uniform(0.08, 0.18)
        waves = random.normal(0, 7, (12, 3))
        self.wall = 0.45 + 0.02 * np.sum([np.sin(a * self.x + b * self.y + c) for a, b, c in waves], 0)

    def normal(self, videos: int = 5, frames: int = 12 * CYCLE) -> list[Take]:
        return [self.take(index, frames) for index in range(videos)]

    def tests(self, each: int = 3, frames: int = 4 * CYCLE) -> list[Take]:
        """Videos with one fault, `each` of a kind, and as many with none."""
        faults = [*APPEARANCE_FAULTS, *TIMING_FAULTS, None] * each
        return [self.take(1000 + index, frames, fault) for index, fault in enumerate(faults)]

    def take(self, number: int, frames: int, fault: str | None = None) -> Take:
        """A fault needs at least four cycles' worth of frames."""
        random = np.random.default_rng([self.seed, 1, number])
        cycles, faulty = self._program(random, frames, fault)
        parts = random.normal(0, [0.006, 0.02], (int(cycles.max()) + 4, 2))  # Each one's offset and shade.
        picture = self._draw(cycles, parts)
        if fault in APPEARANCE_FAULTS:
            flawed = self._draw(cycles, parts, fault, random)
            faulty, picture = (abs(flawed - picture) > 0.1).mean((1, 2)) > 0.001, flawed
        time = np.arange(frames)[:, None, None]
        level, slope = (np.sin(2 * np.pi * (time / random.uniform(200, 600) + random.random())) for _ in range(2))
        light = 1 + 0.06 * level + 0.03 * slope * (2 * self.x / _WIDTH - 1)
        picture = picture * light + 0.02 * random.standard_normal(picture.shape, np.float32)
        return Take((255 * picture).round().clip(0, 255).astype(np.uint8)[:, None], cycles, faulty, fault)

    def _program(self, random: np.random.Generator, frames: int, fault: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The cycles run by each frame, and the frames of a timing fault."""
        ends = np.cumsum(CYCLE * random.uniform(0.9, 1.1, frames // CYCLE * 2 + 5))
        pace, faulty = np.ones(frames), np.zeros(frames, bool)
        start = random.integers(CYCLE, 2 * CYCLE)
        if fault in ("stall", "reversal"):
            during = slice(start, start + random.integers(CYCLE // 3, CYCLE * 3 // 4))
            pace[during], faulty[during] = 0 if fault == "stall" else -1, True
        cycles = np.interp(ends[0] + random.uniform(0, CYCLE) + pace.cumsum(), ends, np.arange(len(ends)))
        if fault == "skip":
            jump = np.argmax(cycles >= 2 + _PRESS)
            cycles[jump:] += _PROBE - _PRESS
            faulty[jump - SKIP_MARGIN : jump + SKIP_MARGIN] = True
        return cycles, faulty

    def _box(self, x: Value, y: Value, half_width: Value, half_height: Value, angle: Value = 0.0) -> np.ndarray:
        """How much of each pixel a rectangle covers."""
        across, down = self.x - x, self.y - y
        if np.any(angle):
            cos, sin = np.cos(angle), np.sin(angle)
            across, down = across * cos + down * sin, down * cos - across * sin
        pairs = (across, half_width), (down, half_height)
        wide, tall = (((half - abs(at)) / self.pixel + 0.5).clip(0, 1).astype(np.float32) for at, half in pairs)
        return wide * tall

    def _draw(
        self, cycles: np.ndarray, parts: np.ndarray, fault: str | None = None, random: np.random.Generator | None = None
    ) -> np.ndarray:
        """(N, H, W) in even light, from 0 to 1."""
        cycles = cycles[:, None, None]
        count, phase = cycles.astype(int), cycles % 1
        moved = (1 - np.cos(np.pi * (phase / _PRESS).clip(0, 1))) / 2
        picture = np.tile(self.wall.astype(np.float32), (len(cycles), 1, 1))
        a, b, c = random.uniform(-1, 1, 3) if random else (0, 0, 0)

        def paint(cover: np.ndarray, shade: Value) -> None:
            picture[:] += cover * (np.asarray(shade, np.float32) - picture)

        slats = 0.25 + 0.06 * np.sin(2 * np.pi * 3 * (self.x / _PITCH - moved))
        paint(self._box(0, _BELT + 0.05, 2, 0.05), slats)
        for ahead in (-1, 0, 1):
            number = count - ahead
            offset, shade = np.moveaxis(parts[number + 1], -1, 0)
            x, y = self.station + (moved - 1 + ahead) * _PITCH + offset, _BELT - 0.1
            hit = number == 2
            angle = hit * (fault == "tilted") * np.copysign(0.3 + 0.3 * abs(a), a)
            there = ~(hit & (fault == "missing"))
            paint(there * self._box(x, y, self.half_part, 0.1, angle), self.part_shade + shade)
            paint(there * self._box(x, y, 0.03, 0.03, angle), 0.3)
            if fault == "stained":
                paint(hit * self._box(x + np.copysign(0.08, a), y + 0.04 * b, 0.04, 0.045 + 0.01 * c), 0.3)
        tip = 0.2 + (_BELT - 0.4) * _stroke(phase, _PRESS, _PROBE)
        paint(self._box(self.station, 0, 0.03, tip), self.tool_shade)
        paint(self._box(self.station, tip - 0.04, 0.12, 0.04), self.tool_shade)
        reach = 0.1 + (_WIDTH - 0.1 - self.station - self.half_part) * _stroke(phase, _PROBE, 1)
        paint(self._box(_WIDTH, _BELT - 0.26, reach, 0.025), 0.9)
        paint(self._box(_WIDTH - reach, _BELT - 0.26, 0.025, 0.05), self.tool_shade)
        if fault == "debris":  # It falls through the picture, turning.
            fallen = (cycles - 1.8) * (1.2 + 0.3 * b)
            paint(self._box(_WIDTH * (0.5 + 0.4 * a), fallen, 0.06, 0.035, 4 * fallen), 0.1 if c < 0 else 0.9)
        return picture


def write(folder: Path, seed: int = 0) -> None:
    """Write `normal/`, `test/` and `labels/` into a new folder."""
    from treadle.media.video import write_video

    line = Line(seed, (144, 192))
    for name in ("normal", "test", "labels"):
        (folder / name).mkdir(parents=True)
    for index, take in enumerate(line.normal()):
        write_video(folder / "normal" / f"{index}.mp4", take.frames)
    for take in line.tests(each=1):
        write_video(folder / "test" / f"{take.fault or 'sound'}.mp4", take.frames)
        np.save(folder / "labels" / f"{take.fault or 'sound'}.npy", take.faulty)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or Path(sys.argv[1]).exists() or not all(map(str.isdecimal, sys.argv[2:])):
        sys.exit("Give a folder that does not exist yet and, if you like, the line's number.")
    write(Path(sys.argv[1]), *map(int, sys.argv[2:]))
