"""k-means over segment embeddings."""

import torch
from scipy.cluster import hierarchy
from torch import Tensor

_ROUNDS = 25
_CELLS = 1 << 24
"""The most distances that are held at once."""


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """For each of (points, width), the index of the nearest of (centres, width)."""
    squares = centres.square().sum(1)
    blocks = points.split(max(1, _CELLS // len(centres)))
    return torch.cat([torch.addmm(squares, block, centres.T, alpha=-2).argmin(1) for block in blocks])


def kmeans(points: Tensor, count: int) -> Tensor:
    """(count, width) centres by Lloyd's algorithm, from a fixed draw of the points. There must be enough of them."""
    drawn = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:count]
    centres = points[drawn.to(points.device)]
    for _ in range(_ROUNDS):
        owners = nearest(points, centres)
        sizes = owners.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_put_((owners,), points, accumulate=True)
        moved = torch.where(sizes > 0, sums / sizes.clamp(min=1), centres)
        if torch.equal(moved, centres):
            break
        centres = moved
    return centres


def merged_clusters(points: Tensor, count: int) -> list[int]:
    """Each point's cluster: k-means with four times as many centres, which Ward's method then merges."""
    if count == 1 or len(points) == 1:
        return [0] * len(points)
    centres = kmeans(points, min(4 * count, len(points)))
    groups = hierarchy.fcluster(hierarchy.ward(centres.cpu().numpy()), count, "maxclust")
    return groups[nearest(points, centres).cpu().numpy()].tolist()
