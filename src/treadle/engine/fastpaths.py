"""Changes to a task that make it faster, and are undone afterwards."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.processes import is_daemon
from treadle.traces import replaced_forward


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


def _dropout(module: nn.Dropout, input: Tensor) -> Tensor:
    """Each 64-bit draw decides four elements, where `bernoulli_` spends a whole draw on each."""
    dropped, size = round(module.p * 65536), input.numel()
    plain = type(input) is Tensor and input.is_cpu and input.layout is torch.strided and not input.is_nested
    if not (module.training and plain and size >= 4096 and 256 <= dropped <= 65280):
        return F.dropout(input, module.p, module.training, module.inplace)
    draws = torch.empty(-(-size // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    mask = torch.ge(draws[:size].view(input.shape), dropped - 32768, out=torch.empty(input.shape, dtype=input.dtype))
    # A half-precision mask would round the scale, and so bias every activation.
    scale = 65536 / (65536 - dropped)
    result = input * mask.mul_(scale) if input.dtype.itemsize >= 4 else (input * mask).mul_(scale)
    return input.copy_(result) if module.inplace else result


@contextmanager
def quick_dropout(module: nn.Module, on: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        for name, part in module.named_modules() if on else ():
            if type(part) is nn.Dropout and "forward" not in vars(part) and "_orig_mod" not in name:
                stack.enter_context(replaced_forward(part, functools.partial(_dropout, part)))
        yield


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
