"""Torch's fused AdamW, Adam and SGD kernels, called directly.

`torch.optim`'s classes give the same bits, but regroup their tensors in Python at every step and import
the compiler when they are made, which takes longer than many whole runs.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.world import local

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "maximize": False}
DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {**_ADAM, "weight_decay": 1e-2},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "sgd": {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0, "nesterov": False, "maximize": False},
}


def supports(name: str, options: dict[str, Any]) -> bool:
    """Whether these are plainly valid arguments. Torch's own class takes, or refuses, all others."""
    if name not in DEFAULTS or not options.keys() <= DEFAULTS[name].keys():
        return False
    betas = options.get("betas", (0, 0))
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        return False
    numbers = [*betas, *(value for key, value in options.items() if key != "betas")]
    if not all(isinstance(number, (int, float)) and number >= 0 for number in numbers):
        return False
    return max(betas) < 1 and bool(options.get("momentum") or not options.get("nesterov"))


class Fused:
    """Has the `param_groups` and `state` of the `torch.optim` class of that name."""

    def __init__(self, name: str, groups: list[dict[str, Any]]) -> None:
        self.name = name
        self.param_groups = [DEFAULTS[name] | group for group in groups]
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self._present: list[bool] | None = None
        self._calls: list[tuple[dict[str, Any], list[Tensor], list[Tensor], dict[str, Any]]] = []
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._one = torch.ones((), dtype=torch.float32, device=self._parameters[0].device)

    def load_state(self, state: dict[Tensor, dict[str, Tensor]]) -> None:
        self.state = {p: {key: value.to(p.device) for key, value in entry.items()} for p, entry in state.items()}
        self._present = None

    def _slots(self, group: dict[str, Any]) -> list[str]:
        if self.name == "sgd":
            return ["momentum_buffer"] if group["momentum"] else []
        return ["step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def _arrange(self) -> None:
        """Sort the parameters that have gradients into kernel calls, and give them their state."""
        self._calls = []
        for group in self.param_groups:
            slots = self._slots(group)
            for dtype in dict.fromkeys(parameter.dtype for parameter in group["params"]):
                parameters = [p for p in group["params"] if p.dtype == dtype and p.grad is not None]
                for parameter in parameters:
                    state = self.state.setdefault(parameter, {})
                    for slot in (slot for slot in slots if slot not in state):
                        state[slot] = self._one * 0 if slot == "step" else torch.zeros_like(parameter)
                if not parameters:
                    continue
                columns: dict[str, Any] = {slot: [local(self.state[p][slot]) for p in parameters] for slot in slots}
                if "step" in columns:  # As views of one tensor, the counters advance in one operation.
                    columns["steps"] = torch.stack(columns["step"])
                    columns["step"] = list(columns["steps"].unbind())
                    for parameter, counter in zip(parameters, columns["step"], strict=True):
                        self.state[parameter]["step"] = counter
                self._calls.append((group, parameters, [local(p) for p in parameters], columns))

    def step(self, skip: Tensor | None = None) -> None:
        """Update, without gradients enabled. A `skip` of 1.0 on the device makes this change nothing."""
        present = [parameter.grad is not None for parameter in self._parameters]
        if present != self._present:
            self._arrange()
            self._present = present
        for group, parameters, weights, state in self._calls:
            gradients = [local(parameter.grad) for parameter in parameters]  # type: ignore[arg-type]
            shared: dict[str, Any] = {key: group[key] for key in ("lr", "weight_decay", "maximize")} | {
                "found_inf": skip
            }
            if self.name == "sgd":
                # From a buffer of zeros, the first step is the same as any other.
                options: dict[str, Any] = {
                    "momentum": group["momentum"],
                    "nesterov": group["nesterov"],
                    "is_first_step": False,
                }
                torch._fused_sgd_(
                    weights, gradients, state.get("momentum_buffer", []), dampening=0, **options, **shared
                )
                continue
            state["steps"].add_(self._one)
            kernel: Any = torch._fused_adamw_ if self.name == "adamw" else torch._fused_adam_
            moments = state["exp_avg"], state["exp_avg_sq"], state.get("max_exp_avg_sq", [])
            options = {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
            kernel(weights, gradients, *moments, state["step"], amsgrad=group["amsgrad"], **options, **shared)
            if skip is not None:
                state["steps"].sub_(skip)
