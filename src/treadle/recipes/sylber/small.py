"""An encoder that learns from scratch on a CPU.

Sylber's targets are means of the teacher's features, and the first teacher is the untrained student. So the
untrained features must already tell sounds apart: they are whitened log-mel frames. What is left to learn is
where to average them and where to fall silent, which a convolutional network decides.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.media.fbank import fbank
from treadle.recipes.sylber.frames import valid_frames

_BINS = 40
_FLOOR = 10.0
"""Of the log-mel energies of unit-variance audio. Below it lies only the hiss of the recording."""
_RIDGE = 0.1
"""Keeps the whitening from magnifying directions in which speech hardly varies."""


def _log_mel(samples: Tensor) -> Tensor:
    """(batch, time, 2, bins): the two 10 ms steps of each frame."""
    return fbank(samples, bins=_BINS).clamp(min=_FLOOR).unflatten(1, (-1, 2))


class _Block(nn.Module):
    """A residual convolution with three taps, as one matrix product: at this size that is twice as fast on a CPU."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(width)
        self.taps = nn.Linear(3 * width, width)

    def forward(self, hidden: Tensor, valid: Tensor) -> Tensor:
        time, step = hidden.shape[1], self.dilation
        padded = F.pad(self.norm(hidden) * valid, (0, 0, step, step))
        return hidden + F.silu(self.taps(torch.cat([padded[:, n * step : n * step + time] for n in range(3)], -1)))


def _sharpened(steps: Tensor) -> Tensor:
    """Move each of (batch, time) steps to a longer neighbour.

    Training needs a doubtful boundary spread over two frames, for its gradient. In use, the frame between them
    would resemble neither side, and become a segment of its own.
    """
    before, after = F.pad(steps[:, :-1], (1, 0)), F.pad(steps[:, 1:], (0, 1))
    back = steps * ((before > steps) & (before >= after))
    forth = steps * ((after > steps) & (after > before))
    return steps - back - forth + F.pad(back[:, 1:], (0, 1)) + F.pad(forth[:, :-1], (1, 0))


class SmallEncoder(nn.Module):
    mean: Tensor
    whitening: Tensor

    def __init__(self, width: int = 64, layers: int = 6) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(_BINS))
        self.register_buffer("whitening", torch.eye(_BINS))
        self.inlet = nn.Linear(2 * _BINS, width)
        self.blocks = nn.ModuleList(_Block(width, 2 ** (number % 3)) for number in range(layers))
        self.norm = nn.LayerNorm(width)
        self.outlet = nn.Linear(width, _BINS + 2)
        nn.init.zeros_(self.outlet.weight)
        nn.init.zeros_(self.outlet.bias)

    def fit(self, samples: Tensor, speech: Tensor) -> None:
        """Fit the whitening to the frames that the (batch, time) mask `speech` marks."""
        frames = _log_mel(samples).mean(2)[speech].double()
        variances, axes = torch.linalg.eigh(torch.cov(frames.T, correction=0))
        self.mean.copy_(frames.mean(0))
        self.whitening.copy_(axes * (variances + _RIDGE) ** -0.5 @ axes.T)

    def forward(self, samples: Tensor, frames: Tensor) -> Tensor:
        """(batch, samples) with margins, and each row's real frames, to (batch, time, 40)."""
        mels = _log_mel(samples) - self.mean
        valid = valid_frames(frames, mels.shape[1])
        hidden = self.inlet(mels.flatten(2) / 3)
        for block in self.blocks:
            hidden = block(hidden, valid[..., None])
        outputs = self.outlet(self.norm(hidden)).float()
        with torch.autocast(samples.device.type, enabled=False):  # Half precision cannot add up the distances.
            values = F.normalize(mels.mean(2) @ self.whitening, dim=-1) * _BINS**0.5 + outputs[..., 2:]
            # The offsets make the untrained encoder take every frame for speech, and average only a little.
            voiced = F.logsigmoid(outputs[..., 0] + 3)
            # Frames lie along a line, and average over their neighbours on it. A long step is a boundary.
            steps = F.softplus(outputs[..., 1] + 1) * valid
            places = (steps if self.training else _sharpened(steps)).cumsum(1)
            distances = (places[:, :, None] - places[:, None]).abs()
            scores = (voiced[:, None] - distances).clamp(min=-30).masked_fill(~valid[:, None], -torch.inf)
            pooled = scores.softmax(-1) @ values
            return voiced.exp()[..., None] * pooled
