"""What is measured in the training footage before training. It is stored with the run, and not among the weights,
so that weights taken to another machine do not bring the first machine's background along."""

import base64
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from treadle.errors import InputError
from treadle.media.images import Shape
from treadle.recipes.ipad.clips import Clips
from treadle.recipes.ipad.motion import speeds

_SAMPLED_CLIPS = 400
_USUAL = 0.8


@dataclass(frozen=True)
class Scene:
    mean_frame: np.ndarray
    """uint8, (colours, H, W)"""
    spread: float
    """The root mean square distance of frames from the mean frame, in grey levels."""
    speed: float
    """The root mean square speed of their pixels."""
    top_speed: float
    """The fastest usual one: four fifths of the sum of squared speeds lie below it."""
    period: float | None
    """Frames in a cycle."""
    rate: float | None
    """Frames a second, if the footage says."""

    @classmethod
    def of(cls, clips: Clips, period: float | None) -> "Scene":
        # A random sample, since one at even steps may fall in with the cycle.
        sample = np.sort(np.random.default_rng(0).permutation(len(clips))[:_SAMPLED_CLIPS])
        total, squares, moving = torch.zeros((), dtype=torch.float64), 0.0, []
        for index in sample.tolist():
            frames = clips[index]["frames"]
            total, squares = total + frames.double().mean(0), squares + float(frames.double().square().mean())
            step = math.ceil(frames.shape[-1] / 64)
            moving.append(speeds(frames[None])[0, ::step, ::step].flatten().clone())
        mean, energies = (total / len(sample)).numpy(), np.sort(torch.cat(moving).double().square().numpy())
        spread = max(1.0, squares / len(sample) - float((mean**2).mean())) ** 0.5
        top = energies[energies.cumsum().searchsorted(_USUAL * energies.sum())]
        speed, top_speed = (max(1e-4, float(each)) ** 0.5 for each in (energies.mean(), top))
        return cls(mean.round().astype(np.uint8), spread, speed, top_speed, period, clips.videos[0].rate)

    @property
    def shape(self) -> Shape:
        colours, height, width = self.mean_frame.shape
        return colours, height, width

    def check_rate(self, path: object, rate: float | None) -> None:
        """Refuse footage of another frame rate, at which every cycle would seem too fast or too slow."""
        if rate and self.rate and abs(rate / self.rate - 1) > 0.05:
            raise InputError(
                f"{path} has {rate:.4g} frames a second, not {self.rate:.4g} as in training. Convert it, as with "
                f"ffmpeg's -r {self.rate:.4g}, or set data.any_rate=true if only the file's stated rate is off."
            )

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
