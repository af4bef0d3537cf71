"""The Video Swin encoder (Liu et al., 2022), with optional LoRA on its queries and values."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Size = Sequence[int]
"""Time, height and width."""


def split(x: Tensor, size: Size, fill: float = 0) -> Tensor:
    """(B, T, H, W, C) as tiles of `size`, padded at the far ends: (B, T', H', W', positions in a tile, C)."""
    t, h, w = size
    if any(padding := [-have % want for have, want in zip(x.shape[1:4], size, strict=True)]):
        x = F.pad(x, (0, 0, 0, padding[2], 0, padding[1], 0, padding[0]), value=fill)
    x = x.unflatten(3, (-1, w)).unflatten(2, (-1, h)).unflatten(1, (-1, t))
    return x.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4, 6)


def join(tiles: Tensor, size: Size) -> Tensor:
    """The inverse of `split`, with its padding still on."""
    return tiles.unflatten(4, tuple(size)).permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)


def _grid(size: Size, device: torch.device) -> Tensor:
    """The coordinates of each position, (T, H, W, 3)."""
    return torch.stack(torch.meshgrid([torch.arange(side, device=device) for side in size], indexing="ij"), -1)


class LowRank(nn.Module):
    """A LoRA update, which starts at zero."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, width).uniform_(-(width**-0.5), width**-0.5))
        self.up = nn.Parameter(torch.zeros(width, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down), self.up)


class WindowAttention(nn.Module):
    """Attention within 3D windows, with a learned bias for each offset between two tokens."""

    def __init__(self, width: int, heads: int, window: Size, shifted: bool, lora_rank: int) -> None:
        super().__init__()
        self.heads, self.window, self.shifted = heads, window, shifted
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.offset_bias = nn.Parameter(torch.empty(math.prod(2 * side - 1 for side in window), heads))
        nn.init.trunc_normal_(self.offset_bias, std=0.02)
        self.lora = nn.ModuleDict({name: LowRank(width, lora_rank) for name in ("query", "value") if lora_rank})

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, H, W, C) to the same."""
        size = x.shape[1:4]
        window = [min(pair) for pair in zip(self.window, size, strict=True)]
        shift = [side // 2 if self.shifted and side < whole else 0 for side, whole in zip(window, size, strict=True)]
        tiles = split(x.roll([-by for by in shift], (1, 2, 3)) if any(shift) else x, window)
        tokens = tiles.flatten(1, 3)  # (B, windows, positions, C)
        q, k, v = self.qkv(tokens).chunk(3, -1)
        if self.lora:
            q, v = q + self.lora["query"](tokens), v + self.lora["value"](tokens)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(2, 3).flatten(1, 2) for each in (q, k, v))
        bias = self._bias(size, window, shift, x.device).flatten(0, 1)[None].to(q.dtype)
        mixed = F.scaled_dot_product_attention(q, k, v, bias).unflatten(1, (-1, self.heads))
        x = self.proj(join(mixed.transpose(2, 3).reshape(tiles.shape), window)[:, : size[0], : size[1], : size[2]])
        return x.roll(shift, (1, 2, 3)) if any(shift) else x

    def _bias(self, size: Size, window: Size, shift: Size, device: torch.device) -> Tensor:
        """(windows, heads, positions, positions). It parts the tokens that only rolling or padding brought together."""
        places, grid = _grid(window, device).flatten(0, 2), _grid(size, device)
        row = region = torch.zeros((), dtype=torch.long, device=device)
        for axis, side in enumerate(self.window):
            row = row * (2 * side - 1) + places[:, None, axis] - places[None, :, axis] + side - 1
            region = 2 * region + (grid[..., axis] >= size[axis] - shift[axis])
        region = split(region[None, ..., None], window, fill=-1).flatten(0, 3)
        return F.embedding(row, self.offset_bias).permute(2, 0, 1) - 100.0 * (region != region.mT)[:, None]


class Block(nn.Module):
    """Window attention and an MLP, each after a LayerNorm, with stochastic depth."""

    def __init__(self, width: int, attention: WindowAttention, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(width), attention, nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.drop_path = drop_path

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._dropped(self.attention(self.norm1(x)))
        return x + self._dropped(self.mlp(self.norm2(x)))

    def _dropped(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1, 1, 1), self.drop_path)


class Merge(nn.Module):
    """(B, T, H, W, C) to (B, T, H/2, W/2, 2C)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.reduction = nn.LayerNorm(4 * width), nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduction(self.norm(split(x, (1, 2, 2)).flatten(4)))


class VideoSwin(nn.Module):
    """Stages of blocks, each on a map of half the height and width and twice the channels of the one before."""

    def __init__(
        self,
        colours: int,
        patch: Size,
        width: int,
        depths: Sequence[int],
        heads: int,
        window: Size,
        drop_path: float = 0.0,
        lora_rank: int = 0,
    ) -> None:
        super().__init__()
        self.patch = patch
        # The same map as a convolution whose stride is its kernel, and much faster on a CPU.
        self.embed = nn.Linear(colours * math.prod(patch), width)
        self.layers = nn.Sequential()
        rates = (drop_path * index / max(1, sum(depths) - 1) for index in range(sum(depths)))
        for stage, depth in enumerate(depths):
            if stage:
                self.layers.append(Merge(width))
                width, heads = 2 * width, 2 * heads
            for index in range(depth):
                attention = WindowAttention(width, heads, window, index % 2 == 1, lora_rank)
                self.layers.append(Block(width, attention, next(rates)))
        self.norm, self.width = nn.LayerNorm(width), width
        if lora_rank:
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(".lora." in name)

    def forward(self, clips: Tensor) -> Tensor:
        """(B, colours, T, H, W) to tokens, (B, T', H', W', C)."""
        return self.norm(self.layers(self.embed(split(clips.movedim(1, -1), self.patch).flatten(4))))
