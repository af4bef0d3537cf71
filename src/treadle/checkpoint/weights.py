"""Between a module's state and a checkpoint's, under the names of the plain task."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.checkpoint.tensors import Lazy, shard_for, whole, write_tensors
from treadle.files import replacing
from treadle.names import joined, plain


def weights_of(module: nn.Module) -> dict[str, Any]:
    """The state dict, not copied, whatever compiles or wraps the module's parts."""
    return {plain(name): value for name, value in module.state_dict().items()}


def assign(module: nn.Module, weights: Mapping[str, Any]) -> None:
    """Copy `weights`, tensors or `Lazy`, into the module. What they do not name stays as it is."""
    for prefix, owner in module.named_modules():
        for name, buffer in owner._buffers.items():  # A forward pass may have made or resized a buffer.
            saved = weights.get(plain(joined(prefix, name)))
            if saved is not None and (buffer is None or buffer.shape != saved.shape):
                device = next(module.parameters()).device
                owner._buffers[name] = torch.empty(saved.shape, dtype=saved.dtype, device=device)
    state = module.state_dict()
    for name, current in state.items():
        if plain(name) in weights:
            value = weights[plain(name)]
            state[name] = shard_for(current, value) if isinstance(current, Tensor) else copy.deepcopy(whole(value))
    module.load_state_dict(state)


def averaged(versions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The mean of several versions of the weights, a tensor at a time. Integers come from the first."""

    def mean(tensors: list[Lazy]) -> Lazy:
        first = tensors[0]

        def read(rows: slice | None) -> Tensor:
            total = first.read(rows).to(torch.promote_types(first.dtype, torch.float64))
            for tensor in tensors[1:]:
                total += tensor.read(rows)
            return total.div_(len(tensors)).to(first.dtype)

        return Lazy(first.dtype, first.shape, read)

    return {
        name: mean([version[name] for version in versions])
        if isinstance(value, Lazy) and (value.dtype.is_floating_point or value.dtype.is_complex)
        else value
        for name, value in versions[0].items()
    }


def write_weights(path: Path, weights: Mapping[str, Any]) -> None:
    """Write the tensors as a file that `load_state_dict` takes strictly; tied ones repeat. It is safetensors,
    unless its suffix promises `torch.load`."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, (Tensor, Lazy))}
    with replacing(path) as file:
        if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
            torch.save(dict(whole(tensors)), file)
        else:
            write_tensors(file, tensors)
