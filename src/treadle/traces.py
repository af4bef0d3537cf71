"""Undoing what a pass, or a whole run, leaves on a module besides its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def remember(module: nn.Module) -> Callable[[], None]:
    """A function that puts back every submodule's class, attributes, and the contents of plain containers."""
    saved = [
        (part, type(part), dict(vars(part)), [(v, v.copy()) for v in vars(part).values() if _is_container(v)])
        for part in module.modules()
    ]

    def restore() -> None:
        for part, kind, attributes, containers in saved:
            if type(part) is not kind:
                part.__class__ = kind
            vars(part).clear()
            vars(part).update(attributes)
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
