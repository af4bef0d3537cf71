"""The SAN-M encoder and decoder, with FunASR's names for their weights.

Sequences are (batch, length, width). A `mask` is (batch, length, 1): one on real positions, zero on padding.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.paraformer.settings import Objective, Shape


def _norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


def over_time(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """A convolution that keeps the length. As a channels-last image of one row, the sequence needs no copy."""
    size = conv.kernel_size[0]
    image = x.transpose(1, 2)[:, :, None]
    y = F.conv2d(image, conv.weight[:, :, None], conv.bias, padding=(0, size // 2), groups=conv.groups)
    return y[:, :, 0].transpose(1, 2)[:, 1 - size % 2 :]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, heads: int, dropout: float) -> Tensor:
    split = [x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value)]
    attended = F.scaled_dot_product_attention(split[0], split[1], split[2], mask[:, None, None, :, 0] > 0, dropout)
    return attended.transpose(1, 2).flatten(2)


class Memory(nn.Module):
    """FSMN: a sequence plus its depthwise convolution. The result is of no use on padding."""

    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.fsmn_block = nn.Conv1d(shape.width, shape.width, shape.kernel, groups=shape.width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x * mask.to(x.dtype)
        return self.dropout(x + over_time(self.fsmn_block, x))


class SelfAttention(Memory):
    def __init__(self, inputs: int, shape: Shape, dropout: float) -> None:
        super().__init__(shape, dropout)
        self.linear_q_k_v = nn.Linear(inputs, 3 * shape.width)
        self.linear_out = nn.Linear(shape.width, shape.width)
        self.heads = shape.heads

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.linear_q_k_v(x).chunk(3, 2)
        attended = _attend(query, key, value, mask, self.heads, self.dropout.p * self.training)
        return self.linear_out(attended) + super().forward(value, mask)


class CrossAttention(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.linear_q = nn.Linear(shape.width, shape.width)
        self.linear_k_v = nn.Linear(shape.width, 2 * shape.width)
        self.linear_out = nn.Linear(shape.width, shape.width)
        self.heads, self.rate = shape.heads, dropout

    def forward(self, x: Tensor, encoded: Tensor, mask: Tensor) -> Tensor:
        key, value = self.linear_k_v(encoded).chunk(2, 2)
        return self.linear_out(_attend(self.linear_q(x), key, value, mask, self.heads, self.rate * self.training))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape, dropout: float, normed: bool) -> None:
        super().__init__()
        self.w_1 = nn.Linear(shape.width, shape.hidden)
        self.dropout = nn.Dropout(dropout)
        self.norm = _norm(shape.hidden) if normed else nn.Identity()
        self.w_2 = nn.Linear(shape.hidden, shape.width, bias=not normed)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.norm(self.dropout(self.w_1(x).relu())))


class EncoderBlock(nn.Module):
    def __init__(self, inputs: int, shape: Shape, objective: Objective) -> None:
        super().__init__()
        self.norm1, self.norm2 = _norm(inputs), _norm(shape.width)
        self.self_attn = SelfAttention(inputs, shape, objective.attention_dropout)
        self.feed_forward = FeedForward(shape, objective.dropout, normed=False)
        self.dropout = nn.Dropout(objective.dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        attended = self.dropout(self.self_attn(self.norm1(x), mask))
        x = x + attended if x.shape == attended.shape else attended
        return x + self.dropout(self.feed_forward(self.norm2(x)))


class Encoder(nn.Module):
    def __init__(self, shape: Shape, objective: Objective) -> None:
        super().__init__()
        self.encoders0 = nn.ModuleList([EncoderBlock(shape.bins * shape.lfr_m, shape, objective)])
        rest = (EncoderBlock(shape.width, shape, objective) for _ in range(shape.encoder_blocks - 1))
        self.encoders = nn.ModuleList(rest)
        self.after_norm = _norm(shape.width)
        self.gain = math.sqrt(shape.width)

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        """(batch, frames, bins * lfr_m) to (batch, frames, width), which is zero on padding."""
        _, frames, inputs = features.shape
        rates = torch.logspace(0, -4, inputs // 2, device=features.device)
        angles = torch.arange(1, frames + 1, device=features.device)[:, None] * rates
        x = torch.cat([angles.sin(), angles.cos()], 1).add(features, alpha=self.gain).to(features.dtype)
        for block in (*self.encoders0, *self.encoders):
            x = block(x, mask)
        return self.after_norm(x) * mask


class DecoderTail(nn.Module):
    def __init__(self, shape: Shape, objective: Objective) -> None:
        super().__init__()
        self.norm1 = _norm(shape.width)
        self.feed_forward = FeedForward(shape, objective.dropout, normed=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.feed_forward(self.norm1(x))


class DecoderBlock(nn.Module):
    def __init__(self, shape: Shape, objective: Objective) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (_norm(shape.width) for _ in range(3))
        self.feed_forward = FeedForward(shape, objective.dropout, normed=True)
        self.self_attn = Memory(shape, objective.attention_dropout)
        self.src_attn = CrossAttention(shape, objective.attention_dropout)
        self.dropout = nn.Dropout(objective.dropout)

    def forward(self, x: Tensor, mask: Tensor, encoded: Tensor, encoded_mask: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.norm2(self.feed_forward(self.norm1(x))), mask))
        return x + self.dropout(self.src_attn(self.norm3(x), encoded, encoded_mask))


class Decoder(nn.Module):
    def __init__(self, tokens: int, shape: Shape, objective: Objective) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(tokens, shape.width))
        self.decoders = nn.ModuleList(DecoderBlock(shape, objective) for _ in range(shape.decoder_blocks))
        self.decoders3 = nn.ModuleList([DecoderTail(shape, objective)])
        self.after_norm = _norm(shape.width)
        self.output_layer = nn.Linear(shape.width, tokens)

    def forward(self, x: Tensor, mask: Tensor, encoded: Tensor, encoded_mask: Tensor) -> Tensor:
        """One vector for each token, (batch, tokens, width), to logits, (batch, tokens, vocabulary)."""
        for block in self.decoders:
            x = block(x, mask, encoded, encoded_mask)
        return self.output_layer(self.after_norm(self.decoders3[0](x)))
