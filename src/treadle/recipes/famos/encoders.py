"""From clouds to the transformer's inputs, with point features from one of three places."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

import treadle
from treadle.imports import imported
from treadle.recipes.famos import cues
from treadle.recipes.famos.layers import mlp
from treadle.recipes.famos.settings import Model


class Encoded(NamedTuple):
    features: Tensor
    points: Tensor
    normals: Tensor
    turn: Tensor | None
    """(B, 3, 3): the rotation that `align` gave the points and normals."""


class Encoder(nn.Module):
    """`learned` is a small network on geometric cues. An import path makes a module that stays frozen."""

    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.shape = shape
        self.learned = mlp(cues.CUES, 2 * shape.features, shape.features) if shape.encoder == "learned" else None
        self.frozen: nn.Module | None = None
        if shape.encoder not in ("learned", "precomputed"):
            self.frozen = imported(shape.encoder, "model.encoder")()
            if not isinstance(self.frozen, nn.Module):
                raise treadle.InputError(f"model.encoder: {shape.encoder}() must return a torch.nn.Module.")
            self.frozen.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Encoder":
        """Nothing here has a training mode, and the frozen module must not enter its own."""
        return super().train(False)

    def forward(self, batch: Mapping[str, Tensor], tokens: int) -> Encoded:
        """For the first `tokens` points of each of the batch's clouds (B, S, M, 3)."""
        cloud, distinct, turn = batch["cloud"], batch["distinct"], None
        with torch.autocast(cloud.device.type, enabled=False):
            normals, spreads, centroid = cues.surfaces(cloud[:, :, :tokens], cloud, distinct, self.shape.neighbours)
            if self.shape.align:
                turn = cues.upright(normals.flatten(1, 2))
                cloud, normals, centroid = (vectors @ turn.mT[:, None] for vectors in (cloud, normals, centroid))
            points = cloud[:, :, :tokens]
            described = cues.describe(points, normals, spreads, centroid, cloud, distinct) if self.learned else None
        if self.learned:
            return Encoded(self.learned(described), points, normals, turn)
        features = (
            self._from_frozen(self.frozen, batch["cloud"], tokens) if self.frozen is not None else batch["features"]
        )
        return Encoded(features, points, normals, turn)

    @torch.no_grad()
    def _from_frozen(self, module: nn.Module, cloud: Tensor, tokens: int) -> Tensor:
        states = cloud.flatten(0, 1)
        low, high = states.aminmax(dim=1, keepdim=True)
        states = (states - (low + high) / 2) * 1.8 / (high - low).amax(-1, keepdim=True).clamp_min(1e-6)
        features, wanted = module(states, states[:, :tokens]), (len(states), tokens, self.shape.features)
        if (found := tuple(getattr(features, "shape", ()))) != wanted:
            raise treadle.InputError(
                f"model.encoder returned the shape {found}, but must return (clouds, points, model.features), "
                f"here {wanted}. Set model.features to the size of its features."
            )
        return features.unflatten(0, cloud.shape[:2])
