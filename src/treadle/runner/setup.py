"""A stage up to its plan: the job checked against the run, and the task placed, loaded and rehearsed."""

from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from treadle.checkpoint.reading import Checkpoint
from treadle.checkpoint.weights import assign
from treadle.engine.freezing import frozen, set_training
from treadle.engine.plan import Planner, choose_strategy, room_for_reuse
from treadle.engine.probe import Probe, short_examples
from treadle.engine.recutting import Recutter
from treadle.engine.rehearsal import Rehearsal
from treadle.heap import large_blocks_kept
from treadle.parallel.blocks import recomputed
from treadle.runner import identity as identities
from treadle.runner.context import Context
from treadle.runner.inputs import Inputs
from treadle.runner.placing import place, reference_precision, summary, torch_switches
from treadle.runner.planning import Planning
from treadle.runner.resuming import Start, adopt_ranking, check_start, ranking_of, total_steps
from treadle.runner.state import carry_over, make_optimizer


class Setup:
    """Call `check` and then `prepare`. What they do to the task is undone when `scope` closes."""

    def __init__(self, context: Context, inputs: Inputs, start: Start, scope: ExitStack) -> None:
        self.context, self.inputs, self.start, self.scope = context, inputs, start, scope
        self.settings, self.task, self.progress = inputs.settings, inputs.task, start.progress
        self._reading: dict[str, Any] = {}

    def identify(self) -> None:
        settings, inputs = self.settings, self.inputs
        for module in self.task.modules():
            self.scope.callback(setattr, module, "training", module.training)
        inputs.initialise_lazy_layers()
        inputs.check_storable()
        self.frozen = self.scope.enter_context(frozen(self.task, settings.freeze))
        own = identities.identify(settings, self.task, inputs.train, inputs.lengths, self.context.hardware.signature)
        self.identity = identities.check_ranks_agree(own, self.context.world)

    def check(self) -> None:
        """Refuse bad settings and changed jobs, before the task or the run folder is touched."""
        context, settings = self.context, self.settings
        self.identify()
        make_optimizer(self.task, settings)
        self.stream, self.ranking = self.inputs.stream(self.progress.cursor), ranking_of(settings)
        self.total = total_steps(settings, self.progress, self.stream, len(self.inputs.train))
        device = context.world.first(lambda: context.hardware.model)
        check_start(self.start, settings, self.identity, self.total, context.folder.path, device)
        adopt_ranking(self.start, self.ranking)

    def prepare(self) -> None:
        context, settings = self.context, self.settings
        self.scope.enter_context(torch_switches(settings))
        name = choose_strategy(settings.strategy, self.task, context.hardware, context.world)
        self.summary, unwrap = summary(self.task), self.scope if context.returns_task else None
        self.strategy = place(self.task, name, context.hardware, context.world, settings.seed, unwrap)
        self._load_weights()
        self.scope.enter_context(recomputed(self.task, settings.recompute))
        set_training(self.task, self.frozen)
        self.static = self.task.static
        self._plan()

    def _load_weights(self) -> None:
        if self.start.checkpoint:
            assign(self.task, self.start.checkpoint.part("model"))
        else:
            if self.start.weights is not None:
                carry_over(self.task, self.start.weights)
            for source in self.settings.init_from:
                from treadle.checkpoint.initial import load_initial

                load_initial(self.task, **source.model_dump())
            with torch.no_grad():
                self.task.before_stage()
        self.task.current_step = self.progress.step

    def _plan(self) -> None:
        context, settings, inputs, world = self.context, self.settings, self.inputs, self.context.world
        most = settings.batch_size
        if settings.batch_length and inputs.lengths is not None:
            most = min(most, max(1, settings.batch_length // max(1, int(inputs.lengths.min()))))
        self.share = -(-most // world.size)
        stored = self.start.checkpoint.record["plan"] if self.start.checkpoint else None
        limits = [8, self.share, settings.micro_batch, stored and stored["chosen"]["micro_batch"]]
        size = min(limit for limit in limits if isinstance(limit, int))
        ids = short_examples(inputs.job.train, inputs.lengths)
        device, precision = context.hardware.device, reference_precision(settings)
        self.probe = probe = Probe(self.task, inputs.train, ids, size, device, self.strategy, precision)
        work = probe.measure()
        rows = self.share if settings.micro_batch == "auto" else min(self.share, settings.micro_batch)
        if room := room_for_reuse(self.task, rows * work.activation_bytes, context.hardware, world):
            self.scope.enter_context(large_blocks_kept(room))
        self.ragged = probe.is_ragged or (inputs.lengths is not None and bool(np.ptp(inputs.lengths)))
        steps = self.total - self.progress.first_step
        rehearsal, hardware = Rehearsal(probe, world), context.hardware
        planner = Planner(self.task, hardware, world, rehearsal, work, self.share, steps, self.ragged)
        if inputs.lengths is not None:
            planner.recutter = Recutter(inputs.lengths, self.stream, work, hardware, world, rehearsal)
        if self.start.branches and stored:  # A branch on the same terms keeps the arithmetic; others plan anew.
            stored = stored if stored["asked"]["precision"] == settings.precision else None
        self.planning = Planning(settings, planner, context.folder.path, stored)

    def check_probe(self, checkpoint: Checkpoint) -> None:
        """Call once the weights have the plan's layout."""
        self._reading = checkpoint.record["probe"]
        same = self.planning.record == checkpoint.record["plan"]
        if found := self.context.world.gather(self.probe.disagreement(self._reading, same))[0]:
            lines = [
                f"the model's or the loss's code: {found}",
                "(or training changed a plain attribute: keep that in a buffer, or compute it from self.current_step)",
            ]
            raise identities.refusal(self.context.folder.path, checkpoint.path, lines)

    def record(self, new_weights: bool) -> dict[str, Any]:
        """What a checkpoint holds beside its tensors."""
        if new_weights:
            self._reading = {}
            with suppress(Exception):  # A checkpoint without a probe loss is better than none.
                self._reading = self.probe.within_memory(self.probe.reading)
        return {
            "job": identities.job_hash(next(filter(None, [*self.start.earlier, self.identity]))),
            "identity": self.identity,
            "earlier": self.start.earlier,
            "source": self.start.source,
            "assets": self.inputs.job.assets,
            "plan": self.planning.record,
            "probe": self._reading,
            "total": self.total,
            "progress": asdict(self.progress),
            "keep": self.progress.keep,
            "log_bytes": self.context.outputs.log_bytes,
        }
