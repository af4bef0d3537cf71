"""Undoing what a pass, or a whole run, leaves on a module besides its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def remember(module: nn.Module, chosen: Callable[[str], object] | None = None) -> Callable[[], None]:
    """A function that puts back every submodule's class, and its attributes (or those whose names are
    `chosen`) with the contents of plain containers and small tensors."""

    def attributes(part: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in vars(part).items() if chosen is None or chosen(name)}

    saved = [(part, type(part), attributes(part)) for part in module.modules()]
    containers = [(value, value.copy()) for _, _, own in saved for value in own.values() if _is_container(value)]
    # Such as the running sums of a torchmetrics metric, which change in place.
    values = (value for _, _, own in saved for value in own.values() if type(value) is Tensor)
    tensors = [(t, t.clone()) for t in values if t.is_leaf and t.layout is torch.strided and t.numel() <= 1 << 20]

    def restore() -> None:
        for tensor, kept in tensors:
            if tensor.shape == kept.shape and not tensor.is_meta and not torch.equal(tensor, kept):
                tensor.data.copy_(kept.data)
        for part, kind, own in saved:
            if type(part) is not kind:
                part.__class__ = kind
            for name in attributes(part).keys() - own.keys():
                del vars(part)[name]
            vars(part).update(own)
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)

    return restore


def _is_container(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "collections") and isinstance(value, (list, dict, set))


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Run `forward` in place of the module's own. Its class, hooks and names stay."""
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
