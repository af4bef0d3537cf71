"""How fast each pixel moves. Unlike a difference of frames, this hardly depends on the contrast of what moves."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 5
_FLAT = 10.0
"""A squared gradient, in grey levels. Well below it, a region is too flat to show motion, and reads as still."""


def speeds(frames: Tensor) -> Tensor:
    """Pixels a frame, by Lucas and Kanade's method: uint8 (B, T, colours, H, W) to (B, H, W).

    One velocity is fitted to the whole clip, so steady travel counts and flicker cancels.
    """
    grey = frames.float().mean(2)
    t = grey.diff(dim=1)
    y, x = torch.gradient(grey[:, 1:] - t / 2, dim=(2, 3))
    products = torch.stack([(a * b).mean(1) for a, b in ((x, x), (y, y), (x, y), (x, t), (y, t))], 1)
    xx, yy, xy, xt, yt = F.avg_pool2d(products, _SIDE, 1, _SIDE // 2, count_include_pad=False).unbind(1)
    xx, yy = xx + _FLAT, yy + _FLAT
    return torch.hypot(yy * xt - xy * yt, xx * yt - xy * xt) / (xx * yy - xy * xy)
