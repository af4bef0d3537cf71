"""The transformer's layer. Names follow the published weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS = ("statewise", "part_query", "global")
PLACE = 4
"""Channels of each head that `locality` takes for positions."""


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class HeadNorm(nn.Module):
    """Gives each head's vector a length of sqrt(size), times a learned gain."""

    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(heads, size))

    def forward(self, x: Tensor) -> Tensor:
        scale = (torch.linalg.vecdot(x, x) / x.shape[-1] + 1e-12).rsqrt()
        return (x * scale[..., None] * self.gamma).to(x.dtype)


class Gate(nn.Module):
    """GEGLU."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.proj = nn.Linear(width, 2 * hidden)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, -1)
        return value * F.gelu(gate)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.net = nn.Sequential(Gate(width, hidden), nn.Identity(), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class Layer(nn.Module):
    """Attention within each state, among the queries, and over everything; then the two feed-forward networks.

    With `locality`, a head's scores also fall with the squared distance, at a learned rate along each axis, and
    the head reports where it looked. Both ride in channels of q, k and v, so the fused kernels still apply.
    """

    def __init__(self, width: int, heads: int, expansion: int, locality: bool) -> None:
        super().__init__()
        self.heads, size = heads, width // heads - PLACE * locality
        for step in STEPS:
            self.add_module(f"{step}_prenorm", nn.LayerNorm(width))
            self.add_module(f"{step}_qkv_projection", nn.Linear(width, 3 * heads * size, bias=False))
            self.add_module(f"{step}_query_norm", HeadNorm(heads, size))
            self.add_module(f"{step}_key_norm", HeadNorm(heads, size))
            self.add_module(f"{step}_output_projection", nn.Linear(width, width))
        self.part_query_feed_forward_norm = nn.LayerNorm(width)
        self.part_query_feed_forward = FeedForward(width, expansion * width)
        self.point_token_feed_forward_norm = nn.LayerNorm(width)
        self.point_token_feed_forward = FeedForward(width, expansion * width)
        # Heads start at reaches from a third of the object to a twelfth, each axis its own.
        sharpness = torch.linspace(1, 2.5, heads)[:, None] + 0.5 * torch.randn(len(STEPS), heads, 3)
        self.log_sharpness = nn.Parameter(sharpness) if locality else None

    def attend(self, step: str, x: Tensor, places: Tensor) -> Tensor:
        """One residual step over tokens (B, T, D) that lie at `places` (B, T, 3)."""

        def own(name: str) -> nn.Module:
            return getattr(self, f"{step}_{name}")

        q, k, v = own("qkv_projection")(own("prenorm")(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k, scale = own("query_norm")(q), own("key_norm")(k), v.shape[-1] ** -0.5
        if self.log_sharpness is not None:
            # a.b - b.b/2 is -|a - b|^2/2 but for a term in a alone, which the softmax ignores.
            scaled = places[:, :, None] * self.log_sharpness[STEPS.index(step)].exp()
            where = torch.cat([scaled, scaled.square().sum(-1, keepdim=True) / -2], -1).to(v.dtype)
            q = torch.cat([q, F.pad(where[..., :3], (0, 1), value=1) / scale], -1)
            k, v = torch.cat([k, where], -1), torch.cat([v, F.pad(where[..., :3], (0, 1))], -1)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)
        if self.log_sharpness is not None:
            mixed = mixed - F.pad(where[..., :3], (mixed.shape[-1] - PLACE, 1))
        return x + own("output_projection")(mixed.flatten(2))

    def forward(self, tokens: Tensor, queries: Tensor, points: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """New tokens (B, S, N, D) and queries (B, Q, D), which lie at points (B, S, N, 3) and anchors (B, Q, 3)."""
        shape, count = tokens.shape, queries.shape[1]
        tokens = self.attend("statewise", tokens.flatten(0, 1), points.flatten(0, 1)).view(shape)
        queries = self.attend("part_query", queries, anchors)
        joined = torch.cat([queries, tokens.flatten(1, 2)], 1)
        joined = self.attend("global", joined, torch.cat([anchors, points.flatten(1, 2)], 1))
        queries, tokens = joined.split([count, joined.shape[1] - count], 1)
        tokens = tokens.reshape(shape)
        queries = queries + self.part_query_feed_forward(self.part_query_feed_forward_norm(queries))
        tokens = tokens + self.point_token_feed_forward(self.point_token_feed_forward_norm(tokens))
        return tokens, queries
