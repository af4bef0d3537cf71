"""One stage of a run: its parts put together, trained and brought to an end."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from typing import Any

import torch

from treadle.checkpoint.reading import Checkpoint
from treadle.checkpoint.weights import assign
from treadle.config.trajectory import LENGTH, short_hash, trajectory
from treadle.data.examples import TensorExamples
from treadle.engine import fastpaths
from treadle.engine.evaluate import Fetch
from treadle.engine.freezing import frozen, set_training
from treadle.engine.graph import GraphStepper
from treadle.engine.plan import Planner, choose_strategy, state_bytes
from treadle.engine.probe import Probe, short_examples
from treadle.engine.rehearsal import Rehearsal
from treadle.engine.step import Stepper
from treadle.loop.health import Health, Spike
from treadle.loop.loop import Loop
from treadle.loop.reporting import Reporter
from treadle.loop.saving import Saver
from treadle.loop.stopping import Paused
from treadle.optim.schedules import schedule
from treadle.parallel.blocks import recomputed
from treadle.runner import identity as identities
from treadle.runner.context import Context
from treadle.runner.ending import choose_final
from treadle.runner.inputs import Inputs, Validation
from treadle.runner.opening import open_outputs
from treadle.runner.placing import place, reference_precision, summary, torch_switches
from treadle.runner.planning import Planning
from treadle.runner.profiling import profiled
from treadle.runner.resuming import Start, adopt_ranking, check_start, ranking_of, total_steps
from treadle.runner.state import State, carry_over, make_optimizer
from treadle.runner.versions import version
from treadle.units import Interval

log = logging.getLogger(__name__)

_WORTH_RESCUING = 15
"""The seconds of unsaved work from which an error in the user's code is met with a checkpoint."""


