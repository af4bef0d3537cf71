"""Continuous integrate-and-fire: from a weight for each frame to a vector for each token."""

import torch
from torch import Tensor, nn

from treadle.recipes.paraformer.sanm import over_time


class Predictor(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cif_conv1d = nn.Conv1d(width, width, 3)
        self.cif_output = nn.Linear(width, 1)

    def forward(self, encoded: Tensor, mask: Tensor) -> Tensor:
        """The share of a token that each frame holds, as (batch, frames) in at least fp32."""
        with torch.autocast(encoded.device.type, enabled=False):
            hidden = over_time(self.cif_conv1d, encoded.to(self.cif_output.weight.dtype)).relu()
            weights = (self.cif_output(hidden).sigmoid() * mask)[..., 0]
        return weights.to(torch.promote_types(weights.dtype, torch.float32))


def integrate(encoded: Tensor, weights: Tensor, tokens: int) -> Tensor:
    """(batch, tokens, width). Laid end to end, the weights cover a line, and token k pools what lies in [k, k + 1]."""
    borders = nn.functional.pad(weights.cumsum(1), (1, 0))[:, None]
    reached = (borders - torch.arange(tokens, device=weights.device)[:, None]).clamp(0, 1)
    with torch.autocast(encoded.device.type, enabled=False):
        return (reached.diff(dim=2) @ encoded.to(weights.dtype)).to(encoded.dtype)
