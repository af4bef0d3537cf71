"""One optimizer step."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.engine import tally
from treadle.engine.buffers import Buffers
from treadle.engine.hardware import autocast
from treadle.engine.objective import Counts, Pass, Scalar, values_of, weigh
from treadle.engine.tables import Tables
from treadle.engine.tally import Measured
from treadle.errors import InputError
from treadle.names import plain
from treadle.optim.ema import MovingAverage
from treadle.optim.optimizer import Optimizer
from treadle.optim.scaler import LossScale
from treadle.parallel.strategy import Losses, Solo, local_norm
from treadle.seeds import GENERATORS, derive, seed_globals
from treadle.task import Task
from treadle.world import World, local

QUEUED_STEPS = 2
"""The steps that a GPU may still have to run when the host has gone on."""
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

Guard = Callable[[], AbstractContextManager[Any]]


class Outcome(NamedTuple):
    measured: list[Measured]
    skipped: Scalar
    """1 if the loss or the gradient was not finite, and so nothing changed."""
    norm: Scalar | None
    """None if the step did not need it; `Stepper.norm` then gives it until the next step."""


@dataclass
class Stepper:
    task: Task
    optimizer: Optimizer
    strategy: Solo
    device: torch.device
    seed: int
    precision: str = "fp32"
    world: World = field(default_factory=World)
    clip_norm: float | None = None
    scaler: LossScale | None = None
    averages: Sequence[MovingAverage] = ()
    frozen: set[str] = field(default_factory=set)
    call: Callable[[Any], Any] | None = None
    """The compiled task, if there is one."""
    static: bool = False
    tables: Tables = field(default_factory=Tables)

    def __post_init__(self) -> None:
        self.on_device = self.optimizer.fused and self.device.type != "cpu"
        """Whether to decide a skip on the device. Otherwise the host reads one number, which on a CPU is free."""
        self.whole = True
        """False while an update is half applied."""
        self._buffers = Buffers(self.task)
        self._frozen_buffers = Buffers(self.task, self.frozen.__contains__)
        self._frozen_buffers.mark()
        self._generators = ("torch",) if self.static else GENERATORS
        self._zero, self._one = (torch.full((), value, dtype=torch.float32, device=self.device) for value in (0, 1))
        self._weights = [torch.zeros((), device=self.device) for _ in self.averages]
        self._untrained = [(name, p) for name, p in self.task.named_parameters() if not p.requires_grad]
        self._queued: list[Any] = []
        # Training never reads BatchNorm's statistics, so ranks need agree on those only to validate.
        norms = {plain(name) for name, module in self.task.named_modules() if type(module) in _NORMS}
        self._shared_buffers = Buffers(self.task, lambda name: name.rpartition(".")[0] not in norms)
        self._has_hook = self.task.overrides("after_step")

    def __call__(self, step: int, passes: Sequence[Pass], totals: Counts, guard: Guard = nullcontext) -> Outcome:
        """Take the step after `step` earlier ones. Only inside `guard` may an exception be raised into it;
        whatever is raised there, the task is left as it was."""
        vars(self.task)["current_step"] = step  # Module.__setattr__ takes microseconds.
        for average, weight in zip(self.averages, self._weights, strict=True):
            if self.on_device:
                weight.fill_(average.weight(step + 1))
        outcome = self.run(step, passes, totals, guard)
        if self._has_hook and not outcome.skipped:
            if self.task.wants_step_means:
                own = tally.tallies([outcome.measured], self.task.sums_losses)
                vars(self.task)["step_means"] = tally.means(tally.over_ranks(own, self.world)[0])
            with torch.no_grad():
                self.task.after_step(step + 1)
            vars(self.task).pop("step_means", None)
        vars(self.task)["current_step"] = step + 1
        self.whole = True
        if self._untrained and (thawed := next((n for n, p in self._untrained if p.requires_grad), None)):
            raise InputError(
                f"'{thawed}' was unfrozen during the run, but the optimizer was made without it. "
                "Use stages, each with its own freeze."
            )
        if self.device.type == "cuda":  # Keeps the host near the device, so that a step's time is known.
            self._queued.append(torch.cuda.current_stream(self.device).record_event())
            if len(self._queued) > QUEUED_STEPS:
                self._queued.pop(0).synchronize()
        return outcome

    def seed_pass(self, step: int, key: int, index: int) -> None:
        seed_globals(derive(self.seed, "step", step, key), self._generators, self.device)
        if self.strategy.lockstep:  # Layer drop, which draws on the host, must skip the same blocks on all ranks.
            seed_globals(derive(self.seed, "pass", step, index), self._generators)

    def run(self, step: int, passes: Sequence[Pass], totals: Counts, guard: Guard, seeds: bool = True) -> Outcome:
        """The step's tensor work, which is all that a CUDA graph captures."""
        measured: list[Measured] = []
        losses: list[Tensor] = []
        scale = self.world.size if self.scaler is None else self.scaler.scale * self.world.size

        def forward(each: Pass) -> Losses:
            if seeds:
                self.seed_pass(step, each.key, len(measured))
            with autocast(self.device, self.precision):
                values = values_of((self.task if self.call is None else self.call)(each.batch))
            loss, idle = weigh(values, each.counts, totals, self.task.sums_losses, scale)
            if loss is not None:
                losses.append(loss.detach())
            measured.append(({n: v.detach() if isinstance(v, Tensor) else v for n, v in values.items()}, each.counts))
            return loss, idle

        self.optimizer.clear()
        self._buffers.mark()
        try:
            with guard():
                for index, each in enumerate(passes, 1):
                    self.strategy.backward(lambda each=each: forward(each), index == len(passes))  # type: ignore[misc]
                if not passes:
                    self.strategy.backward(lambda: (None, []), True)
        except BaseException:
            self.optimizer.clear()
            self._buffers.restore()
            raise
        self.whole = False
        with torch.no_grad():
            return Outcome(measured, *self._update(step, sum(losses[1:], losses[0]) if losses else self._zero))

    def _update(self, step: int, loss: Tensor) -> tuple[Scalar, Scalar | None]:
        self.tables.collect()
        gradients = self._gradients()
        if self._checks_only and gradients:
            found = self._zero.clone()
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, self._one)
            return self._apply(step, float(found.tolist() or not math.isfinite(loss.tolist()))), None  # type: ignore[arg-type]
        norm, loss = self.strategy.norm(gradients, loss)
        norm = self._rescale(gradients, norm)
        skipped = (~(norm + loss).isfinite()).float()
        return self._apply(step, skipped if self.on_device else float(skipped)), norm

    @property
    def _checks_only(self) -> bool:
        """On a CPU, looking for non-finite values takes half as long as a norm that nothing needs."""
        plain = self.clip_norm is None and self.scaler is None and self.world.size == 1
        return plain and self.optimizer.fused and not self.on_device

    def _gradients(self) -> list[Tensor]:
        dense = [gradient for parameter in self.optimizer.parameters if (gradient := parameter.grad) is not None]
        return dense + self.tables.gradients

    def norm(self) -> Tensor:
        """Of the last step's gradient."""
        return local_norm(self._gradients(), self._zero)

    def _apply(self, step: int, skipped: Scalar) -> Scalar:
        self._frozen_buffers.restore()
        if isinstance(skipped, Tensor):
            self.optimizer.step(skipped)
            self._buffers.restore_if(skipped > 0)
        elif skipped:
            self._buffers.restore()
        else:
            self.tables.lay_out()
            self.optimizer.step()
            self.tables.clear_away()
        if self.world.size > 1:
            self.strategy.agree(self._shared_buffers.current())
        for average, weight in zip(self.averages, self._weights, strict=True):
            if self.on_device:
                average.update(weight * (1 - skipped))
            elif not skipped:
                average.update(average.weight(step + 1))
        if self.scaler is not None:
            self.scaler.update(self._zero + skipped)
        return skipped

    def _rescale(self, gradients: list[Tensor], norm: Tensor) -> Tensor:
        """Undo the loss scale and clip, in one pass over the gradients. Returns the unscaled norm."""
        factor = None
        if self.scaler is not None:
            factor = self.scaler.scale.reciprocal()
            norm = norm * factor
        if self.clip_norm is not None:
            clip = (self.clip_norm / (norm + 1e-6)).clamp(max=1)
            factor = clip if factor is None else factor * clip
        if factor is not None and gradients:
            torch._foreach_mul_([local(gradient) for gradient in gradients], factor)
        return norm
