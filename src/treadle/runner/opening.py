"""A stage's first writes and first lines, once nothing can refuse it any more."""

import logging
from dataclasses import asdict
from typing import Any

from treadle.config.trajectory import as_json
from treadle.config.validate import with_defaults
from treadle.data.examples import TensorExamples
from treadle.data.loader import Loader
from treadle.runner.context import Context
from treadle.runner.environment import write_environment
from treadle.runner.inputs import Inputs
from treadle.runner.resuming import Start
from treadle.runner.setup import Setup

log = logging.getLogger(__name__)


def _write(context: Context, inputs: Inputs, start: Start, plan: dict[str, Any]) -> None:
    folder, outputs, step = context.folder, context.outputs, start.progress.step
    hardware = context.hardware.signature
    if not context.started:
        settings = with_defaults(context.settings, inputs.job.defaults)
        folder.write_config(settings.model_copy(update={"run_dir": settings.run_dir or folder.path}))
    run_id = write_environment(folder.path, hardware=hardware, ranks=context.world.size, plan=plan, **context.details)
    own = None if start.branches else start.checkpoint
    if not context.started:
        outputs.open(folder.path)
        if own is None and outputs.log_bytes:
            log.warning("An earlier attempt in %s ended before its first checkpoint. Starting again.", folder.path)
    if own is not None or start.weights is None:
        folder.store.tidy(step if own else -1)
        outputs.rewind(step, own.record["log_bytes"] if own else 0)
    if not context.started:
        outputs.mark(step, "start")
        if specs := [tracker.model_dump() for tracker in context.settings.trackers]:
            from treadle.tracking.trackers import Trackers

            outputs.trackers = Trackers(specs, folder.path, run_id, as_json(inputs.settings), step)


def _describe_plan(setup: Setup, loader: Loader) -> str:
    words, ranks = [setup.context.hardware.name, *setup.planning.plan.describe(setup.share)], setup.context.world.size
    if isinstance(loader.examples, TensorExamples):
        words.append("batches gathered on the host" if loader.pin_for else "data on the device")
    words += [f"{loader.workers} loader workers"] if loader.workers else []
    return ", ".join(words + [f"{ranks} ranks ({setup.strategy.name})"] * (ranks > 1))


def open_outputs(setup: Setup, loader: Loader) -> None:
    context, inputs, start, total = setup.context, setup.inputs, setup.start, setup.total
    context.world.first(lambda: _write(context, inputs, start, asdict(setup.planning.plan)))
    context.started = True
    progress, stages = start.progress, len(context.settings.stages)
    if stages:
        log.info("Stage %d of %d", progress.stage + 1, stages)
    for note in inputs.job.notes:
        log.info("%s", note)
    log.info("%s", setup.summary)
    log.info("Plan: %s", _describe_plan(setup, loader))
    budget = inputs.settings.batch_length
    each = f"up to {budget:,} in length" if budget else inputs.settings.batch_size
    size = f"{total - progress.first_step:,} steps of {each} from {len(inputs.train):,} examples"
    log.info("Run folder %s: %s", inputs.settings.run_dir or context.folder.path, size)
    if start.checkpoint and start.branches:
        log.info("Branching from %s.", start.checkpoint.path)
    elif start.checkpoint and progress.finished and (progress.step == total or progress.stopped_early):
        log.info(
            "This %s already finished at step %d, so it trains no further.", "stage" if stages else "run", progress.step
        )
    elif start.checkpoint:
        log.info("Resuming from step %d.", progress.step)
