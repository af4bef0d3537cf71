"""Any optimizer behind one face: groups by name pattern, a scheduled rate, and state by parameter name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle import names
from treadle.errors import InputError, suggest
from treadle.imports import imported
from treadle.optim import fused
from treadle.world import local

_KNOWN = {name.lower(): f"torch.optim.{name}" for name in torch.optim.__all__ if name[0].isupper()}
_KNOWN["muon"] = "treadle.optim.muon.Muon"
_GROUPS, _MASTER = "/groups", "/master/"


def _groups(module: nn.Module, options: Mapping[str, Any], rules: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    every = {names.plain(name): p for name, p in module.named_parameters(remove_duplicate=False)}
    left = dict.fromkeys(p for p in module.parameters() if p.requires_grad)
    if not left:
        raise InputError("The task has no trainable parameters. Assign the model to an attribute, and unfreeze some.")
    groups = []
    for rule in rules:
        patterns = [pattern for pattern in rule["match"] if pattern != "vectors"]
        chosen = {every[name] for name in names.select(every, patterns, "optimizer.groups")}
        chosen |= {p for p in left if p.ndim <= 1 and "vectors" in rule["match"]}
        own = {key: value for key, value in rule.items() if key != "match"}
        groups.append({**options, **own, "params": [p for p in left if p in chosen]})
        left = dict.fromkeys(p for p in left if p not in chosen)
    return [group for group in ({**options, "params": list(left)}, *groups) if group["params"]]


def _fusable(module: nn.Module, groups: list[dict[str, Any]]) -> bool:
    def suits(p: Tensor) -> bool:
        dense = p.is_contiguous() or p.is_contiguous(memory_format=torch.channels_last)
        return dense and p.dtype in (torch.float32, torch.float64) and (p.is_cuda or p.is_cpu)

    sparse = any(getattr(part, "sparse", False) is True for part in module.modules())
    return not sparse and all(suits(p) for group in groups for p in group["params"])


def _construct(name: str, options: Mapping[str, Any], groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if name not in _KNOWN and "." not in name and ":" not in name:
        raise InputError(
            f"optimizer: '{name}' is not muon, a name in torch.optim such as adamw, or an import path."
            f"{suggest(name, _KNOWN)}"
        )
    kind = imported(_KNOWN.get(name, name), "optimizer")
    if kind is torch.optim.LBFGS:
        raise InputError(
            "optimizer: LBFGS evaluates the loss again within a step, which Treadle does not. Use another."
        )
    accepted = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in {key for group in groups for key in group} - {"params", *accepted}:
            raise InputError(
                f"Unknown setting 'optimizer.{key}'.{suggest(key.replace('learning_rate', 'lr'), accepted)} "
                f"{kind.__name__} takes {', '.join(list(accepted)[1:])}."
            )
    try:
        return kind(groups, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer: {kind.__name__} refuses these arguments: {error}") from None


class Optimizer:
    """`rules` are mappings with `match`, a list of name patterns, and arguments for that group."""

    def __init__(
        self, module: nn.Module, name: str, options: Mapping[str, Any], rules: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        groups = _groups(module, options, rules)
        self.parameters: list[Tensor] = [parameter for group in groups for parameter in group["params"]]
        self._names: dict[Tensor, str] = {parameter: names.plain(name) for name, parameter in module.named_parameters()}
        # Half precision rounds small updates away, so the optimizer works on an fp32 copy of such a weight.
        self._masters = {p: p.detach().float().requires_grad_() for p in self.parameters if p.dtype.itemsize < 4}
        self._names |= {master: self._names[weight] for weight, master in self._masters.items()}
        for group in groups:
            group["params"] = [self._masters.get(parameter, parameter) for parameter in group["params"]]
        arguments = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        self.fused = all(fused.supports(name, each) for each in arguments) and _fusable(module, groups)
        """Whether `step` can skip itself on the device."""
        self.inner: Any = fused.Fused(name, groups) if self.fused else _construct(name, options, groups)
        self._initial = [dict(group) for group in self.inner.param_groups]
        self.rate = 0.0
        """The first group's current learning rate."""
        if self.fused and self.parameters[0].is_cuda:
            for group in self.inner.param_groups:  # A CUDA graph would freeze a float.
                group["lr"] = torch.zeros((), dtype=torch.float32, device=self.parameters[0].device)
        self._factor: float | None = None

    def set_rate(self, factor: float) -> None:
        """Give each group this fraction of its peak rate."""
        if factor == self._factor:
            return
        self._factor = factor
        for group, initial in zip(self.inner.param_groups, self._initial, strict=True):
            if self.fused and isinstance(group["lr"], Tensor):
                group["lr"].fill_(initial["lr"] * factor)
            elif initial.get("lr") is not None:
                group["lr"] = initial["lr"] * factor
        self.rate = float(self._initial[0].get("lr") or 0) * factor

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self, skip: Tensor | None = None) -> None:
        """Call without gradients enabled."""
        for weight, master in self._masters.items():
            half, full = local(weight), local(master)
            torch.where(full.to(half.dtype) == half, full, half.float(), out=full)  # The task may have changed it.
            master.grad = None if weight.grad is None else weight.grad.float()
        self.inner.step(*([] if skip is None else [skip]))
        for weight, master in self._masters.items():
            local(weight).copy_(local(master))
            master.grad = None

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {self._names[p]: entry for p, entry in self.inner.state.items() if p in self._names}
        for name, entry in state.items():
            state[name] = {key: v.to_dense() if getattr(v, "is_sparse", False) else v for key, v in entry.items()}
        state |= {_MASTER + self._names[master]: master for master in self._masters.values()}
        state[_GROUPS] = [  # Some optimizers keep running values in their groups.
            {key: value for key, value in group.items() if key != "lr" and value is not initial.get(key)}
            for group, initial in zip(self.inner.param_groups, self._initial, strict=True)
        ]
        return state

    def load(self, saved: Mapping[str, Any], read: Callable[[Tensor | None, Any], Any]) -> None:
        """Undo `state`. `read(like, value)` makes a saved value real, sharded as `like` is if that is given."""

        def entry(parameter: Tensor) -> dict[str, Any]:
            values = dict(saved[self._names[parameter]])
            for key, value in values.items():
                if key != "step" and getattr(value, "shape", None) == parameter.shape:
                    # Fused kernels walk memory in order, so the state must be laid out as its parameter is.
                    values[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(read(parameter, value))
                else:
                    values[key] = read(None, value)
            return values

        for master in self._masters.values():
            if (value := saved.get(_MASTER + self._names[master])) is not None:
                master.detach().copy_(read(master, value))
        updated = (parameter for group in self.inner.param_groups for parameter in group["params"])
        state = {p: entry(p) for p in updated if self._names[p] in saved}
        if self.fused:
            self.inner.load_state(state)
            return
        self.inner.state.clear()
        self.inner.state.update(state)
        for group, running in zip(self.inner.param_groups, read(None, saved.get(_GROUPS, [])), strict=False):
            group.update(running)
        for group in self.inner.param_groups:
            on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                for key, value in state.get(parameter, {}).items():
                    if isinstance(value, Tensor) and (on_device or key != "step"):
                        state[parameter][key] = value.to(parameter.device)
