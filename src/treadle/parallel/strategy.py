"""How gradients get from the passes to the optimizer: alone, or through DDP."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn

Losses = tuple[Tensor | None, list[Tensor]]
"""A pass's weighted loss, if it has one, and the terms that must add nothing."""


class Solo:
    """One rank. The other strategies change what differs; every rank must make each of their calls."""

    name = "solo"
    lockstep = False
    """Whether a forward pass is a collective, so that all ranks must make the same number."""

    def start(self) -> None:
        """Call once the weights have their final layout."""

    def backward(self, forward: Callable[[], Losses], last: bool) -> None:
        """One pass. The `last` of a step also exchanges the gradients, which are averaged over ranks."""
        loss, _ = forward()
        if loss is not None:
            loss.backward()

    def norm(self, gradients: list[Tensor], losses: Tensor) -> tuple[Tensor, Tensor]:
        """The whole gradient's norm, and a number that is finite if every rank's `losses` is."""
        return local_norm(gradients, losses), losses

    def agree(self, buffers: Iterable[Tensor]) -> None:
        """Give every rank rank 0's values."""

    def gather(self) -> None:
        """Make the task usable through methods other than `forward`."""

    def release(self) -> None:
        """After passes without gradients, leave the weights as the optimizer knows them."""


def local_norm(gradients: list[Tensor], like: Tensor) -> Tensor:
    if not gradients:
        return torch.zeros_like(like)
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))


def broadcast(tensors: Iterable[Tensor]) -> None:
    if shared := [tensor.detach() for tensor in tensors]:
        dist._broadcast_coalesced(dist.group.WORLD, shared, 1 << 26, 0)  # type: ignore[arg-type]


class _Anchored(nn.Module):
    """Adds one parameter that every pass uses, so that a rank with nothing to learn from still takes part
    in the exchange. Its gradient is NaN if the loss is not finite, which tells the other ranks for free."""

    def __init__(self, task: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.task = task
        self.anchor = nn.Parameter(torch.zeros((), device=device))

    def forward(self, forward: Callable[[], Losses]) -> Tensor:
        loss, _ = forward()
        return self.anchor * 0 if loss is None else loss + self.anchor * (loss.detach() * 0)


class Replicated(Solo):
    name = "ddp"

    def __init__(self, task: nn.Module, device: torch.device) -> None:
        self._anchored = _Anchored(task, device)
        self.agree([*task.parameters(), *task.buffers()])

    def start(self) -> None:
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first step,
        # which would make a resumed run round differently.
        self._ddp = nn.parallel.DistributedDataParallel(
            self._anchored, broadcast_buffers=False, init_sync=False, find_unused_parameters=True
        )

    def backward(self, forward: Callable[[], Losses], last: bool) -> None:
        with nullcontext() if last else self._ddp.no_sync():
            self._ddp(forward).backward()

    def norm(self, gradients: list[Tensor], losses: Tensor) -> tuple[Tensor, Tensor]:
        anchor = self._anchored.anchor
        verdict, anchor.grad = anchor.grad, None
        assert verdict is not None
        return local_norm(gradients, losses), verdict

    def agree(self, buffers: Iterable[Tensor]) -> None:
        broadcast(buffers)
