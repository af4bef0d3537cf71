"""Muon for the hidden matrices and Adam for the rest, as the one optimizer that a step may have."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NARROWEST = 16
"""Matrices with a shorter side, which are the heads' outputs and the gains, go to Adam, without weight decay."""


def orthogonalized(matrices: Tensor) -> Tensor:
    """(B, R, C) with singular values near 1, by five Newton-Schulz steps. `torch.optim.Muon` takes them in
    bf16, which is very slow on most CPUs."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of Adam's, so that one rate serves both."""

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (first, second), rate = group["betas"], float(group["lr"])
            alike = defaultdict(list)  # Small tensors cost far less in a stack than one by one.
            for parameter in group["params"]:
                if parameter.grad is not None:
                    alike[parameter.shape].append(parameter)
            for shape, parameters in alike.items():
                gradients = torch.stack([parameter.grad for parameter in parameters])
                momentum = self._average(parameters, "exp_avg", gradients, first)
                if len(shape) == 2 and min(shape) >= NARROWEST:
                    updates = orthogonalized(gradients.lerp(momentum, first))
                    sizes = [0.2 * max(shape) ** 0.5] * len(parameters)
                    torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
                else:
                    squares = self._average(parameters, "exp_avg_sq", gradients.square(), second)
                    updates = momentum / (squares.sqrt() + 1e-9)
                    sizes = [(1 - second**steps) ** 0.5 / (1 - first**steps) for steps in self._count(parameters)]
                for parameter, update, size in zip(parameters, updates, sizes, strict=True):
                    parameter.add_(update, alpha=-rate * size)

    def _count(self, parameters: list[Tensor]) -> list[int]:
        """Each parameter's number of updates, with this one. A step with no hinge leaves some out."""
        for parameter in parameters:
            self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1
        return [self.state[parameter]["step"] for parameter in parameters]

    def _average(self, parameters: list[Tensor], name: str, values: Tensor, decay: float) -> Tensor:
        """Move each parameter's running average towards its row of `values`, and stack them."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        averages = [self.state[parameter][name] for parameter in parameters]
        torch._foreach_lerp_(averages, values.unbind(), 1 - decay)
        return torch.stack(averages)
