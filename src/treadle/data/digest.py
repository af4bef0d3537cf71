"""A dataset's identity, by which a resume notices that the data changed."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from treadle.data.examples import Examples, TensorExamples
from treadle.data.order import sample
from treadle.errors import InputError
from treadle.trees import raw_bytes

_EXAMPLES = 8
_TENSOR_BYTES = 1 << 30


def fingerprint(*paths: str | os.PathLike[str]) -> str:
    """A hash of the contents of files and folders, wherever they lie.

    Set it as a dataset's `fingerprint` attribute, and a resume notices any edit of those files.
    """
    digest = xxhash.xxh3_128()
    for root in map(Path, paths):
        inside = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
        for path in sorted(inside) if root.is_dir() else [root]:
            name = path.relative_to(root)
            if any(part.startswith(".") for part in name.parts):
                continue
            try:
                with path.open("rb") as file:
                    digest.update(os.fsencode(f"{name.as_posix()}:{os.fstat(file.fileno()).st_size}:"))
                    while block := file.read(1 << 20):
                        digest.update(block)
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return digest.hexdigest()


def _leaves(value: Any) -> Iterator[Tensor | str]:
    if isinstance(value, Tensor):
        yield value.detach().cpu().to_dense()
    elif isinstance(value, Mapping):
        yield from _leaves(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, float):
        yield torch.tensor(value, dtype=torch.float64)
    elif value is None or isinstance(value, (str, bytes, int)):
        yield ascii(value)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.array(value)
        yield from _leaves(torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist())
    elif dataclasses.is_dataclass(value):
        yield from _leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield type(value).__name__


def summary(examples: Any) -> tuple[str, list[float]]:
    """A hash of all but the floating-point values, and two moments of each run of those."""
    digest, moments = xxhash.xxh3_128(), []
    for leaf in _leaves(examples):
        if isinstance(leaf, str):
            digest.update(leaf.encode())
            continue
        digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
        if leaf.is_floating_point():
            values = leaf.double().flatten().nan_to_num(0, 0, 0)
            moments += [float(values @ torch.linspace(1, 2, len(values)).double()), float(values.abs().sum())]
        else:
            digest.update(raw_bytes(leaf))
    return digest.hexdigest(), moments


def _tensors(examples: TensorExamples) -> dict[str, Any]:
    """Hashes of the whole numbers and of the floats, and moments of the floats to compare across hardware."""
    integers, floats = xxhash.xxh3_128(b"" if examples.rows is None else examples.rows.tobytes()), xxhash.xxh3_128()
    moments = []
    for tensor in (tensor[:: 1 + tensor.nbytes // _TENSOR_BYTES] for tensor in examples.tensors):
        (floats if tensor.is_floating_point() else integers).update(raw_bytes(tensor))
        for block in tensor.chunk(16) if tensor.is_floating_point() else ():
            values = block.float()
            moments += torch.stack([values.nansum(), values.abs().nansum()]).nan_to_num(0, 0, 0).tolist()
    return {"integers": integers.hexdigest(), "floats": floats.hexdigest(), "moments": moments}


def _near(before: list[float], now: list[float], tolerance: float) -> bool:
    old, new = np.reshape(before, (-1, 2)), np.reshape(now, (-1, 2))
    return old.shape == new.shape and bool((abs(old - new) <= tolerance * old[:, 1:]).all())


def describe(examples: Examples) -> dict[str, Any]:
    """The length, a few seeded examples, the dataset's own `fingerprint` and, for tensors, their hash."""
    ids = sample(len(examples), _EXAMPLES, "identity")
    structure, moments = summary(examples.read(ids, ids))
    repeatable = (structure, moments) == summary(examples.read(ids, ids))
    whole = _tensors(examples) if isinstance(examples, TensorExamples) else None
    own = getattr(examples.dataset, "fingerprint", None)
    return {
        "length": len(examples),
        "fingerprint": own if isinstance(own, str) else None,
        "tensors": whole,
        "structure": structure if repeatable else None,
        "moments": moments if repeatable else None,
    }


def changes(before: Mapping[str, Any], now: Mapping[str, Any], same_hardware: bool) -> str | None:
    """What differs between two descriptions. Data computed on other hardware may round differently."""
    if before["length"] != now["length"]:
        return f"{before['length']} examples -> {now['length']}"
    if before["fingerprint"] != now["fingerprint"]:
        return "its files have other contents"
    if (old := before["tensors"]) and (new := now["tensors"]):
        alike = old["floats"] == new["floats"] or (not same_hardware and _near(old["moments"], new["moments"], 1e-5))
        return None if alike and old["integers"] == new["integers"] else "its tensors hold other values"
    tolerance = 1e-6 if same_hardware else 1e-4
    alike = before["structure"] == now["structure"] and _near(before["moments"] or [], now["moments"] or [], tolerance)
    return None if alike else "its examples have other values"
