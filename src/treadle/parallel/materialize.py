"""Giving real weights to a task that was built on the meta device."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from treadle.errors import InputError
from treadle.names import joined
from treadle.seeds import derive, seed_globals


def is_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))


def materialize(task: nn.Module, seed: int, within: Collection[nn.Module] | None = None) -> None:
    """Initialise the task, or the modules `within`, on the host, children before their parents.

    Each module is seeded by its name, so the weights do not depend on the ranks or the strategy.
    """
    real: dict[Tensor, Tensor] = {}
    todo = [(name, m) for name, m in task.named_modules() if (within is None or m in within) and is_meta(m)]
    fresh = []
    for name, module in todo:
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    if tensor not in real:
                        # NaN shows afterwards what no initialiser reached.
                        blank = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")
                        is_parameter = isinstance(tensor, nn.Parameter)
                        real[tensor] = nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank
                    setattr(module, key, real[tensor])
                    fresh.append((joined(name, key), module, key))
    reset = set()
    for name, module in reversed(todo):
        seed_globals(derive(seed, "init", name))
        with torch.no_grad():
            if initialise := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
                initialise()
                reset.update(module.modules())
            owners = (task.get_submodule(name.rsplit(".", up)[0]) for up in range(name.count(".") + 1))
            if (model := next((m for m in (*owners, task) if hasattr(m, "_init_weights")), None)) is not None:
                model._init_weights(module)  # type: ignore[operator]  # As Hugging Face models do it.
                reset.add(module)
    for name, module, key in fresh:
        if module not in reset or getattr(module, key).isnan().any():
            raise InputError(
                f"'{name}' is on the meta device, and nothing initialises it. "
                f"Give {type(module).__name__} a reset_parameters() method that does."
            )
