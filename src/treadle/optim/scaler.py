"""Loss scaling for fp16, kept on the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

PATIENCE = 24
"""The overflows in a row that bringing the scale down may take."""


class LossScale:
    """Halves after an overflow and doubles after 2,000 clean steps, as `torch.amp.GradScaler` does."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 65536.0, dtype=torch.float32, device=device)
        self._clean = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        self._clean.add_(1).mul_(overflowed == 0)
        grows = self._clean >= 2000
        self.scale.mul_((1 - overflowed / 2) * (1 + grows)).clamp_(2.0**-14, 2.0**64)
        self._clean.mul_(~grows)

    def state(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "clean": self._clean}

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, value in saved.items():
            self.state()[name].copy_(value)
