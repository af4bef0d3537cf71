"""The 50 Hz grid that all encoders share, and the scaling of their input."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

RATE = 16000
HOP = 320
FRAME_RATE = RATE // HOP
MARGIN = 160
"""Zeros at each end of the input, with which F * HOP samples give exactly F frames."""
LONGEST = 36 * FRAME_RATE
"""The most frames that are encoded as one piece. Longer files are cut."""


class Level(NamedTuple):
    """A whole recording's mean and deviation, so that a crop of silence stays quiet."""

    mean: float
    deviation: float
    samples: float

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray]) -> "Level":
        count, total, squares = 0, 0.0, 0.0
        for block in blocks:
            exact = block.astype(np.float64)
            count, total = count + len(exact), total + float(exact.sum())
            squares += float(np.einsum("i,i", exact, exact))  # BLAS would leave its threads spinning beside torch's.
        mean = total / max(count, 1)
        return cls(mean, max(squares / max(count, 1) - mean**2, 1e-14) ** 0.5, count)

    def normalise(self, samples: np.ndarray) -> np.ndarray:
        return (samples - np.float32(self.mean)) / np.float32(self.deviation)


def valid_frames(frames: Tensor, longest: int) -> Tensor:
    """(batch,) lengths to a (batch, longest) mask that is false for padding."""
    return torch.arange(longest, device=frames.device) < frames[:, None]
