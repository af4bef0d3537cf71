"""Tensors inside nested containers: batches, optimizer state, evaluation records."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.errors import InputError


def map_tensors(change: Callable[[Tensor], Any], tree: Any, rest: Callable[[Any], Any] | None = None) -> Any:
    """A copy of `tree` with each tensor changed. Containers keep their types; other objects go through `rest`."""
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, PackedSequence):  # Its batch sizes must stay on the host.
        data, sizes, *order = tree
        return PackedSequence(change(data), sizes, *map_tensors(change, order))
    if isinstance(tree, (list, tuple)):
        items = [map_tensors(change, item, rest) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, item in tree.items():
            mapping[key] = map_tensors(change, item, rest)
        return mapping
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, map_tensors(change, getattr(tree, field.name), rest))
        return record
    return tree if rest is None else rest(tree)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def same_leaves(first: Any, second: Any) -> bool:
    leaves: tuple[list[Any], list[Any]] = [], []
    for tree, found in zip((first, second), leaves, strict=True):
        map_tensors(found.append, tree, found.append)
    pairs = zip(*leaves, strict=False)
    return len(leaves[0]) == len(leaves[1]) and all(
        torch.equal(a, b) if isinstance(a, Tensor) else np.array_equal(a, b) for a, b in pairs
    )


def size_of(tree: Any) -> int:
    """The numbers and characters that it holds."""
    sizes: list[int] = []

    def note(leaf: Any) -> None:
        sizes.append(len(leaf) if isinstance(leaf, (str, bytes)) else math.prod(getattr(leaf, "shape", ())))

    map_tensors(note, tree, note)
    return sum(sizes)


def to_device(tree: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return tree
    return map_tensors(
        # Only CUDA keeps the source of an asynchronous copy alive.
        lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"),
        tree,
        lambda other: other.to(device) if callable(getattr(other, "to", None)) else other,
    )


def to_floats(values: list[Tensor | float]) -> list[float]:
    """Read scalars back to the host, with one transfer for each device and type."""
    floats: list[Any] = list(values)
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            groups.setdefault((value.device, value.dtype), []).append(index)
    for indices in groups.values():
        for index, value in zip(indices, torch.stack([floats[i] for i in indices]).tolist(), strict=True):
            floats[index] = value
    return floats


def encode(tree: Any, tensors: dict[str, Tensor], path: str) -> Any:
    """Turn `tree` into JSON data. Its tensors go into `tensors`, named by their paths."""
    if isinstance(tree, np.generic):
        return tree.item()
    if isinstance(tree, np.ndarray):
        return {"array": encode(torch.from_numpy(tree.copy()), tensors, path)}
    if isinstance(tree, Tensor):
        tensors[path] = tree.detach()
        return {"tensor": path}
    if isinstance(tree, Mapping):
        return {"dict": [[encode(k, tensors, path), encode(v, tensors, f"{path}/{k}")] for k, v in tree.items()]}
    if isinstance(tree, (list, tuple)):
        items = [encode(item, tensors, f"{path}/{index}") for index, item in enumerate(tree)]
        return items if isinstance(tree, list) else {"tuple": items}
    if tree is None or isinstance(tree, (str, int, float)):
        return tree
    if isinstance(tree, PurePath):
        return str(tree)
    raise InputError(
        f"'{path}' is a {type(tree).__name__}, which cannot be stored without pickle. "
        "Use tensors, numbers, text, lists, tuples and dicts."
    )


def decode(data: Any, read: Callable[[str], Tensor]) -> Any:
    """Undo `encode`; `read` gives the tensor of a path."""
    if isinstance(data, list):
        return [decode(item, read) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "tensor":
        return read(content)
    inner = decode(content, read)
    if kind == "array":
        return inner.numpy()
    return dict(inner) if kind == "dict" else tuple(inner)


def raw_bytes(tensor: Tensor) -> memoryview:
    """The elements in row-major order; not a copy, if the tensor is contiguous and on the host."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
