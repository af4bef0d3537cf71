"""Whether a run's steps are re-cut by length, and on what terms."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from treadle.data.cut import Cut
from treadle.data.order import Ids
from treadle.data.recut import LengthCut, Recut, longest_below_rungs
from treadle.data.stream import Stream
from treadle.engine.dropout import WithoutDropout
from treadle.engine.hardware import RATES, Hardware
from treadle.engine.objective import is_loss
from treadle.engine.probe import Work
from treadle.engine.rehearsal import Rehearsal
from treadle.trees import size_of
from treadle.world import World, local

_SECONDS_PER_LAYER = 1e-4
"""The host's time for one layer, forward and backward, with the operations between layers."""
_WORTHWHILE = 0.03


@dataclass
class Recutter:
    lengths: Ids
    stream: Stream
    work: Work
    hardware: Hardware
    world: World
    rehearsal: Rehearsal

    def terms(self, fitting: int) -> Recut:
        """`fitting` is how many examples as long as the probe's fit in memory."""
        probe = self.rehearsal.probe
        arithmetic, traffic = RATES[self.hardware.device.type]
        probed = max(1, int(self.lengths[probe.ids[: probe.size]].max()))
        per_unit = (self.work.flops / arithmetic + 6 * self.work.activation_bytes / traffic) / probed
        # Each pass reads the weights twice, and makes a gradient and adds it to the step's.
        weights = sum(local(p).nbytes * (8 if p.requires_grad else 2) for p in probe.task.parameters())
        per_pass = (4 + self.work.layers) * _SECONDS_PER_LAYER + weights / traffic
        return self._agreed(Recut(round(per_pass / max(per_unit, 1e-9), 1), min(fitting * probed, 1 << 40)))

    def _agreed(self, own: Recut) -> Recut:
        costs, lengths = zip(*self.world.gather([own.pass_cost, own.pass_length]), strict=True)
        return Recut(costs[0], min(lengths))

    def _first_steps(self) -> list[Ids]:
        return [draw.ids for draw in self.stream.draws(0, 16)]

    def has_few_shapes(self) -> bool:
        """Whether whole steps already do, as when most examples are cut off at one length."""
        return len({(len(ids), int(self.lengths[ids].max())) for ids in self._first_steps()}) <= 4

    def pays(self, recut: Recut, limit: int, even_limit: int) -> bool:
        """Whether the slowest rank has less to do than under an even cut, in the first steps."""
        probe, ranks = self.rehearsal.probe, self.world.size
        steps = self._first_steps()

        def cost(cuts: list[Cut]) -> float:
            def of(ids: Ids, cut: Cut) -> float:
                return sum(len(part) * self.lengths[ids[part]].max() + recut.pass_cost for part in cut.passes(ids))

            return sum(max(of(ids, cut) for cut in cuts) for ids in steps)

        seen = sorted({0, ranks // 2, ranks - 1})
        sorted_ = LengthCut(limit, 0, ranks, lengths=self.lengths, recut=recut, lockstep=probe.strategy.lockstep)
        before = cost([Cut(even_limit, rank, ranks) for rank in seen])
        return cost([replace(sorted_, rank=rank) for rank in seen]) < (1 - _WORTHWHILE) * before

    def objection(self, limit: int) -> str | None:
        """Why a task whose examples do not interact must not, or need not, be cut by length."""
        probe = self.rehearsal.probe
        if len(set(self.lengths[probe.ids].tolist())) == 1:
            return "nearly all examples have one length"
        if objection := self._changes(limit):
            return objection
        if self._has_one_size():
            return "a batch has one size whatever its lengths. Let collate pad only to the longest example"
        if not probe.task.overrides("counts") and not probe.training:
            # Such a task has promised nothing, so what it does only in training must be seen too.
            with ExitStack() as stack, WithoutDropout():
                for name in ("training", "noisy"):
                    stack.callback(setattr, probe, name, getattr(probe, name))
                probe.training = True
                return self._changes(limit)
        return None

    def _changes(self, limit: int) -> str | None:
        rehearsal, probe = self.rehearsal, self.rehearsal.probe
        error = rehearsal.cut_error(limit)
        if not rehearsal.takes_any_cut:
            return "the task fails on a single example"
        if error is not None:
            return (
                f"the task's gradient changes by {error:.1%} when a batch is cut. Mask the padding, and define "
                "counts(batch) to say what each mean is over"
            )
        if any(self.world.gather(probe.noisy)) and not probe.task.overrides("counts"):
            return "the task draws random numbers, so its counts cannot be checked. Define counts(batch) to state them"
        if unsettled := [name for name, loss in self.counted_as().items() if not loss]:
            return f"'{unsettled[0]}' changes when a batch is cut. Say in counts(batch) what it is a mean over"
        return None

    def counted_as(self) -> dict[str, str]:
        """Call after `objection`. A metric of tokens is nearly always over those of the loss, if that has one count."""
        named = self.rehearsal.probe.make_pass(self.rehearsal.probe.ids[:1]).counts.named
        losses = [name for name in named if is_loss(name)]
        loss = "loss" if "loss" in losses else losses[0] if len(losses) == 1 else ""
        return {name: loss for name in self.rehearsal.uneven_metrics if name not in named}

    def _has_one_size(self) -> bool:
        """Whether the data is padded already, and the task does not trim it."""
        probe, ids = self.rehearsal.probe, np.concatenate(self._first_steps())
        ends = ids[[[self.lengths[ids].argmin()], [self.lengths[ids].argmax()]]]
        alike = len({size_of(probe.make_pass(end).batch) for end in ends}) == 1
        return all(self.world.gather(alike)) and len({probe.work_of(end) for end in ends}) == 1

    def can_round(self) -> bool:
        """Whether a batch can be padded further, by collating it with a longer example and dropping that row."""
        probe, rungs = self.rehearsal.probe, longest_below_rungs(self.lengths)
        ids = probe.ids[: probe.size]
        longer = rungs[self.lengths[rungs] > self.lengths[ids].max()].tolist()
        pads = bool(longer) and all(probe.examples.pads_like(ids, rung) for rung in longer)
        return all(self.world.gather(pads)) and self.rehearsal.ignores_padding(longer[0])
