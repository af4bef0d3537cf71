"""One stage of a run: its loop put together, trained and brought to an end."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import torch

from treadle.checkpoint.reading import Checkpoint
from treadle.checkpoint.weights import assign
from treadle.engine import fastpaths
from treadle.engine.buffers import Buffers
from treadle.engine.dropout import quick_dropout
from treadle.engine.evaluate import Fetch
from treadle.engine.freezing import set_training
from treadle.engine.graph import GraphStepper
from treadle.engine.plan import state_bytes
from treadle.engine.step import QUEUED_STEPS, Stepper
from treadle.engine.tables import Tables
from treadle.loop.health import Health, Spike
from treadle.loop.loop import Loop
from treadle.loop.reporting import Reporter
from treadle.loop.saving import Saver
from treadle.loop.stopping import Paused
from treadle.runner.ending import choose_final
from treadle.runner.inputs import Layout
from treadle.runner.opening import open_outputs
from treadle.runner.profiling import profiled
from treadle.runner.rates import make_schedule
from treadle.runner.setup import Setup
from treadle.runner.state import State
from treadle.runner.validation import Validation
from treadle.runner.versions import version
from treadle.units import Interval

log = logging.getLogger(__name__)

_WORTH_RESCUING = 15
"""The seconds of unsaved work from which an error in the user's code is met with a checkpoint."""


