"""Moving averages of weights."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from treadle import names
from treadle.world import local


def _move(
    averages: Sequence[Tensor], sources: Sequence[Tensor], weight: float | Tensor, copied: Collection[int]
) -> None:
    """`average += weight * (source - average)`, but integers and the indices in `copied` are copied."""
    alike: tuple[list[Tensor], list[Tensor]] = [], []
    for index, (average, source) in enumerate(zip(map(local, averages), map(local, sources), strict=True)):
        if index in copied or not (average.is_floating_point() or average.is_complex()):
            average.copy_(source)
        elif isinstance(weight, Tensor):
            average.lerp_(source.to(average.dtype), weight.to(average.dtype))
        elif average.dtype != source.dtype:
            average.lerp_(source.to(average.dtype), weight)
        else:
            alike[0].append(average)
            alike[1].append(source)
    if alike[0]:
        torch._foreach_lerp_(*alike, float(weight))


@torch.no_grad()
def ema_update(average: nn.Module, source: nn.Module, decay: float) -> None:
    """Move the weights and buffers of `average`, such as a teacher, toward those of `source`.

    Keep `average` in fp32: half precision rounds small moves away.
    """
    _move(list(average.parameters()), list(source.parameters()), 1 - decay, ())
    for own, other in zip(average.buffers(), source.buffers(), strict=True):
        moved = own.lerp(other.to(own.dtype), 1 - decay) if own.is_floating_point() else other
        own.copy_(torch.where(own == other, own, moved))  # Between a mask's infinities lies NaN.


class MovingAverage:
    """The average of a module's trainable weights and its buffers, in at least fp32, sharded as they are."""

    def __init__(self, module: nn.Module, decay: float, warmup: bool = True, patterns: Sequence[str] = ()) -> None:
        self._decay, self._warmup = decay, warmup
        stored = {names.plain(name) for name in module.state_dict()}
        chosen = names.select(stored, patterns, "ema.modules") if patterns else stored
        self._slots: dict[str, tuple[dict, str]] = {}  # By slot, since a forward pass may replace a buffer.
        self.aliases: dict[str, str] = {}
        """For each further name of a tied weight, the name under which it is averaged."""
        first_names: dict[Tensor, str] = {}
        for prefix, owner in module.named_modules(remove_duplicate=False):
            for table in (owner._parameters, owner._buffers):
                for key, tensor in table.items():
                    name = names.plain(names.joined(prefix, key))
                    if tensor is None or not (tensor.requires_grad or table is owner._buffers):
                        continue
                    if name in chosen and first_names.setdefault(tensor, name) == name:
                        self._slots[name] = table, key
        for name, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and tensor in first_names and names.plain(name) not in self._slots:
                self.aliases[names.plain(name)] = first_names[tensor]
        self.tensors = {
            name: t.detach().to(
                torch.promote_types(t.dtype, torch.float32) if t.is_floating_point() else t.dtype, copy=True
            )
            for name, t in zip(self._slots, self._live(), strict=True)
        }
        # Between a mask's infinities lies NaN.
        self._copied = {i for i, t in enumerate(self._live()) if not t.requires_grad and not t.isfinite().all()}

    def _live(self) -> list[Tensor]:
        return [table[key] for table, key in self._slots.values()]

    def weight(self, step: int) -> float:
        """The share of the average that the weights after `step` take; the first step is 1."""
        return 1 - (min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay)

    def update(self, weight: float | Tensor) -> None:
        """Call without gradients enabled."""
        _move(list(self.tensors.values()), self._live(), weight, self._copied)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The module has the averaged weights inside the block, and its own again after it."""
        live = [local(tensor.detach()) for tensor in self._live()]
        kept = [tensor.to("cpu", copy=True) for tensor in live]
        try:
            for tensor, average in zip(live, self.tensors.values(), strict=True):
                tensor.copy_(local(average))
            yield
        finally:
            for tensor, original in zip(live, kept, strict=True):
                tensor.copy_(original)
