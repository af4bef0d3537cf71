"""Starts each query at a part, so that a short run need not discover by matching which query takes which."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.famos.layers import mlp

RADIUS = 0.06
CANDIDATES = 256


class Votes(NamedTuple):
    homes: Tensor
    """(B, T, 3): where each point puts the centre of its part at rest."""
    moving: Tensor
    """(B, T): the logit that the point moves at all."""


def _closeness(first: Tensor, second: Tensor) -> Tensor:
    """(B, A, C) from (B, A, 3) and (B, C, 3): a Gaussian of the distance."""
    return torch.cdist(first, second).square_().div_(-2 * RADIUS**2).clamp_(min=-30).exp_()


@torch.no_grad()
def clusters(homes: Tensor, weights: Tensor, count: int) -> Tensor:
    """(B, count, T): the share of each vote that each cluster takes, the heaviest cluster first.

    Each takes the votes around the densest spot of those that the clusters before it left over.
    """
    near = _closeness(homes[:, :: -(-homes.shape[1] // CANDIDATES)], homes)
    rows, shares = torch.arange(len(homes), device=homes.device), []
    for _ in range(count):
        around = near[rows, (weights[:, None] @ near.mT)[:, 0].argmax(1)]
        shares.append(weights * around)
        weights = weights * (1 - around.sqrt()) + 1e-6
    return torch.stack(shares, 1)


class Voting(nn.Module):
    """Points vote for their parts' centres, and each query but the first, the base's, takes one cluster of votes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.head = mlp(width, width, 4)
        self.seed = mlp(width + 9, 2 * width, width)
        self.log_sharpness = nn.Parameter(torch.full((3,), 2.5))

    def vote(self, tokens: Tensor, points: Tensor) -> Votes:
        """From tokens (B, T, D) at points (B, T, 3)."""
        output = self.head(self.norm(tokens)).float()
        return Votes(points + output[..., :3] / 4, 2 * output[..., 3])

    def forward(self, tokens: Tensor, points: Tensor, votes: Votes, count: int) -> tuple[Tensor, Tensor]:
        """What to add to `count` queries (B, Q, D), and where they lie (B, Q, 3)."""
        with torch.autocast(points.device.type, enabled=False):
            homes, moving = votes.homes.detach(), votes.moving.detach().sigmoid()
            shares = torch.cat([1 - moving[:, None], clusters(homes, moving, count - 1)], 1) + 1e-9
            mass = shares.sum(-1, keepdim=True)
            shares = shares / mass
            anchors = shares @ homes
            earlier = torch.ones(count, count, dtype=torch.bool, device=points.device).tril(-1)
            earlier[:, 0] = False
            gap = (anchors[:, :, None] - anchors[:, None]).norm(dim=-1).masked_fill(~earlier, 0.4).amin(-1, True)
            size = (200 * mass / points.shape[1]).log1p()
            summary = [shares @ self.norm(tokens).float(), 4 * anchors, 4 * shares @ points, size, 10 * gap - 2]
            summary.append(4 * shares @ moving[..., None] - 2)
        return self.seed(torch.cat(summary, -1)), anchors

    def prior(self, votes: Votes, anchors: Tensor) -> Tensor:
        """(B, T, Q), to add to the segmentation logits: still points go to the base, others to the nearest anchor."""
        sharpness = self.log_sharpness.exp()
        apart = ((votes.homes * sharpness)[:, :, None] - (anchors[:, 1:] * sharpness)[:, None]).square().sum(-1)
        moving = votes.moving[..., None]
        return torch.cat([F.logsigmoid(-moving), F.logsigmoid(moving) + (-3 * apart.log1p()).log_softmax(-1)], -1)
