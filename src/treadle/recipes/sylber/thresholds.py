"""The segmenter's two thresholds, which follow the encoder as it learns."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from treadle.recipes.sylber.settings import Model

_MERGE_GAIN = 0.7
_SIDES = ("speech", "silence")
NORM_SUMS = [f"{side}{moment}" for side in _SIDES for moment in ("", "_norm", "_square")]


def crossing(speech_mean: float, speech_variance: float, silence_mean: float, silence_variance: float) -> float:
    """The norm between the two means at which their Gaussian densities are equal."""
    speech, silence = speech_variance + 1e-8, silence_variance + 1e-8
    if speech_mean <= 2 * silence_mean:
        # The encoder has not learnt silence yet. The crossing would lie amid the speech, and cut it at random.
        return max(speech_mean / 2, 1e-3)
    a = speech - silence
    b = 2 * (silence * speech_mean - speech * silence_mean)
    c = speech * silence_mean**2 - silence * speech_mean**2 - speech * silence * math.log(speech / silence)
    root = math.sqrt(max(b * b - 4 * a * c, 0))
    point = -2 * c / (b + root) if b > 0 else (root - b) / (2 * a)  # Each form where it does not cancel.
    return point if silence_mean < point < speech_mean else (silence_mean + speech_mean) / 2


def norm_sums(speech_norms: Tensor, silence_norms: Tensor, speech: Tensor, valid: Tensor) -> dict[str, Tensor]:
    """Each side's count, sum and sum of squares, per real frame. All arguments are (batch, time).

    They share one count, the frames, so their means over a step are the same however it is cut.
    """
    sides = (speech_norms, speech & valid), (silence_norms, ~speech & valid)
    sums = (torch.where(chosen, norms**power, 0).sum() for norms, chosen in sides for power in range(3))
    return {name: total / valid.sum() for name, total in zip(NORM_SUMS, sums, strict=True)}


class Thresholds(nn.Module):
    """Its buffers are all of its state. A threshold that the settings fix takes the place of the fitted one."""

    norms: Tensor
    """Mean and variance of the norms of speech, then of silence. They start at the published values."""
    cosine: Tensor

    def __init__(self, settings: Model) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("norms", torch.tensor([6.10, 0.87, 0.34, 0.34]))
        self.register_buffer("cosine", torch.tensor(0.8))

    @property
    def norm(self) -> float:
        return self.settings.norm_threshold or crossing(*self.norms.tolist())

    @property
    def merge(self) -> float:
        return self.settings.merge_threshold or float(self.cosine)

    def follow_norms(self, sums: Mapping[str, float], decay: float) -> None:
        """Move the means, and then the variances, toward those of `norm_sums`. A side without frames stays."""
        values = self.norms.view(2, 2).tolist()
        for side, moments in zip(_SIDES, values, strict=True):
            if sums[side] > 0:
                first, second = sums[f"{side}_norm"] / sums[side], sums[f"{side}_square"] / sums[side]
                moments[0] = mean = decay * moments[0] + (1 - decay) * first
                moments[1] = decay * moments[1] + (1 - decay) * max(second - 2 * mean * first + mean**2, 0)
        self.norms.copy_(torch.tensor(values).flatten())

    def follow_rate(self, found: float, wanted: float, gain: float = _MERGE_GAIN) -> None:
        """Lower the merge threshold if it gave too many segments, and raise it if too few."""
        if wanted > 0:
            # In log-odds, the rate's slope is moderate both for an untrained encoder, near 0, and for a trained one.
            excess = math.log(min(max(found / wanted, 0.5), 2))
            self.cosine.copy_((self.cosine.logit() - gain * excess).sigmoid().clamp(0.01, 0.9999))
