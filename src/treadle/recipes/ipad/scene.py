"""What is measured in the training footage before training. It is stored with the run, and not among the weights,
so that weights taken to another machine do not bring the first machine's background along."""

import base64
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.media.images import Shape
from treadle.recipes.ipad.clips import Video

_SAMPLED_FRAMES = 2000


@dataclass(frozen=True)
class Scene:
    mean_frame: np.ndarray
    """uint8, (colours, H, W)"""
    spread: float
    """The root mean square distance of frames from the mean frame, in grey levels."""
    change: float
    """The same, from the frame before."""
    period: float | None
    """Frames in a cycle."""
    rate: float | None
    """Frames a second, if the footage says."""

    @classmethod
    def of(cls, videos: Sequence[Video], period: float | None) -> "Scene":
        # A random sample, since one at even steps may fall in with the cycle.
        random, share = np.random.default_rng(0), _SAMPLED_FRAMES / sum(map(len, videos))
        total, count, squares, changes = np.zeros(videos[0].frames.shape[1:]), 0, 0.0, 0.0
        for video in videos:
            frames = video.frames
            for index in 1 + np.flatnonzero(random.random(len(frames) - 1) < share):
                frame = frames[index].astype(float)
                total, count = total + frame, count + 1
                squares, changes = squares + (frame**2).mean(), changes + ((frame - frames[index - 1]) ** 2).mean()
        mean = total / count
        spread, change = (max(1.0, each) ** 0.5 for each in (squares / count - (mean**2).mean(), changes / count))
        return cls(mean.round().astype(np.uint8), float(spread), float(change), period, videos[0].rate)

    @property
    def shape(self) -> Shape:
        colours, height, width = self.mean_frame.shape
        return colours, height, width

    def rate_warning(self, path: object, rate: float | None) -> list[str]:
        """A line if footage runs at another frame rate, at which every cycle would seem too fast or too slow."""
        if rate and self.rate and abs(rate / self.rate - 1) > 0.05:
            return [f"{path} has {rate:.4g} frames a second, not {self.rate:.4g} as in training. Convert it."]
        return []

    def assets(self) -> dict[str, Any]:
        pixels = base64.b64encode(self.mean_frame.tobytes()).decode()
        return asdict(self) | {"mean_frame": {"shape": list(self.mean_frame.shape), "pixels": pixels}}

    @classmethod
    def from_assets(cls, assets: dict[str, Any], size: tuple[int, int]) -> "Scene":
        """`size` is `data.size`, which an override must not have changed."""
        if list(size) != (trained := assets["mean_frame"]["shape"][1:]):
            raise InputError(f"These weights are for data.size={trained}. Remove the override.")
        pixels = np.frombuffer(base64.b64decode(assets["mean_frame"]["pixels"]), np.uint8)
        return replace(cls(**assets), mean_frame=pixels.reshape(assets["mean_frame"]["shape"]))
