"""Dropout made quick on a CPU, or taken away for a rehearsal.

Quick masks come from raw random bits: each 64-bit draw decides four elements, where `bernoulli_` decides one.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle.traces import replaced_forward


def _suits(input: Tensor, rate: float) -> bool:
    plain = type(input) is Tensor and input.is_cpu and input.layout is torch.strided and not input.is_nested
    return plain and input.numel() >= 4096 and 256 <= round(rate * 65536) <= 65280


def _dropped(input: Tensor, rate: float) -> Tensor:
    dropped, size = round(rate * 65536), input.numel()
    draws = torch.empty(-(-size // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    mask = torch.ge(draws[:size].view(input.shape), dropped - 32768, out=torch.empty(input.shape, dtype=input.dtype))
    # A half-precision mask would round the scale, and so bias every activation.
    scale = 65536 / (65536 - dropped)
    return input * mask.mul_(scale) if input.dtype.itemsize >= 4 else (input * mask).mul_(scale)


def _dropout(module: nn.Dropout, input: Tensor) -> Tensor:
    if not (module.training and _suits(input, module.p)):
        return F.dropout(input, module.p, module.training, module.inplace)
    return input.copy_(_dropped(input, module.p)) if module.inplace else _dropped(input, module.p)


def _attention(
    torchs: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    """With dropout, torch has no fused kernel for a CPU either, and its steps are slower than these."""
    unusual = (
        any(options.values()) or (is_causal and attn_mask is not None) or type(attn_mask) not in (Tensor, type(None))
    )
    if not dropout_p or unusual or torch.compiler.is_compiling() or not _suits(query, dropout_p):
        return torchs(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return _dropped(scores.softmax(-1), dropout_p) @ value
    bias = torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask
    blind = bias.isneginf().all(-1, keepdim=True)  # A query with nothing to attend to gives zeros, not NaN.
    wide = torch.promote_types(scores.dtype, torch.float32)  # In fp16, a mask of the least number would overflow.
    weights = (scores + bias.masked_fill(blind, 0).to(wide)).softmax(-1).to(scores.dtype)
    return (_dropped(weights, dropout_p) @ value).masked_fill(blind, 0)


@contextmanager
def quick_dropout(module: nn.Module, on: bool = True) -> Iterator[None]:
    """For the `nn.Dropout` layers of `module`, and for every call of `F.scaled_dot_product_attention`."""
    with ExitStack() as stack:
        parts = dict(module.named_modules()) if on else {}
        for name, part in parts.items():
            if type(part) is nn.Dropout and "forward" not in vars(part) and "_orig_mod" not in name:
                stack.enter_context(replaced_forward(part, functools.partial(_dropout, part)))
        # Compilers know the function by its identity.
        if on and not any("_orig_mod" in name or part._compiled_call_impl for name, part in parts.items()):
            stack.callback(setattr, F, "scaled_dot_product_attention", F.scaled_dot_product_attention)
            F.scaled_dot_product_attention = functools.partial(_attention, F.scaled_dot_product_attention)
        yield


class WithoutDropout(TorchFunctionMode):
    """Inside this, a task in training mode drops nothing by torch's own functions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name and name != "native_dropout":
            return args[0] if args else kwargs["input"]
        if place := {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}.get(name):
            if len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
