"""Clips of consecutive frames, for training and for scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from treadle.errors import InputError
from treadle.media.cache import Arrays


@dataclass(frozen=True)
class Video:
    """A video, or a stretch of one."""

    name: str
    store: Arrays | Sequence[np.ndarray]
    number: int
    span: range
    path: Path | None = None
    rate: float | None = None
    """Frames a second, if its file says."""
    phases: np.ndarray | None = None
    """For each frame of the whole video."""

    def __len__(self) -> int:
        return len(self.span)

    @property
    def frames(self) -> np.ndarray:
        """uint8, (N, colours, H, W). Looked up each time, so that thousands of videos need not all stay mapped."""
        return self.store[self.number][self.span.start : self.span.stop]


def hold_out(videos: Sequence[Video], fraction: float, cut: bool) -> tuple[list[Video], list[Video]]:
    """The training and the held-out footage: whole videos where there are enough, and else the end of each."""
    if cut and len(videos) < 2:
        raise InputError("The one training video is taken for one cycle, so none can be held out. Give more of them.")
    if cut or fraction * len(videos) >= 1:
        count = max(1, round(fraction * len(videos)))
        held = {int((index + 0.5) * len(videos) / count) for index in range(count)}
        return [v for index, v in enumerate(videos) if index not in held], [videos[index] for index in sorted(held)]
    borders = [(video, round((1 - fraction) * len(video))) for video in videos]
    return (
        [replace(v, name=f"The training part of {v.name}", span=v.span[:border]) for v, border in borders],
        [replace(v, name=f"The held-out end of {v.name}", span=v.span[border:]) for v, border in borders],
    )


def require_frames(name: object, count: int, frames: int) -> None:
    if count < frames:
        raise InputError(f"{name} has {count} frames, and a clip needs {frames} (model.frames). Give longer footage.")


class Clips:
    """An example is `frames`, uint8 (T, colours, H, W), the `place` in it of the frame that it stands for, and the
    `phase` of its middle frame, which is -1 if unknown.

    With `ends="omit"`, only middle frames have a clip. With "shift", every frame has the nearest clip that fits.
    With "wrap", each video is one cycle whose end joins its start, so that every phase is a target.
    """

    fingerprint: str | None = None

    def __init__(self, videos: Sequence[Video], frames: int, ends: str) -> None:
        for video in videos:
            require_frames(video.name, len(video), frames)
        self.videos, self.frames, self.ends = videos, frames, ends
        self._firsts = np.cumsum([0, *(len(video) - (frames - 1) * (ends == "omit") for video in videos)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        video, start, middle = self.videos[number], int(index - self._firsts[number]), self.frames // 2
        place = middle
        if self.ends == "shift":
            frame, start = start, min(max(0, start - middle), len(video) - self.frames)
            place = frame - start
        rows = np.arange(start, start + self.frames) % len(video)
        phase = -1.0 if video.phases is None else video.phases[video.span[rows[middle]]]
        return {"frames": torch.from_numpy(video.frames[rows]), "place": place, "phase": np.float32(phase)}
