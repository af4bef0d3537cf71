"""Changes to a task that make it faster, and are undone afterwards."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from treadle.processes import is_daemon


def convolutions(module: nn.Module) -> list[Tensor]:
    kinds = (nn.Conv2d, nn.ConvTranspose2d)
    return [m.weight for m in module.modules() if isinstance(m, kinds) and m._parameters.get("weight") is not None]


@contextmanager
def channels_last(module: nn.Module, on: bool = True) -> Iterator[None]:
    """A convolution's output follows the layout of its weight, so the inputs can stay as they are."""
    weights = [weight for weight in convolutions(module) if weight.is_contiguous()] if on else []
    for weight in weights:
        weight.data = torch.empty_like(weight.data, memory_format=torch.channels_last).copy_(weight.data)
    try:
        yield
    finally:
        for weight in weights:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)


def compiler_missing(device: torch.device) -> str | None:
    """Why `torch.compile` cannot work here, if that can be seen without trying."""
    if is_daemon():
        return "a daemon process cannot start a compiler"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    variable, usual = ("CC", ("gcc", "clang")) if device.type == "cuda" else ("CXX", ("g++", "clang++", "cl"))
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else usual)):
        return "no C++ compiler was found"
    return None


def is_compiler_error(error: BaseException) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton"))
