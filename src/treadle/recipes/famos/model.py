"""The FAMOS network. B objects, S states, N tokens in each, Q queries of width D."""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.famos.geometry import MAX_JOINTS
from treadle.recipes.famos.layers import Layer, mlp
from treadle.recipes.famos.settings import Model
from treadle.recipes.famos.voting import Votes, Voting

QUERIES = MAX_JOINTS + 1


class Output(NamedTuple):
    logits: Tensor
    """(B, S, N, Q): which query owns each point."""
    kinds: Tensor
    """(B, Q, 3): logits of static, revolute and prismatic."""
    lines: Tensor
    """(B, Q, 6): a hinge's direction and moment."""
    directions: Tensor
    """(B, Q, 3): a slide's unit direction."""
    spans: Tensor
    """(B, Q): how far the joint moved between the states."""
    votes: list[Votes]

    def turned(self, turn: Tensor) -> "Output":
        """With every vector, as a row, multiplied by the rotations (B, 3, 3)."""
        return self._replace(
            lines=(self.lines.unflatten(-1, (2, 3)) @ turn[:, None]).flatten(2),
            directions=self.directions @ turn,
            votes=[Votes(votes.homes @ turn, votes.moving) for votes in self.votes],
        )


def waves(vectors: Tensor, octaves: int) -> Tensor:
    """[v, sin v, cos v, sin 2v, cos 2v, ...] of (..., 3)."""
    angles = vectors[..., None, :] * 2 ** torch.arange(octaves, device=vectors.device)[:, None]
    return torch.cat([vectors, torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)], -1)


class PointTokens(nn.Module):
    def __init__(self, features: int, octaves: int, width: int) -> None:
        super().__init__()
        self.octaves = octaves
        self.projection = nn.Linear(features + 2 * (3 + 6 * octaves), width)

    def forward(self, features: Tensor, points: Tensor, normals: Tensor) -> Tensor:
        return self.projection(torch.cat([features, waves(points, self.octaves), waves(normals, self.octaves)], -1))


class PartQueries(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = mlp(64, width, width)

    def forward(self, device: torch.device) -> Tensor:
        rates = torch.exp(-math.log(10_000) * torch.arange(32, device=device) / 32)
        angles = torch.arange(QUERIES, device=device)[:, None] / QUERIES * rates
        return self.mlp(torch.cat([angles.sin(), angles.cos()], -1))


class PairHead(nn.Sequential):
    """Linear, SiLU, Linear on [token, query] for every pair, without joining the pairs first."""

    def forward(self, tokens: Tensor, queries: Tensor) -> Tensor:  # type: ignore[override]
        first, activation, last = cast(tuple[nn.Linear, nn.Module, nn.Linear], self)
        for_tokens, for_queries = first.weight.chunk(2, 1)
        hidden = F.linear(tokens, for_tokens)[:, :, None] + F.linear(queries, for_queries, first.bias)[:, None]
        return last(activation(hidden))[..., 0]


class ArticulationTransformer(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        width, wide = shape.width, shape.expansion * shape.width
        self.point_encoder = PointTokens(shape.features, shape.octaves, width)
        self.part_query_embedding = PartQueries(width)
        self.layers = nn.ModuleList(
            Layer(width, shape.heads, shape.expansion, shape.locality) for _ in range(shape.layers)
        )
        self.voting = Voting(width) if shape.voting else None
        self.segmentation_head = PairHead(*mlp(2 * width, wide // 2, 1))
        self.revolute_plucker_head = mlp(width, wide, 6)
        self.prismatic_direction_head = mlp(width, wide, 3)
        self.joint_type_head = mlp(width, wide, 3)
        self.observed_articulation_span_head = mlp(width, wide // 2, 1)

    def forward(self, features: Tensor, points: Tensor, normals: Tensor) -> Output:
        """From features (B, S, N, C), and points and normals (B, S, N, 3)."""
        tokens = self.point_encoder(features, points, normals).to(points.dtype)
        queries = self.part_query_embedding(points.device).to(points.dtype).expand(len(points), -1, -1)
        anchors, flat, votes = points.new_zeros(len(points), QUERIES, 3), points.flatten(1, 2), []
        for number, layer in enumerate(self.layers, 1):
            tokens, queries = layer(tokens, queries, points, anchors)
            if self.voting:
                votes.append(self.voting.vote(tokens.flatten(1, 2), flat))
                if number == len(self.layers) - 1:
                    seeds, anchors = self.voting(tokens.flatten(1, 2), flat, votes[-1], QUERIES)
                    queries = queries + seeds
        logits = self.segmentation_head(tokens.flatten(1, 2), queries).float()
        if self.voting:
            logits = logits + self.voting.prior(votes[-1], anchors)
        return Output(
            logits.unflatten(1, points.shape[1:3]),
            self.joint_type_head(queries).float(),
            self.revolute_plucker_head(queries).float(),
            F.normalize(self.prismatic_direction_head(queries).float(), dim=-1),
            F.softplus(self.observed_articulation_span_head(queries).float()[..., 0]),
            votes,
        )
