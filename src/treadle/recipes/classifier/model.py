"""The recipe's three networks: the default MLP, an ensemble of MLPs for tables, and a small CNN."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

EMBEDDING = 16
MIN_SHIFTED_SIDE = 16


def mlp(
    features: int = 256, classes: int = 10, hidden: Sequence[int] = (512, 512), dropout: float = 0.2
) -> nn.Sequential:
    """(batch, features) -> (batch, classes). Hidden layers have BatchNorm and ReLU; the first has dropout."""
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise([features, *hidden])):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
        if index == 0 and dropout:
            layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear([features, *hidden][-1], classes))


class MemberLinear(nn.Module):
    """A linear layer for each member: (members, batch, inputs) -> (members, batch, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class TableNet(nn.Module):
    """MLPs that train side by side. Their average varies far less than one of them does on a small table.

    numbers (batch, numbers), categories (batch, len(categories)) -> (members, batch, outputs)

    Each number also enters as `waves` cosines of learned frequency, with which an MLP fits thresholds more
    easily. `categories` gives each text column's count of known values; index 0, the unknown, embeds as zero.
    """

    offsets: Tensor

    def __init__(
        self,
        numbers: int,
        categories: Sequence[int],
        outputs: int,
        hidden: Sequence[int],
        dropout: float,
        members: int,
        waves: int,
    ) -> None:
        super().__init__()
        self.members = members
        self.frequency = self.phase = self.embedding = None
        if numbers and waves:
            self.frequency = nn.Parameter(torch.randn(members, 1, numbers * waves))
            self.phase = nn.Parameter(torch.rand(members, 1, numbers * waves) * 2 * math.pi)
        self.waves = waves
        size = min(EMBEDDING, max(categories, default=0))
        if categories:
            self.embedding = nn.Embedding(1 + sum(categories), size, padding_idx=0)
            with torch.no_grad():
                # Values of a large vocabulary are seen seldom, and their initial noise would stay.
                spread = torch.tensor([count**-0.5 for count in categories])
                self.embedding.weight[1:] *= spread.repeat_interleave(torch.tensor(categories))[:, None]
            self.register_buffer("offsets", torch.tensor([0, *categories[:-1]]).cumsum(0), persistent=False)

        widths = [numbers * (1 + waves) + size * len(categories), *hidden]
        layers: list[nn.Module] = []
        for index, (inputs, width) in enumerate(pairwise(widths)):
            layers += [MemberLinear(members, inputs, width), nn.ReLU()]
            if index == 0 and dropout:
                layers.append(nn.Dropout(dropout))
        self.layers = nn.Sequential(*layers, MemberLinear(members, widths[-1], outputs))

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        parts = [numbers]
        if self.embedding is not None:
            parts.append(self.embedding(torch.where(categories > 0, categories + self.offsets, 0)).flatten(1))
        parts = [part.expand(self.members, -1, -1) for part in parts]
        if self.frequency is not None and self.phase is not None:
            parts.append(0.5 * torch.addcmul(self.phase, numbers.repeat(1, self.waves), self.frequency).cos())
        return self.layers(torch.cat(parts, 2))


class ConvNet(nn.Module):
    """uint8 (batch, channels, height, width) -> (batch, classes). `mean` and `std` are per channel."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        classes: int,
        mean: Sequence[float],
        std: Sequence[float],
        channels: Sequence[int],
        hidden: Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).reshape(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).reshape(-1, 1, 1), persistent=False)
        colours, height, width = shape
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([colours, *channels]):
            layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
            if max(height, width) > 8:
                # Pooling first leaves BatchNorm and ReLU a quarter of the work.
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
                height, width = math.ceil(height / 2), math.ceil(width / 2)
            layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
        head = mlp(channels[-1] * height * width, classes, hidden, dropout=0)
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), *head)

    def forward(self, images: Tensor) -> Tensor:
        if self.training and min(images.shape[2:]) >= MIN_SHIFTED_SIDE:
            images = shift(images)
        return self.layers((images - self.mean) / self.std)


def shift(images: Tensor) -> Tensor:
    """Move each image by up to one pixel along each axis. Unlike a flip, that changes no image's class."""
    for axis in (2, 3):
        side = images.shape[axis]
        draw = torch.rand(len(images), 1, 1, 1, device=images.device)
        step = (draw < 1 / 6).long() - (draw > 5 / 6).long()
        position = torch.arange(side, device=images.device).reshape((side, 1) if axis == 2 else side)
        images = images.gather(axis, (position + step).clamp(0, side - 1).expand_as(images))
    return images


def make_model(assets: dict[str, Any]) -> nn.Module:
    """The network that a run's assets describe, with fresh weights."""
    networks: dict[str, Any] = {"generated": mlp, "table": TableNet, "images": ConvNet}
    return networks[assets["kind"]](**assets["model"])
