"""A few fixed examples, run through the task so that they leave no trace in the run."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.digest import summary
from treadle.data.examples import Examples
from treadle.data.order import Ids, order_of
from treadle.engine.buffers import buffers_kept
from treadle.engine.hardware import autocast, is_out_of_memory
from treadle.engine.objective import Pass, Values, check_names, count, is_loss, values_of
from treadle.errors import InputError
from treadle.parallel.strategy import Solo
from treadle.seeds import derive, preserved, watched
from treadle.task import Task
from treadle.traces import remember
from treadle.trees import map_tensors, tensors_in, to_device

log = logging.getLogger(__name__)
T = TypeVar("T")
SEED = derive("probe")


def short_examples(dataset: Any, lengths: Ids | None) -> Ids:
    """Eight seeded ids. Given lengths, they spread over the shorter half, since equal ones hide wrong counts."""
    ids = order_of(dataset, SEED, 32)(np.arange(min(len(dataset), 32)))  # One batch, so they can be collated.
    if lengths is None or len(ids) <= 8:
        return ids[:8]
    ids = ids[np.argsort(lengths[ids], kind="stable")]
    ids = ids[: max(8, len(ids) // 2, 1 + int((lengths[ids] > lengths[ids[0]]).argmax()))]
    return ids[np.linspace(0, len(ids) - 1, 8).astype(int)[[0, 7, 2, 5, 1, 6, 3, 4]]]


@dataclass(frozen=True)
class Work:
    """What one example costs in a training step, counted at the layers."""

    flops: float
    activation_bytes: float
    layers: int
    """The calls of layers in a pass, however many examples it has."""


@dataclass
class Probe:
    task: Task
    examples: Examples
    ids: Ids
    size: int
    """How many of the `ids` go in one pass."""
    device: torch.device
    strategy: Solo
    precision: str = "fp32"
    training: bool = False
    """True for a task that gives its loss only in training mode."""
    noisy: bool = False
    """Whether the task or its collation draws random numbers even with dropout off."""

    def __post_init__(self) -> None:
        self._batches: dict[tuple[bytes, int | None], Any] = {}

    def make_pass(self, ids: Ids, rung: int | None = None) -> Pass:
        if (key := (ids.tobytes(), rung)) not in self._batches:
            with preserved(torch.device("cpu")):  # Reading seeds the generators, and happens only once.
                self._batches[key] = self.examples.batch(ids, ids, rung)
        batch = map_tensors(Tensor.clone, self._batches[key])  # A task may change its batch in place.
        return Pass(to_device(batch, self.device), count(self.task, batch, len(ids)))

    @property
    def is_ragged(self) -> bool:
        shapes = ([t.shape for t in tensors_in(example)] for example in self.examples.read(self.ids, self.ids))
        return len({tuple(each) for each in shapes}) > 1

    @property
    def rounds_coarsely(self) -> bool:
        """Whether TF32 or half-precision weights are in play."""
        halves = any(parameter.dtype.itemsize < 4 for parameter in self.task.parameters())
        return halves or torch.get_float32_matmul_precision() != "highest"

    @contextmanager
    def traceless(self, eager: bool = True) -> Iterator[None]:
        """Dropout is off and the generators are seeded; afterwards the task is as it was."""
        with ExitStack() as stack:
            stack.callback(self.strategy.release)
            if not self.strategy.lockstep:  # Sharding keeps state of its own on the modules.
                stack.callback(remember(self.task))
                stack.callback(self._weights_kept())
            for part in self.task.modules():
                stack.callback(setattr, part, "training", part.training)
            stack.enter_context(buffers_kept(self.task))
            if eager and "torch._dynamo" in sys.modules:  # Parts that the user compiled would compile again.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for part in self.task.modules():
                part.training = part.training and self.training  # Not by `eval()`, in which some merge weights.
                if isinstance(part, nn.RNNBase):
                    stack.callback(setattr, part, "dropout", part.dropout)
                    part.training, part.dropout = True, 0.0  # cuDNN has no backward in evaluation mode.
            with watched(SEED, self.device) as used, torch.set_grad_enabled(not self.strategy.lockstep):
                yield
            self.noisy |= bool(used)

    def _weights_kept(self) -> Callable[[], None]:
        """A forward pass rarely changes weights, so they are copied only if they are small or known to."""
        weights = list(self.task.parameters())
        if sum(weight.nbytes for weight in weights) > 1 << 24:
            weights = [p for m in self.task.modules() if getattr(m, "max_norm", None) for p in m.parameters()]
        kept = [(weight, weight.detach().clone()) for weight in weights]
        gradients = [(parameter, parameter.grad) for parameter in self.task.parameters()]
        self.task.zero_grad()

        def restore() -> None:
            for weight, value in kept:
                weight.data.copy_(value)
            for parameter, gradient in gradients:
                parameter.grad = gradient

        return restore

    def _values(self, ids: Ids) -> Values:
        each = self.make_pass(ids)
        with autocast(self.device, self.precision):
            values = values_of(self.task(each.batch))
        check_names(each.counts, values)
        return values

    def within_memory(self, action: Callable[[], T]) -> T:
        while True:
            try:
                return action()
            except Exception as error:
                if self.size == 1 or not is_out_of_memory(error):
                    raise
            self.size //= 2

    def measure(self) -> Work:
        """Check what the task returns, and count its work. Call this first."""
        ids = self.ids[: self.size]
        self._repeatable = summary(self.examples.batch(ids, ids)) == summary(self.examples.batch(ids, ids))
        self.noisy = not self._repeatable or self.examples.collating_draws(ids)
        try:
            return self.within_memory(lambda: self.work_of(self.ids[: self.size]))
        except Exception as error:
            log.debug("The task does not run in evaluation mode: %s", error)
        self.training = True
        return self.within_memory(lambda: self.work_of(self.ids[: self.size]))

    def work_of(self, ids: Ids) -> Work:
        flops = activations = layers = 0

        def note(module: nn.Module, _: Any, output: Any) -> None:
            nonlocal flops, activations, layers
            layers += not module._modules
            outputs = [t for t in tensors_in(output) if t.layout is torch.strided and not t.is_nested]
            activations += sum(tensor.nbytes for tensor in outputs) if not module._modules else 0
            weights = sum(p.numel() for p in module.parameters(recurse=False) if p.ndim > 1)
            if weights and outputs and outputs[0].ndim and not isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
                width = getattr(module, "out_channels", outputs[0].shape[-1])
                flops += 6 * weights * outputs[0].numel() // max(width, 1)

        with self.traceless(), ExitStack() as hooks:
            for module in self.task.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(note))
            values = self._values(ids)
            learns = any(getattr(value, "requires_grad", False) for name, value in values.items() if is_loss(name))
            expected = not self.training or self.make_pass(ids).counts.of("loss")
            if expected and not learns and torch.is_grad_enabled():
                raise InputError(
                    "The loss does not depend on any trainable parameter. Return it as a tensor, without "
                    ".item(), .detach() or torch.no_grad(), and leave some parameters unfrozen."
                )
        return Work(flops / len(ids), activations / len(ids), layers)

    def reading(self, ids: list[int] | None = None) -> dict[str, Any]:
        """The losses of the current weights, as JSON data to store with them; empty if no rerun could match."""
        if not self._repeatable:
            return {}
        chosen = self.ids[: self.size] if ids is None else np.array(ids)
        with self.traceless():
            values = self._values(chosen)
            losses = {n: float(v.detach() if isinstance(v, Tensor) else v) for n, v in values.items() if is_loss(n)}
        finite = {name: value if math.isfinite(value) else None for name, value in losses.items()}
        conditions = {"noisy": self.noisy, "device": self.device.type, "precision": self.precision}
        return {"ids": chosen.tolist(), "losses": finite, **conditions}

    def disagreement(self, stored: Mapping[str, Any], same_arithmetic: bool) -> str | None:
        """How the losses differ from a stored reading, beyond what rounding explains."""
        if not stored or not self._repeatable or (stored["noisy"] and stored["device"] != self.device.type):
            return None
        try:
            now, before = self.reading(stored["ids"])["losses"], stored["losses"]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.warning("The stored probe loss cannot be checked: its examples do not fit in this memory.")
            return None
        coarse = self.rounds_coarsely or self.precision != "fp32" or stored["precision"] != "fp32"
        relative, absolute = (1e-5, 1e-9) if same_arithmetic else (5e-2, 1e-2) if coarse else (1e-3, 1e-4)
        for name in {**before, **now}:
            old, new = before.get(name, "absent"), now.get(name, "absent")
            numbers = isinstance(old, float) and isinstance(new, float)
            if not (math.isclose(old, new, rel_tol=relative, abs_tol=absolute) if numbers else old == new):
                return f"'{name}' of the saved weights on the same examples: {old} -> {new}"
        return None
