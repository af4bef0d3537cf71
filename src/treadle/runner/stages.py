"""A run's stages in order, from wherever its newest checkpoint stands."""

import logging
from contextlib import ExitStack, nullcontext
from typing import Any

from treadle.checkpoint.reading import Checkpoint, locate
from treadle.checkpoint.weights import write_weights
from treadle.config.schema import Settings
from treadle.config.validate import stages_of
from treadle.errors import DivergedError
from treadle.layout import ABOUT_WEIGHTS, WEIGHTS
from treadle.loop.health import Spike
from treadle.loop.progress import Progress
from treadle.runner import identity as identities
from treadle.runner.context import Build, Context
from treadle.runner.inputs import Inputs
from treadle.runner.resuming import Start
from treadle.runner.setup import Setup
from treadle.runner.stage import Stage

log = logging.getLogger(__name__)


class Stages:
    def __init__(self, context: Context, build: Build) -> None:
        self._context, self._build = context, build
        self._settings = stages_of(context.settings)
        self.progress = Progress()

    def run(self) -> None:
        """Raises `Paused` if the run stops early."""
        with self._disposable():
            checkpoint = self._context.folder.starting_point()
            start = self._start_from(checkpoint)
            self.progress = start.progress
            self._check_earlier(start)
        while start.progress.stage < len(self._settings):
            try:
                start = self._run_stage(start)
            except Spike:
                self._context.folder.store.wait()
                start = self._start_from(self._context.folder.newest())

    def _disposable(self) -> Any:
        """Setting up can be abandoned, but only by a rank that no other waits for."""
        return self._context.stop.interruptible() if self._context.world.size == 1 else nullcontext()

    def _start_from(self, checkpoint: Checkpoint | None) -> Start:
        context, source = self._context, self._context.settings.resume_from
        if checkpoint is None:
            return Start.branching(locate(source, context.world), len(self._settings), source) if source else Start()
        start, lines = Start.resuming(checkpoint), []
        itself = source is not None and source.resolve() in (checkpoint.path.resolve(), context.folder.path.resolve())
        if source is not None and str(source) != start.source and not itself:
            lines.append(f"resume_from: {start.source} -> {source}")
        if start.progress.stage >= len(self._settings):
            lines.append(
                f"stages: the run is in stage {start.progress.stage + 1}, of which there are now {len(self._settings)}"
            )
        if lines:
            raise identities.refusal(context.folder.path, checkpoint.path, lines)
        return start

    def _check_earlier(self, start: Start) -> None:
        """The stages that are done must also be the ones that this job asks for."""
        assets = None
        for index, stored in enumerate(start.earlier):
            if stored is None or start.checkpoint is None:
                continue
            inputs = Inputs.build(
                self._build, self._settings[index], assets or (start.assets if start.source else None), index
            )
            with ExitStack() as scope:
                setup = Setup(self._context, inputs, Start(), scope)
                setup.identify()
            if lines := identities.changes(stored, setup.identity):
                lines = [f"in stage {index + 1}, {line}" for line in lines]
                raise identities.refusal(self._context.folder.path, start.checkpoint.path, lines)
            assets = dict(inputs.job.assets)

    def _run_stage(self, start: Start) -> Start:
        context, index = self._context, start.progress.stage
        self.progress = start.progress
        start.progress.rollbacks = context.rollbacks.get(index, start.progress.rollbacks)
        with ExitStack() as scope:
            with self._disposable():
                inputs = Inputs.build(self._build, self._settings[index], start.assets, index)
                setup = Setup(context, inputs, start, scope)
                setup.check()
                setup.prepare()
                stage = Stage(setup)
            try:
                stage.train()
                weights = stage.finish()
            except Spike as spike:
                self._note_spike(spike, inputs, start.progress)
                raise
        if start.progress.stopped_early:
            log.info(
                "Stopped early at step %d: %d validations brought no improvement.",
                self.progress.step,
                self.progress.stale,
            )
        if index == len(self._settings) - 1:
            context.world.first(lambda: self._write_final(weights, stage.final, setup))
        return start.next_stage(setup.identity, weights, dict(inputs.job.assets))

    def _note_spike(self, spike: Spike, inputs: Inputs, progress: Progress) -> None:
        settings: Settings = inputs.settings
        assert settings.rollback is not None
        if len(progress.rollbacks) >= settings.rollback.retries:
            raise DivergedError(
                f"The loss spiked to {spike.loss:.4g} at step {spike.step}, after all {settings.rollback.retries} of "
                "rollback.retries. Check the data, or branch with resume_from and a lower optimizer.lr or a clip_norm."
            ) from None
        *_, last = inputs.stream(spike.start).draws(spike.start, settings.rollback.skip)
        rollback = {"step": spike.step, "loss": spike.loss, "start": spike.start, "end": last.end}
        self._context.rollbacks[progress.stage] = [*progress.rollbacks, rollback]
        log.warning(
            "The loss spiked to %.4g at step %d. Rolling back to the last checkpoint, and passing over %d batches.",
            spike.loss,
            spike.step,
            settings.rollback.skip,
        )

    def _write_final(self, weights: dict[str, Any], which: str | None, setup: Setup) -> None:
        folder = self._context.folder
        write_weights(folder.path / WEIGHTS, weights)
        about = {"weights": which, "settings": setup.identity["settings"], "assets": setup.inputs.job.assets}
        about["metrics"] = {name: value for name, value in self.progress.metrics.items() if name.startswith("val/")}
        folder.write_json(ABOUT_WEIGHTS, about)
        for name in (WEIGHTS, ABOUT_WEIGHTS) if folder.mirror else ():
            folder.mirror.push_file(folder.path / name)
        log.info("Finished at step %d. %s holds the %s weights.", self.progress.step, WEIGHTS, which)
