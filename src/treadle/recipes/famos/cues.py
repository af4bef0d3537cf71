"""What geometry alone says about each point: its normal, its surroundings, and how the other states differ there.

Nothing here has weights or sees a label. B objects, S states, M points in a cloud, of which the first N are tokens.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

CUES = 26
_PAIRS = 1 << 24
"""Distances held at once."""


def nearest(points: Tensor, cloud: Tensor, distinct: Tensor, count: int) -> Tensor:
    """Offsets (B, N, count, 3) from points (B, N, 3) to their nearest among a cloud's first `distinct` (B,)."""
    repeats = torch.arange(cloud.shape[1], device=cloud.device) >= distinct[:, None]
    norms = (cloud.square().sum(-1) + 100 * repeats)[:, None]
    found = []
    for chunk in points.split(max(1, _PAIRS // norms.numel()), 1):
        distances = torch.baddbmm(norms, chunk, cloud.mT, alpha=-2)  # Less a constant for each row.
        found.append((distances.min(-1, True) if count == 1 else distances.topk(count, -1, False, False)).indices)
    index = torch.cat(found, 1)
    return cloud.gather(1, index.flatten(1)[..., None].expand(-1, -1, 3)).view(*index.shape, 3) - points[:, :, None]


def surfaces(points: Tensor, cloud: Tensor, distinct: Tensor, neighbours: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each (B, S, N, 3): unit normals that face the first camera, the neighbourhood's spreads from the least
    to the greatest, and the offset to its centroid, which is large at an edge."""
    offsets = nearest(points.flatten(0, 1), cloud.flatten(0, 1), distinct.flatten(), neighbours)
    centroid = offsets.mean(2, keepdim=True)
    variances, directions = torch.linalg.eigh((offsets - centroid).mT @ (offsets - centroid) / neighbours)
    normals = directions[..., 0] * torch.where(directions[..., 2:, 0] < 0, -1, 1)
    return normals.view_as(points), variances.clamp_min(1e-8).sqrt().view_as(points), centroid.view_as(points)


def upright(normals: Tensor) -> Tensor:
    """Rotations (B, 3, 3) whose rows are the object's right, up and front, given its normals (B, T, 3).

    Most faces of made things lie across three perpendicular directions. A search over the pitch and yaw of a
    level camera finds the three that most normals agree with, and a few Gauss-Newton steps then free the roll.
    """
    steps = (torch.arange(12, device=normals.device) + 0.5) * math.pi / 24
    pitch, yaw = torch.cartesian_prod(steps, steps - math.pi / 4).T
    up = torch.stack([torch.zeros_like(pitch), pitch.cos(), pitch.sin()], -1)
    right = torch.stack([yaw.cos(), -yaw.sin() * pitch.sin(), yaw.sin() * pitch.cos()], -1)
    frames = torch.stack([right, up, torch.linalg.cross(right, up)], 1)
    agreement = (normals @ frames.flatten(0, 1).T).square_().sub_(0.96).relu_().sum(1)
    turn = frames[agreement.unflatten(1, (-1, 3)).sum(-1).argmax(1)]
    identity = torch.eye(3, device=normals.device)
    for tolerance in (0.03, 0.015, 0.008, 0.004):
        local = normals @ turn.mT
        axes = local * (1 - (1 - local.square()) / tolerance).relu()  # The axis that a normal is near, weighted.
        support = axes.abs().sum(1)
        twist = torch.linalg.cross(axes, local).sum(1) / (support.sum(1, keepdim=True) - support + 1)
        turn = torch.linalg.matrix_exp(torch.linalg.cross(twist[:, None], identity[None])) @ turn
    return turn


def _differences(points: Tensor, normals: Tensor, cloud: Tensor, distinct: Tensor) -> Tensor:
    """(B, S, N, 11): the way to the nearest point of the most and of the least alike of the other states."""
    states = points.shape[1]
    if states == 1:
        return points.new_zeros(*points.shape[:3], 11)
    others = [(cloud.roll(shift, 1).flatten(0, 1), distinct.roll(shift, 1).flatten()) for shift in range(1, states)]
    offsets = torch.cat([nearest(points.flatten(0, 1), *other, 1) for other in others], 2).unflatten(0, (-1, states))
    order = offsets.norm(dim=-1).argsort(-1)
    ends = offsets.gather(3, torch.stack([order[..., 0], order[..., -1]], -1)[..., None].expand(-1, -1, -1, -1, 3))
    distance, off_plane = ends.norm(dim=-1), (ends * normals[..., None, :]).sum(-1).abs()
    scaled = [(20 * ends.flatten(3)).asinh(), (40 * distance).asinh() - 1, (100 * off_plane).asinh() - 1]
    return torch.cat([*scaled, torch.ones_like(points[..., :1])], -1)


def describe(
    points: Tensor, normals: Tensor, spreads: Tensor, centroid: Tensor, cloud: Tensor, distinct: Tensor
) -> Tensor:
    """(B, S, N, `CUES`), each of about unit size."""
    reach = spreads[..., 2:]
    unsigned = 2 * torch.cat([normals.square(), normals * normals.roll(1, -1)], -1)
    shape = torch.cat([3 * spreads[..., :2] / reach - 1, 2 * (30 * reach).log(), 2 * F.hardtanh(centroid / reach)], -1)
    return torch.cat([4 * points, unsigned, shape, _differences(points, normals, cloud, distinct)], -1)
