"""Taking back what forward passes did to a module's buffers, such as BatchNorm's statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from treadle import names


class Buffers:
    """The buffers that belong in a checkpoint, or those of them whose names `chosen` accepts."""

    def __init__(self, module: nn.Module, chosen: Callable[[str], bool] = lambda name: True) -> None:
        self._slots = [  # By slot, since a forward pass may put another tensor in a buffer's place.
            (owner._buffers, key)
            for prefix, owner in module.named_modules()
            for key, _ in owner._buffers.items()  # TorchScript's table cannot be iterated.
            if key not in owner._non_persistent_buffers_set and chosen(names.plain(names.joined(prefix, key)))
        ]
        self._marked: list[Tensor | None] = []
        self._copies: list[Tensor] = []
        self._layout: list[tuple[torch.Size, torch.dtype]] = []

    def current(self) -> list[Tensor]:
        return [buffer for table, key in self._slots if (buffer := table[key]) is not None]

    def mark(self) -> None:
        """Note the values to go back to."""
        if not self._slots:
            return
        self._marked = [table[key] for table, key in self._slots]
        buffers = [buffer.detach() if buffer.requires_grad else buffer for buffer in self._marked if buffer is not None]
        if (layout := [(buffer.shape, buffer.dtype) for buffer in buffers]) != self._layout:
            self._layout, self._copies = layout, [buffer.clone() for buffer in buffers]
            return
        for dtype in {buffer.dtype for buffer in buffers}:  # One kernel serves only tensors of one type.
            copies = [copy for copy in self._copies if copy.dtype == dtype]
            torch._foreach_copy_(copies, [buffer for buffer in buffers if buffer.dtype == dtype])

    def restore(self) -> None:
        copies = iter(self._copies)
        for (table, key), buffer in zip(self._slots, self._marked, strict=False):
            table[key] = buffer
            if buffer is not None:
                buffer.detach().resize_as_(copy := next(copies)).copy_(copy)

    def restore_if(self, condition: Tensor) -> None:
        """As `restore`, without reading `condition` back to the host, as long as no buffer changed its shape."""
        buffers = self.current()
        if [(buffer.shape, buffer.dtype) for buffer in buffers] == self._layout:
            for buffer, copy in zip(buffers, self._copies, strict=True):
                torch.where(condition, copy, buffer, out=buffer)
        elif condition:
            self.restore()


@contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    buffers = Buffers(module)
    buffers.mark()
    try:
        yield
    finally:
        buffers.restore()