class Stage:
    """Call `train` and then `finish`, inside the set-up's scope."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self.context, self.settings = setup, setup.context, setup.settings
        self.task, self.progress = setup.task, setup.progress
        self.final: str | None = None
        self._exact: dict[int, dict[str, float]] = {}
        """The newest validation by its step, if this call took it in full precision."""
        self._paths = setup.scope.enter_context(ExitStack())
        self._apply_fast_paths()
        self._state = State(self.task, self.settings, self.context.hardware.device, setup.planning.plan.precision)
        self._tables = Tables()
        if self.context.world.size == 1 and self._state.optimizer.fused and not setup.planning.plan.compile:
            setup.scope.enter_context(self._tables.applied(self.task))
        if checkpoint := setup.start.checkpoint:
            if not setup.start.branches:
                setup.check_probe(checkpoint)
            self._state.load(checkpoint, self.settings.optimizer.name)
        setup.strategy.start()
        self._saver, self._reporter = self._make_saver(), self._make_reporter()
        self._loop = self._make_loop()
        open_outputs(setup, self._loop.loader)

    def _apply_fast_paths(self) -> None:
        plan, on_cpu = self._setup.planning.plan, self.context.hardware.device.type == "cpu"
        self._paths.close()
        self._paths.enter_context(fastpaths.channels_last(self.task, plan.channels_last))
        self._paths.enter_context(quick_dropout(self.task, on_cpu and not plan.compile))

    def _make_stepper(self) -> Stepper:
        setup, plan = self._setup, self._setup.planning.plan
        return (GraphStepper if plan.cuda_graph else Stepper)(
            task=self.task,
            optimizer=self._state.optimizer,
            strategy=setup.strategy,
            device=self.context.hardware.device,
            seed=setup.inputs.seed,
            precision=plan.precision,
            world=self.context.world,
            clip_norm=self.settings.clip_norm,
            scaler=self._state.scaler,
            averages=list(self._state.averages.values()),
            frozen=setup.frozen,
            # Left to itself, the compiler picks dynamic shapes by what it has seen, which a resume has not.
            call=torch.compile(self.task, dynamic=setup.ragged) if plan.compile else None,
            static=setup.static,
            tables=self._tables,
        )

    def _make_loop(self) -> Loop:
        """For the present plan. The trained state outlives a change of plan."""
        setup, context, settings = self._setup, self.context, self.settings
        plan = setup.planning.plan
        layout = Layout(plan.micro_batch, plan.recut, context.hardware, context.world, setup.strategy)
        self._validation = Validation(setup.inputs, layout)
        return Loop(
            progress=self.progress,
            total=setup.total,
            stream=setup.stream,
            loader=setup.inputs.training_loader(layout),
            stepper=self._make_stepper(),
            schedule=make_schedule(
                settings, setup.total - self.progress.first_step, setup.stream, len(setup.inputs.train)
            ),
            validate=self._validate if setup.inputs.validation else None,
            ranking=setup.ranking,
            reporter=self._reporter,
            saver=self._saver,
            stop=context.stop,
            world=context.world,
            log_every=Interval.parse(settings.log_every),
            eval_every=Interval.parse(settings.eval_every),
            keep_every=Interval.parse(settings.keep.every) if settings.keep.every else None,
            counted_as=plan.recut.counted_as if plan.recut else None,
        )

    def _make_reporter(self) -> Reporter:
        context, settings = self.context, self.settings
        factor = settings.rollback.factor if settings.rollback else None
        return Reporter(
            progress=self.progress,
            outputs=context.outputs,
            health=Health(self.progress, settings.max_skips, self._state.scaler is not None, factor),
            world=context.world,
            sums_losses=self.task.sums_losses,
            epoch_size=len(self._setup.inputs.train),
            total=self._setup.total,
            memory_used=context.hardware.memory_used,
            labels={"stage": self.progress.stage} if settings.stages else {},
            norm=lambda: self._loop.stepper.norm(),
        )

    def _make_saver(self) -> Saver:
        context, settings, start = self.context, self.settings, self._setup.start
        saver = Saver(
            store=context.folder.store,
            progress=self.progress,
            parts=self._state.parts,
            record=lambda new: self._setup.record(new) | {"aliases": self._state.aliases, "final": self.final},
            every=Interval.parse(settings.save_every) if settings.save_every else None,
            last=settings.keep.last,
            saved_step=start.checkpoint.step if start.checkpoint and not start.branches else None,
            expected_seconds=0.05 + state_bytes(self.task) / 2e8,
        )
        mirror = context.folder.mirror
        context.stop.reserve = lambda: saver.seconds + (1.5 * (mirror.seconds or saver.seconds) if mirror else 0)
        context.stop.queued_steps = QUEUED_STEPS if context.hardware.device.type == "cuda" else 0
        return saver

    def _validate(self, fetch: Fetch, last: bool) -> dict[str, float]:
        average = next((self._state.averages[name] for name, ema in self.settings.ema.items() if ema.evaluate), None)
        precision = self._setup.probe.precision if last else self._setup.planning.plan.precision
        try:
            with average.applied() if average else nullcontext():
                self._setup.strategy.agree(Buffers(self.task).current())
                metrics = self._validation(precision, fetch)
        finally:
            set_training(self.task, self._setup.frozen)
        self._exact = {self.progress.step: metrics} if precision == self._setup.probe.precision else {}
        return metrics

    def train(self) -> None:
        """Returns with a checkpoint of the last step. `Paused` also leaves one."""
        progress = self.progress
        self._began_at = progress.step
        if progress.step < self._setup.total and not progress.stopped_early:
            progress.finished = False
        if self._setup.start.branches or (self.settings.rollback and self._saver.saved_step is None):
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
            undone = loop.under_way if loop.stepper.whole else None
            if undone and self._tables.give_way(error):
                return False
            first = self.progress.step == self.progress.first_step
            if not undone or not undone.rows or not (remedy := self._setup.planning.remedy(error, undone, first)):
                raise
        remedy()
        self._apply_fast_paths()
        self._loop = self._make_loop()
        return False

    def _rescue(self, error: Exception) -> None:
        unsaved = time.monotonic() - self._saver.saved_at
        sound = self._loop.stepper.whole and not isinstance(error, (Spike, OSError)) and self.context.world.size == 1
        if sound and unsaved > _WORTH_RESCUING and self.progress.step > self._began_at:
            with suppress(Exception):  # The first error is the one to report.
                self._loop.save(wait=True)
                log.warning("Saved step %d before stopping.", self.progress.step)

    @property
    def _chosen_before(self) -> str | None:
        """The final weights of a finished run that has trained no further, unless the rules of the choice changed."""
        start = self._setup.start
        if start.checkpoint is None or start.branches or start.checkpoint.step != self.progress.step:
            return None
        before, now = start.checkpoint.record["identity"]["settings"], self._setup.identity["settings"]
        return start.checkpoint.record["final"] if all(before[key] == now[key] for key in ("keep", "ema")) else None

    def finish(self) -> dict[str, Any]:
        """Give the task its final weights, and return them as `Lazy` tensors."""
        context, progress = self.context, self.progress
        checkpoint = Checkpoint.open(context.folder.store.path(progress.step), context.world, parts=())
        logged = {name: value for name, value in progress.metrics.items() if name.startswith("val/")}
        known = self._exact.get(progress.step) if self._setup.inputs.validation else {}

        def judge(weights: Mapping[str, Any]) -> dict[str, float]:
            assign(self.task, weights)
            return self._validation(self._setup.probe.precision, self._loop.fetch)

        if self._chosen_before:  # Choosing again, perhaps on test data, would replace the run's result.
            self.final = self._chosen_before
            metrics = judge(version(checkpoint, self.final)) if self._setup.inputs.validation else {}
        else:
            self.final, metrics = choose_final(checkpoint, self.settings.keep, self._setup.ranking.goal, known, judge)
        weights = version(checkpoint, self.final)
        if self.final != "last" or self._setup.ranking.goal:
            assign(self.task, weights)
        self._setup.strategy.agree(Buffers(self.task).current())
        if repr(sorted(metrics.items())) != repr(sorted(logged.items())):  # By text, since NaN is not NaN.
            context.outputs.final(progress.step, self.final, metrics)
        progress.metrics = {n: v for n, v in progress.metrics.items() if n not in logged} | metrics
        progress.finished = True
        self._saver.save()
        return weights
