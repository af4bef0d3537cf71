"""Trying a fast path, or a cut, on the probe's examples against plain eager arithmetic."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data.order import Ids
from treadle.engine import fastpaths, tally
from treadle.engine.hardware import autocast
from treadle.engine.objective import Pass, add_counts, is_loss, values_of, weigh
from treadle.engine.probe import Probe
from treadle.errors import brief
from treadle.parallel.strategy import Losses, Solo
from treadle.world import World, local

TOLERANCE = {"bf16": 0.2, "fp16": 0.2, "channels_last": 0.02, "compile": 0.02}
"""The relative error that rounding explains. A ReLU that flips on one of a few examples costs a percent."""


class Trial(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]
    means: Mapping[str, float] = {}


class Rehearsal:
    """Every rank makes each call, and all get the same verdict."""

    def __init__(self, probe: Probe, world: World) -> None:
        self.probe, self._world = probe, world
        self._plain: Trial | None = None
        self._cut_errors: dict[tuple[int, bool], float | None] = {}
        self.takes_any_cut = True
        """False once `cut_error` has seen the task fail on a part of a batch."""
        self.uneven_metrics: list[str] = []
        """Those that `cut_error` has seen change with the cut."""

    def trial(
        self,
        groups: Sequence[Ids],
        precision: str | None = None,
        call: Callable[..., Any] | None = None,
        rung: int | None = None,
    ) -> Trial:
        """The loss and gradient of one step made of these passes."""
        probe, total = self.probe, 0.0
        measured: list[tally.Measured] = []
        backward = probe.strategy.backward if probe.strategy.lockstep else Solo().backward

        def forward(each: Pass) -> Losses:
            nonlocal total
            with autocast(probe.device, precision or probe.precision):
                values = values_of((probe.task if call is None else call)(each.batch))
            loss, idle = weigh(values, each.counts, totals, probe.task.sums_losses)
            total += 0.0 if loss is None else float(loss.detach())
            measured.append(({n: v.detach() if isinstance(v, Tensor) else v for n, v in values.items()}, each.counts))
            return loss, idle

        with probe.traceless(eager=call is None), torch.enable_grad():
            passes = [probe.make_pass(ids, rung) for ids in groups]
            totals = add_counts([each.counts for each in passes])
            try:
                for each in passes:
                    backward(lambda each=each: forward(each), True)  # type: ignore[misc]
                named = probe.task.named_parameters()
                gradients = {name: local(p.grad).to_dense() for name, p in named if p.grad is not None}
                return Trial(total, gradients, tally.means(tally.tallies([measured], probe.task.sums_losses)[0]))
            finally:
                probe.task.zero_grad()

    def distance(self, reference: Trial, other: Trial, with_loss: bool = True) -> float:
        """The relative error of the gradient or of the loss, whichever is larger; 0 if there is no reference."""
        sums = {"size": 0.0, "error": 0.0}
        for name in {**reference.gradients, **other.gradients}:
            expected, found = (trial.gradients.get(name, torch.zeros(())) for trial in (reference, other))
            sums["size"] += float(torch.linalg.vector_norm(expected)) ** 2
            sums["error"] += float(torch.linalg.vector_norm(found - expected)) ** 2
        sums |= {"loss": abs(reference.loss) + 0.01, "shift": abs(other.loss - reference.loss) if with_loss else 0}
        totals = self._world.sum(sums)
        if not math.isfinite(totals["size"] + totals["loss"]) or totals["size"] < 1e-20:
            return 0.0
        errors = math.sqrt(totals["error"] / totals["size"]), totals["shift"] / totals["loss"]
        return max(errors) if all(map(math.isfinite, errors)) else math.inf

    def _reference(self) -> Trial:
        probe = self.probe
        self._plain = self._plain or probe.within_memory(lambda: self.trial([probe.ids[: probe.size]]))
        return self._plain

    def _rounding(self) -> float:
        return 0.05 if self.probe.rounds_coarsely else 2e-3

    def ignores_padding(self, rung: int) -> bool:
        """Whether the task takes a batch that is padded beyond its longest example, with the same result."""
        probe, trials = self.probe, None
        with suppress(Exception):
            trials = self._reference(), self.trial([probe.ids[: probe.size]], rung=rung)
        if not all(self._world.gather(trials is not None)) or trials is None:
            return False
        rounding = self._rounding() if probe.precision == "fp32" else TOLERANCE["bf16"]
        return self.distance(*trials) <= rounding or any(self._world.gather(probe.noisy))

    def objection(self, path: str, ragged: bool = False) -> str | None:
        """Why `path`, one of `TOLERANCE`'s, must not be used."""
        probe = self.probe
        try:
            plain = self._reference()
        except Exception as error:
            return f"the plain pass to compare it with raised {brief(error)}"
        layout: AbstractContextManager[Any] = nullcontext()
        if path == "channels_last":
            layout = fastpaths.channels_last(probe.task)
        failure, fast = None, plain
        try:
            with layout:
                call = torch.compile(probe.task, dynamic=ragged) if path == "compile" else None
                fast = self.trial([probe.ids[: probe.size]], path if path in ("bf16", "fp16") else None, call)
        except Exception as error:
            failure = f"it raised {brief(error)}"
        if failure := next(filter(None, self._world.gather(failure)), None):
            return failure
        gap = self.distance(plain, fast)
        rounding = TOLERANCE[path if probe.precision == "fp32" else "bf16"]
        return f"it is {gap:.0%} away from plain {probe.precision}" if gap > rounding else None

    def forget(self) -> None:
        """Free the plain gradient, which is as large as the model."""
        self._plain = None

    def cut_error(self, limit: int) -> float | None:
        """How far a cut gradient is from the whole one, if that is more than rounding and can be judged."""
        key = max(2, min(limit, self.probe.size)), self.probe.training
        if key not in self._cut_errors:
            self._cut_errors[key] = self._cut_error(key[0])
        return self._cut_errors[key]

    def _cut_error(self, size: int) -> float | None:
        probe, rounding = self.probe, self._rounding()
        groups = [probe.ids[start : start + size] for start in range(0, len(probe.ids), size)]
        parts = [probe.ids[start : start + 1] for start in range(len(probe.ids))]
        if sum(p.numel() for p in probe.task.parameters()) > 1e7:  # Even one example's pass is costly then.
            groups = [groups[0][:3]] if size > 2 else groups[:2]
            parts = [part for group in groups for part in (group[:1], group[1:]) if len(part)]
        try:
            whole, cut = self.trial(groups, "fp32"), self.trial(parts, "fp32")
        except Exception:  # Some tasks cannot take a single example, and the run may never give them one.
            whole = cut = Trial(0, {})
            self.takes_any_cut = False
        self.takes_any_cut = all(self._world.gather(self.takes_any_cut))
        error = self.distance(whole, cut, with_loss=False)
        shared = (name for name in whole.means if name in cut.means and not is_loss(name))
        uneven = [n for n in shared if not math.isclose(whole.means[n], cut.means[n], rel_tol=rounding, abs_tol=1e-6)]
        self.uneven_metrics = [] if any(self._world.gather(probe.noisy)) else self._world.gather(uneven)[0]
        if error <= rounding or any(self._world.gather(probe.noisy)):
            return None
        probe.noisy = self.distance(whole, self.trial(groups, "fp32")) > rounding  # From a generator of the task's own.
        return None if probe.noisy else error