class Stage:
    """Call `check`, `prepare`, `train` and `finish` in that order, all inside `scope`."""

    def __init__(self, context: Context, inputs: Inputs, start: Start, scope: ExitStack) -> None:
        self.context, self.inputs, self.start, self._scope = context, inputs, start, scope
        self.settings, self.task, self.progress = inputs.settings, inputs.task, start.progress
        self.final: str | None = None
        self._reading: dict[str, Any] = {}
        self._exact: dict[int, dict[str, float]] = {}
        """The newest validation by its step, if this call took it in full precision."""

    def identify(self) -> None:
        settings, inputs = self.settings, self.inputs
        for module in self.task.modules():
            self._scope.callback(setattr, module, "training", module.training)
        inputs.initialise_lazy_layers()
        inputs.check_storable()
        self._frozen = self._scope.enter_context(frozen(self.task, settings.freeze))
        own = identities.identify(settings, self.task, inputs.train, inputs.lengths, self.context.hardware.signature)
        self.identity = identities.check_ranks_agree(own, self.context.world)

    def check(self) -> None:
        """Refuse bad settings and changed jobs, before the task or the run folder is touched."""
        context, settings = self.context, self.settings
        self.identify()
        make_optimizer(self.task, settings)
        self._stream, self._ranking = self.inputs.stream(self.progress.cursor), ranking_of(settings)
        self.total = total_steps(settings, self.progress, self._stream, len(self.inputs.train))
        device = context.world.first(lambda: context.hardware.model)
        check_start(self.start, settings, self.identity, self.total, context.folder.path, device)
        adopt_ranking(self.start, self._ranking)

    def prepare(self) -> None:
        context, settings, start = self.context, self.settings, self.start
        self._scope.enter_context(torch_switches(settings))
        name = choose_strategy(settings.strategy, self.task, context.hardware, context.world)
        model, unwrap = summary(self.task), self._scope if context.returns_task else None
        self._strategy = place(self.task, name, context.hardware, context.world, settings.seed, unwrap)
        self._load_weights()
        self._scope.enter_context(recomputed(self.task, settings.recompute))
        set_training(self.task, self._frozen)
        self._plan()
        self._paths = self._scope.enter_context(ExitStack())
        self._assemble()
        if start.checkpoint and not start.branches:
            self._check_probe(start.checkpoint)
        if start.checkpoint:
            self._state.load(start.checkpoint, settings.optimizer.name)
        self._strategy.start()
        plan = [context.hardware.name, *self._planning.plan.describe(self._share), *self._describe_data()]
        if context.world.size > 1:
            plan.append(f"{context.world.size} ranks ({name})")
        open_outputs(context, self.inputs, start, self.total, model, plan, asdict(self._planning.plan))

    def _load_weights(self) -> None:
        if self.start.checkpoint:
            assign(self.task, self.start.checkpoint.part("model"))
        else:
            if self.start.weights is not None:
                carry_over(self.task, self.start.weights)
            for source in self.settings.init_from:
                from treadle.checkpoint.initial import load_initial

                load_initial(self.task, **source.model_dump())
        self.task.current_step = self.progress.step

    def _plan(self) -> None:
        context, settings, inputs, world = self.context, self.settings, self.inputs, self.context.world
        self._share = -(-settings.batch_size // world.size)
        stored = self.start.checkpoint.record["plan"] if self.start.checkpoint else None
        limits = [8, self._share, settings.micro_batch, stored and stored["chosen"]["micro_batch"]]
        size = min(limit for limit in limits if isinstance(limit, int))
        ids = short_examples(inputs.job.train, inputs.lengths)
        device, precision = context.hardware.device, reference_precision(settings)
        self._probe = probe = Probe(self.task, inputs.train, ids, size, device, self._strategy, precision)
        work = probe.measure()
        self._ragged = inputs.lengths is not None or probe.is_ragged
        steps = self.total - self.progress.first_step
        planner = Planner(
            self.task, context.hardware, world, Rehearsal(probe, world), work, self._share, steps, self._ragged
        )
        if self.start.branches and stored:  # A branch on the same terms keeps the arithmetic; others plan anew.
            stored = stored if stored["asked"]["precision"] == settings.precision else None
        self._planning = Planning(settings, planner, context.folder.path, stored)

    def _check_probe(self, checkpoint: Checkpoint) -> None:
        self._reading = checkpoint.record["probe"]
        same = self._planning.record == checkpoint.record["plan"]
        found = self.context.world.gather(self._probe.disagreement(self._reading, same))[0]
        if found:
            cause = "the model's or the loss's code (or state outside its parameters and buffers)"
            raise identities.refusal(self.context.folder.path, checkpoint.path, [f"{cause}: {found}"])

    def _describe_data(self) -> list[str]:
        loader = self._loop.loader
        if isinstance(loader.examples, TensorExamples):
            return ["batches gathered on the host" if loader.pin_for else "data on the device"]
        return [f"{loader.workers} loader workers"] if loader.workers else []

    def _assemble(self) -> None:
        """Make the loop for the present plan. The trained state outlives a change of plan."""
        context, settings, plan, progress = self.context, self.settings, self._planning.plan, self.progress
        hardware, world = context.hardware, context.world
        self._paths.close()
        self._paths.enter_context(fastpaths.channels_last(self.task, plan.channels_last))
        self._paths.enter_context(
            fastpaths.quick_dropout(self.task, hardware.device.type == "cpu" and not plan.compile)
        )
        if not hasattr(self, "_state"):
            self._state = State(self.task, settings, hardware.device, plan.precision)
            self._saver, self._reporter = self._make_saver(), self._make_reporter()
        stepper = (GraphStepper if plan.cuda_graph else Stepper)(
            *(self.task, self._state.optimizer, self._strategy, hardware.device, self.inputs.seed, plan.precision),
            *(world.size, settings.clip_norm, self._state.scaler, list(self._state.averages.values()), self._frozen),
            # Left to itself, the compiler picks dynamic shapes by what it has seen, which a resume has not.
            call=torch.compile(self.task, dynamic=self._ragged) if plan.compile else None,
        )
        self._validation = Validation(self.inputs, plan.micro_batch, hardware, world, self._strategy)
        rates = settings.schedule
        self._loop = Loop(
            progress=progress,
            total=self.total,
            stream=self._stream,
            loader=self.inputs.loader(self.inputs.train, plan.micro_batch, hardware, world, self._strategy),
            stepper=stepper,
            schedule=schedule(rates.name, self.total - progress.first_step, rates.warmup, rates.final),
            validate=self._validate if self.inputs.validation else None,
            ranking=self._ranking,
            reporter=self._reporter,
            saver=self._saver,
            stop=context.stop,
            world=world,
            log_every=Interval.parse(settings.log_every),
            eval_every=Interval.parse(settings.eval_every),
            keep_every=Interval.parse(settings.keep.every) if settings.keep.every else None,
        )

    def _make_reporter(self) -> Reporter:
        context, settings = self.context, self.settings
        factor = settings.rollback.factor if settings.rollback else None
        health = Health(self.progress, settings.max_skips, self._state.scaler is not None, factor)
        labels = {"stage": self.progress.stage} if settings.stages else {}
        return Reporter(
            *(self.progress, context.outputs, health, context.world, self.task.sums_losses),
            *(len(self.inputs.train), self.total, context.hardware.memory_used, labels),
            norm=lambda: self._loop.stepper.norm(),
        )

    def _make_saver(self) -> Saver:
        context, settings, own = (self.context, self.settings, None if self.start.branches else self.start.checkpoint)
        saver = Saver(
            *(context.folder.store, self.progress, self._state.parts, self._record),
            every=Interval.parse(settings.save_every) if settings.save_every else None,
            last=settings.keep.last,
            saved_step=own.step if own else None,
            expected_seconds=0.05 + state_bytes(self.task) / 2e8,
        )
        mirror = context.folder.mirror
        context.stop.reserve = lambda: saver.seconds + (1.5 * (mirror.seconds or saver.seconds) if mirror else 0)
        return saver

    def _record(self, new_weights: bool) -> dict[str, Any]:
        if new_weights:
            self._reading = {}
            with suppress(Exception):  # A checkpoint without a probe loss is better than none.
                self._reading = self._probe.within_memory(self._probe.reading)
        first = next(filter(None, [*self.start.earlier, self.identity]))
        decisive = {
            k: v for k, v in trajectory(first["settings"]).items() if k not in LENGTH and not k.startswith("data.")
        }
        return {
            "job": short_hash([decisive, first["weights"], first["data"]["length"], first["data"]["fingerprint"]]),
            **{"keep": self.progress.keep, "log_bytes": self.context.outputs.log_bytes, "total": self.total},
            **{"progress": asdict(self.progress), "identity": self.identity, "earlier": self.start.earlier},
            **{"source": self.start.source, "plan": self._planning.record, "probe": self._reading},
            **{"assets": self.inputs.job.assets, "aliases": self._state.aliases, "final": self.final},
        }

    def _validate(self, fetch: Fetch, last: bool) -> dict[str, float]:
        average = next((self._state.averages[name] for name, ema in self.settings.ema.items() if ema.evaluate), None)
        precision = self._probe.precision if last else self._planning.plan.precision
        try:
            with average.applied() if average else nullcontext():
                metrics = self._validation(precision, fetch)
        finally:
            set_training(self.task, self._frozen)
        self._exact = {self.progress.step: metrics} if precision == self._probe.precision else {}
        return metrics

    def train(self) -> None:
        """Returns with a checkpoint of the last step. `Paused` also leaves one."""
        progress = self.progress
        self._began_at = progress.step
        if progress.step < self.total and not progress.stopped_early:
            progress.finished = False
        if self.start.branches or (self.settings.rollback and self._saver.saved_step is None):
            self._loop.save()
        try:
            with profiled(self.context, self.settings.profile) as after_step:
                while not self._attempt(after_step):
                    pass
        except Paused:
            self._loop.save(wait=True)
            raise
        except Exception as error:
            self._rescue(error)
            raise
        self._loop.save(wait=True)

    def _attempt(self, after_step: Any) -> bool:
        """False if a step failed in a way that another plan mends."""
        loop = self._loop
        loop.after_step = after_step
        try:
            loop.run()
            return True
        except Exception as error:
            undone = loop.largest_pass and loop.stepper.whole
            first = self.progress.step == self.progress.first_step
            if not undone or not (remedy := self._planning.remedy(error, loop.largest_pass, first)):
                raise
        remedy()
        self._assemble()
        return False

    def _rescue(self, error: Exception) -> None:
        unsaved = time.monotonic() - self._saver.saved_at
        sound = self._loop.stepper.whole and not isinstance(error, (Spike, OSError)) and self.context.world.size == 1
        if sound and unsaved > _WORTH_RESCUING and self.progress.step > self._began_at:
            with suppress(Exception):  # The first error is the one to report.
                self._loop.save(wait=True)
                log.warning("Saved step %d before stopping.", self.progress.step)

    def finish(self) -> dict[str, Any]:
        """Give the task its final weights, and return them as `Lazy` tensors."""
        context, progress = self.context, self.progress
        checkpoint = Checkpoint.open(context.folder.store.path(progress.step), context.world, parts=())
        logged = {name: value for name, value in progress.metrics.items() if name.startswith("val/")}
        known = self._exact.get(progress.step) if self.inputs.validation else {}

        def judge(weights: Mapping[str, Any]) -> dict[str, float]:
            assign(self.task, weights)
            return self._validation(self._probe.precision, self._loop.fetch)

        self.final, metrics = choose_final(checkpoint, self.settings.keep, self._ranking.goal, known, judge)
        weights = version(checkpoint, self.final)
        if self.final != "last" or self._ranking.goal:
            assign(self.task, weights)
        if repr(sorted(metrics.items())) != repr(sorted(logged.items())):  # By text, since NaN is not NaN.
            context.outputs.final(progress.step, self.final, metrics)
        progress.metrics = {n: v for n, v in progress.metrics.items() if n not in logged} | metrics
        progress.finished = True
        self._saver.save()
        return weights
