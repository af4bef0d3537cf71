"""IPAD's network: a clip is encoded, its phase guessed, its tokens replaced from a memory, and the clip rebuilt."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.ipad.settings import Model
from treadle.recipes.ipad.swin import Size, VideoSwin, join

SHRINK = 5.0
"""In even shares of the memory: the published 0.0025 for 2,000 slots."""
BOOSTED = 1.5
"""In one phase's shares of the memory: the published 15 slots of 2,000 for 200 phases."""
HEAD_GRID = 4


def _normalised(convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels), nn.LeakyReLU(0.2))


class PhaseHead(nn.Module):
    """Where in the cycle a clip lies."""

    def __init__(self, width: int, grid: Size, hidden: Sequence[int], phases: int) -> None:
        super().__init__()
        self.convolution = _normalised(nn.Conv3d(width, width, 3, (1, 2, 2), 1))
        # The published flatten fits 256x256 frames only. Larger maps are pooled down to its 4x4.
        sides = [math.ceil(side / 2) for side in grid[1:]]
        rows, columns = kernel = [math.ceil(side / HEAD_GRID) for side in sides]
        self.pool = nn.AvgPool2d((rows, columns), ceil_mode=True) if max(kernel) > 1 else nn.Identity()
        widths = [width * grid[0] * math.ceil(sides[0] / rows) * math.ceil(sides[1] / columns), *hidden]
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.classifier = nn.Sequential(*layers, nn.Linear(widths[-1], phases))

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T', H', W', C) to logits, (B, phases)."""
        maps = self.convolution(tokens.movedim(-1, 1)).flatten(1, 2)
        return self.classifier(self.pool(maps).flatten(1))


class Memory(nn.Module):
    """Replaces each token by a sparse mixture of learned normal ones, favouring those of its clip's phase."""

    def __init__(self, slots: int, width: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.empty(slots, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, tokens: Tensor, phase_logits: Tensor | None) -> tuple[Tensor, Tensor]:
        """Tokens (B, N, C) and logits (B, phases) to new tokens and their weights, (B, N, slots)."""
        logits = F.linear(tokens, self.slots).float()
        if phase_logits is not None:
            # For a positive logit this is the published product, which would push a negative one down.
            logits = logits + logits.abs() * self._boost(phase_logits)[:, None]
        weights = logits.softmax(-1)
        # The published relu(w - t) * w / |w - t| is this cut. A token that it would leave empty, and so without
        # a gradient, keeps all its weights.
        kept = weights > SHRINK / len(self.slots)
        weights = weights * (kept | ~kept.any(-1, keepdim=True))
        weights = weights / weights.sum(-1, keepdim=True)
        return weights @ self.slots, weights

    def _boost(self, phase_logits: Tensor) -> Tensor:
        """(B, slots): the likeliest phase's probability at that phase's slots, which lie on a circle."""
        slots, phases = len(self.slots), phase_logits.shape[1]
        probability, phase = phase_logits.float().softmax(1).max(1, keepdim=True)
        reach = int(BOOSTED * slots / phases / 2)
        offset = torch.arange(slots, device=phase.device) - phase * slots // phases
        return probability * ((offset + reach) % slots <= 2 * reach)


class Unpatch(nn.Module):
    """A transposed convolution whose kernel is its stride, as one matrix product."""

    def __init__(self, width: int, colours: int, patch: Size) -> None:
        super().__init__()
        self.linear, self.patch = nn.Linear(width, colours * math.prod(patch)), patch
        nn.init.zeros_(self.linear.weight)

    def forward(self, maps: Tensor) -> Tensor:
        tiles = self.linear(maps.movedim(1, -1)).unflatten(-1, (math.prod(self.patch), -1))
        return join(tiles, self.patch).movedim(-1, 1)


def make_decoder(widths: Sequence[int], scale: Size) -> nn.Sequential:
    """Layers that enlarge by `scale`. Each doubles what is left to double, and the last does the rest."""

    def enlarging(inputs: int, outputs: int, stride: Size) -> nn.ConvTranspose3d:
        t, h, w = stride
        return nn.ConvTranspose3d(inputs, outputs, 3, (t, h, w), 1, (t - 1, h - 1, w - 1))

    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        stride = [2 - left % 2 for left in scale]
        layers.append(_normalised(enlarging(inputs, outputs, stride)))
        scale = [left // done for left, done in zip(scale, stride, strict=True)]
    last = enlarging if max(scale) <= 2 else Unpatch  # A kernel of 3 would leave holes.
    return layers.append(last(widths[-2], widths[-1], scale))


class Rebuilt(NamedTuple):
    clips: Tensor
    """(B, colours, T, H, W)"""
    weights: Tensor | None
    """(B, tokens, slots), if there is a memory."""
    phase_logits: Tensor | None
    """(B, phases), if the footage has a cycle."""


class Network(nn.Module):
    """The whole model, for frames of `shape`: colours, height and width."""

    def __init__(self, model: Model, shape: Sequence[int], periodic: bool) -> None:
        super().__init__()
        colours, sides = shape[0] + (model.motion_share(periodic) > 0), shape[1:]
        self.encoder = VideoSwin(
            colours, model.patch, model.width, model.depths, model.heads, model.window, model.drop_path, model.lora_rank
        )
        width, merged = self.encoder.width, 2 ** (len(model.depths) - 1)
        scale = model.patch[0], model.patch[1] * merged, model.patch[2] * merged
        grid = [-(-side // step) for side, step in zip((model.frames, *sides), scale, strict=True)]
        self.phase_head = PhaseHead(width, grid, model.phase_hidden, model.phases) if periodic else None
        self.memory = Memory(model.mem_dim, width) if model.mem_dim else None
        self.decoder = make_decoder([width, *model.decoder, colours], scale)
        self.bounded = not model.background

    def forward(self, clips: Tensor) -> Rebuilt:
        """`clips` are (B, colours, T, H, W)."""
        tokens = self.encoder(clips)
        phase_logits = self.phase_head(tokens) if self.phase_head else None
        weights = None
        if self.memory:
            recalled, weights = self.memory(tokens.flatten(1, 3), phase_logits)
            tokens = recalled.view(tokens.shape)
        frames, height, width = clips.shape[2:]
        rebuilt = self.decoder(tokens.movedim(-1, 1))[..., :frames, :height, :width].float()
        return Rebuilt(rebuilt.tanh() if self.bounded else rebuilt, weights, phase_logits)
