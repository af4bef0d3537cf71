"""Tensors that are read when needed, and a safetensors writer that holds one at a time."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
import xxhash
from torch import Tensor

from treadle.errors import InputError
from treadle.trees import raw_bytes
from treadle.world import is_sharded, local, local_rows

_TYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.bool: "BOOL",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
}


@dataclass(frozen=True)
class Lazy:
    """A tensor that is not in memory. `read(None)` gives all of it, and `read(rows)` some rows."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[slice | None], Tensor]

    def numpy(self) -> Any:
        return self.read(None).numpy()


def whole(value: Any) -> Any:
    """`value` with each `Lazy` in it read."""
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(whole, value))
    return value.read(None) if isinstance(value, Lazy) else value


def shard_for(target: Tensor, source: Lazy | Tensor) -> Tensor:
    """`source` as a tensor that can be copied into `target`. If that is sharded, only its rows are read."""
    if not is_sharded(target):
        return source.read(None) if isinstance(source, Lazy) else source
    if isinstance(source, Tensor) and is_sharded(source):
        return source
    rows = local_rows(target)
    result = torch.empty_like(target, dtype=source.dtype)
    local(result).copy_(source.read(rows) if isinstance(source, Lazy) else source[rows])
    return result


def check_storable(name: str, tensor: Tensor | Lazy) -> None:
    if tensor.dtype not in _TYPE_CODES or getattr(tensor, "layout", torch.strided) != torch.strided:
        raise InputError(
            f"'{name}' is sparse or of a type ({tensor.dtype}) that safetensors cannot hold. "
            "Convert it or, if it is a constant buffer, register it with persistent=False."
        )


def write_tensors(file: BinaryIO, tensors: Mapping[str, Tensor | Lazy]) -> dict[str, Any]:
    """Write a safetensors file, and return its size and hash.

    The library's writer wants every tensor in memory at once, and would leave the hash to a second read.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # Keeps each one aligned.
    size = 0
    for name in names:
        tensor = tensors[name]
        check_storable(name, tensor)
        offsets = [size, size := size + torch.Size(tensor.shape).numel() * tensor.dtype.itemsize]
        header[name] = {"dtype": _TYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    opening = len(text).to_bytes(8, "little") + text
    digest = xxhash.xxh3_128(opening)
    file.write(opening)
    for name in names:
        data = raw_bytes(whole(tensors[name]))
        digest.update(data)
        file.write(data)
    return {"bytes": len(opening) + size, "xxh3": digest.hexdigest()}
