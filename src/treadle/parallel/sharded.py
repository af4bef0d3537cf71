"""FSDP2: each rank holds some rows of every weight, of its gradient and of its optimizer state."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from treadle.heap import return_large_blocks
from treadle.parallel.blocks import blocks_of
from treadle.parallel.materialize import is_meta, materialize
from treadle.parallel.strategy import Losses, Solo, broadcast, local_norm
from treadle.traces import remember
from treadle.world import is_sharded, local

_SHARDING_STATE = re.compile("^_(parameters$|.*(hook|fsdp|composable))")
"""The attributes that FSDP adds to a module or changes."""


def _nodes(roots: Iterable[Tensor]) -> set[Any]:
    found: set[Any] = set()
    pending = [root.grad_fn for root in roots]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return found


def _zeros(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)


class Sharded(Solo):
    name = "fsdp"
    lockstep = True

    def __init__(self, task: nn.Module, device: torch.device, seed: int, memory: int) -> None:
        # Exchanging once in a step means holding the whole gradient until then.
        self._holds_gradient = sum(p.nbytes for p in task.parameters() if p.requires_grad) < memory / 8
        self._touches: list[Tensor] = []
        self._task: Any = task
        self._restore = None if is_meta(task) else remember(task, _SHARDING_STATE.search)
        self._originals = dict(task.named_parameters())
        self._units: list[Any] = [*blocks_of(task), task]
        if device.type == "cpu":  # Else the gathered blocks fragment the heap, to several times the shards' size.
            return_large_blocks()
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for unit in self._units:  # One at a time, so a task from the meta device is never whole.
            materialize(task, seed, set(unit.modules()))
            whole = [parameter for parameter in unit.parameters() if not is_sharded(parameter)]
            for tensor in (*whole, *unit.buffers()):
                tensor.data = tensor.data.to(device).contiguous()
            broadcast([*whole, *unit.buffers()])
            fully_shard(unit, mesh=mesh, ignored_params={p for p in unit.parameters() if p.ndim == 0})
            for parameter in (parameter for parameter in whole if parameter.ndim):
                parameter.data = parameter.new_empty(0)
        if reduce_unused := getattr(task, "set_reduce_scatter_unused_params", None):  # Newer than torch 2.11.
            reduce_unused(True)
        else:
            for unit in self._units:
                unit.register_forward_pre_hook(self._touch_weights)
        self._scalars = [p for p in task.parameters() if p.ndim == 0 and p.requires_grad]  # Cannot be sharded.

    def _touch_weights(self, unit: nn.Module, _: Any) -> None:
        """Give each weight a gradient, if only zeros. Older FSDP exchanges just those that have one, and so
        mixes up the weights of ranks that used different ones."""
        if torch.is_grad_enabled():
            whole = (p for p in unit.parameters() if p.requires_grad and p.ndim and not is_sharded(p))
            self._touches += [weight.view(-1)[:1].sum() * 0 for weight in whole]

    def backward(self, forward: Callable[[], Losses], last: bool) -> None:
        self._task.set_requires_gradient_sync(last or not self._holds_gradient)
        self._touches = []
        loss, idle = forward()
        live = [] if loss is None else [loss]
        # Every rank must go back through the same blocks, but a mean over nothing has a gradient of NaN.
        for node in _nodes(idle) - _nodes(live) if idle else ():
            node.register_hook(_zeros)
        torch.autograd.backward([*live, *idle, *self._touches])
        for scalar in self._scalars if last else ():
            scalar.grad = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad / dist.get_world_size()
            dist.all_reduce(scalar.grad)

    def norm(self, gradients: list[Tensor], losses: Tensor) -> tuple[Tensor, Tensor]:
        own = [local(gradient) for gradient in gradients if is_sharded(gradient) or dist.get_rank() == 0]
        totals = torch.stack([local_norm(own, losses).double().square(), losses.double()])
        dist.all_reduce(totals)
        return totals[0].sqrt().to(losses.dtype), totals[1]

    def agree(self, buffers: Iterable[Tensor]) -> None:
        broadcast(buffers)

    def gather(self) -> None:
        self._task.unshard()

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def unwrap(self, device: torch.device) -> None:
        """Turn the task back into the plain module that it was, unless it came from the meta device."""
        if self._restore is None:
            return
        self.release()
        for name, parameter in self._task.named_parameters():
            value = parameter.full_tensor() if is_sharded(parameter) else parameter
            self._originals[name].data = value.detach().to(device)
        self._restore()
        self._task.to(device)
