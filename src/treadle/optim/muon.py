"""Muon: a matrix moves along its momentum with all singular values made about equal, and the rest take AdamW.

`torch.optim.Muon` takes matrices only, one at a time, and always in bf16, which most CPUs must emulate.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.optim.fused import Fused

_QUINTIC = (3.4445, -4.775, 2.0315)
_LEAST_SIDE, _MOST_ASPECT = 16, 16
_STACKED = 1 << 24
"""The most elements to iterate on at once."""


def orthogonalised(matrices: Tensor, iterations: int) -> Tensor:
    """Newton-Schulz iterations on (matrices, rows, columns), which bring each singular value near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, iterations).mT
    a, b, c = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)  # A momentum that has died away stays small.
    for iteration in range(iterations):
        gram = x @ x.mT
        if iteration == 0:  # Its norm bounds the largest singular value more tightly, which saves an iteration.
            bound = gram.norm(dim=(1, 2), keepdim=True).clamp(min=0.5 * x.shape[1] ** -0.5)
            x, gram = x * bound.rsqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _is_matrix(weight: Tensor) -> bool:
    """Thin ones, such as depthwise filters and the embeddings of a large vocabulary, do better with AdamW."""
    short, long = sorted((len(weight), weight.numel() // max(len(weight), 1))) if weight.ndim > 1 else (0, 0)
    return short >= _LEAST_SIDE and long <= _MOST_ASPECT * short


class Muon:
    """Updates are scaled to AdamW's usual size, so one `lr` serves both kinds. Only matrices decay."""

    def __init__(
        self,
        params: list[dict[str, Any]],
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.98),
        iterations: int = 4,
        orthogonal: bool = True,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas}
        defaults |= {"iterations": iterations, "orthogonal": orthogonal}
        groups = [defaults | group for group in params]
        self._matrices, others = [], []
        for group in groups:
            shares = (group["momentum"], *group["betas"])
            if len(shares) != 3 or not all(0 <= share < 1 for share in shares) or group["iterations"] < 1:
                raise ValueError("momentum and the two betas must be from 0 to below 1, and iterations at least 1")
            matrices = dict.fromkeys(p for p in group["params"] if group["orthogonal"] and _is_matrix(p))
            self._matrices.append(group | {"params": list(matrices)})
            rest = [p for p in group["params"] if p not in matrices]
            others += [group | {"params": rest, "weight_decay": 0.0, "fused": True}] if rest else []
        self._adamw = Fused("adamw", others) if others else None
        self.state: dict[Tensor, dict[str, Tensor]] = self._adamw.state if self._adamw else {}
        self.param_groups = self._matrices + (self._adamw.param_groups if self._adamw else [])

    def step(self) -> None:
        """Call without gradients enabled."""
        for group in self._matrices:
            alike: dict[Any, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:
                    alike.setdefault((weight.shape, weight.dtype), []).append(weight)
            for weights in alike.values():
                size = max(1, _STACKED // weights[0].numel())
                for start in range(0, len(weights), size):
                    self._update(weights[start : start + size], group)
        if self._adamw:
            self._adamw.step()

    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if weight not in self.state:
                self.state[weight] = {"momentum_buffer": torch.zeros_like(weight)}
        gradients: list[Any] = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        # One by one, since torch 2.11 has no `_foreach_lerp` for sharded tensors.
        ahead = [each.lerp(momentum, group["momentum"]) for each, momentum in zip(gradients, momenta, strict=True)]
        sharded = hasattr(ahead[0], "full_tensor")
        stacked = torch.stack([each.full_tensor() for each in ahead] if sharded else ahead).flatten(2)
        updates = list(orthogonalised(stacked, group["iterations"]).reshape(-1, *weights[0].shape))
        if sharded:
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = ahead[0].device_mesh, ahead[0].placements
            updates = [distribute_tensor(update, mesh, placements, src_data_rank=None) for update in updates]
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates, alpha=-0.2 * max(stacked.shape[1:]) ** 0.5 * group["lr"])
