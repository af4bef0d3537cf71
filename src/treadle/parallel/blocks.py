"""A model's repeated blocks, which are the units of sharding and of activation checkpointing."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.jit import ScriptModule
from torch.utils.checkpoint import checkpoint

from treadle import names
from treadle.errors import InputError
from treadle.traces import replaced_forward

_LARGE = 1 << 18


def _is_callable(module: nn.Module) -> bool:
    """Lists of modules are not, and TorchScript modules cannot be hooked."""
    return not isinstance(module, ScriptModule) and type(module).forward is not nn.Module.forward


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists and sequences that are large or have parts, and share no weights."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    total = sum(parameter.numel() for parameter in uses)

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            own = Counter(parameter for _, parameter in child.named_parameters(remove_duplicate=False))
            size = sum(parameter.numel() for parameter in own)
            listed = isinstance(parent, (nn.ModuleList, nn.Sequential)) and _is_callable(child)
            alone = all(uses[parameter] == count for parameter, count in own.items())
            has_parts = any(True for _ in child.children())
            inner = list(search(child))
            if listed and alone and size and (has_parts or size >= _LARGE) and not (inner and size > total / 2):
                yield child
            else:
                yield from inner

    return list(search(module))


@contextmanager
def recomputed(module: nn.Module, which: bool | Sequence[str]) -> Iterator[None]:
    """Activation checkpointing for the blocks, or for the outermost modules that the patterns match."""
    if which is True:
        chosen = blocks_of(module)
        if not chosen:
            raise InputError("recompute=true found no repeated blocks. Name the modules, as in recompute=encoder.")
    else:
        parts = {names.plain(n): m for n, m in module.named_modules() if _is_callable(m)}
        matched = names.select(parts, which or (), "recompute")
        chosen = [parts[name] for name in matched if not any(name.startswith(f"{other}.") for other in matched)]
    with ExitStack() as stack:
        for part in chosen:
            stack.enter_context(
                replaced_forward(part, functools.partial(checkpoint, part.forward, use_reentrant=False))
            )
        yield
