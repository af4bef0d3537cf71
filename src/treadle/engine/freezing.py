"""Parts of a task that must not change."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from treadle import names


@contextmanager
def frozen(module: nn.Module, patterns: Sequence[str]) -> Iterator[set[str]]:
    """Turn off the gradients of what the patterns match, and yield the names of those weights and buffers."""
    every = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    chosen = names.select({names.plain(name) for name, _ in every}, patterns, "freeze")
    thawed = [name for name, tensor in every if tensor.requires_grad and names.plain(name) in chosen]
    for name in thawed:
        module.get_parameter(name).requires_grad_(False)
    try:
        yield chosen
    finally:
        for name in thawed:
            module.get_parameter(name).requires_grad_(True)


def set_training(module: nn.Module, frozen_names: set[str]) -> None:
    """Training mode, but for layers whose buffers are frozen: a frozen BatchNorm uses its stored statistics."""
    module.train()
    for prefix, part in module.named_modules() if frozen_names else ():
        is_leaf = next(part.children(), None) is None
        if is_leaf and any(names.plain(name) in frozen_names for name, _ in part.named_buffers(prefix, recurse=False)):
            part.training = False
