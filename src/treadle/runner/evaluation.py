"""Validating saved weights, outside any training."""

import logging
from collections.abc import Mapping
from typing import Any

from treadle.checkpoint.weights import assign, weights_of
from treadle.config.schema import Settings
from treadle.config.trajectory import differences
from treadle.data.recut import Recut
from treadle.engine.hardware import Hardware
from treadle.engine.plan import choose_strategy
from treadle.errors import InputError, listed
from treadle.job import Job
from treadle.parallel import ranks
from treadle.runner.context import Build
from treadle.runner.inputs import Inputs, Layout
from treadle.runner.placing import place, reference_precision, torch_switches
from treadle.runner.session import find_place
from treadle.runner.validation import Validation
from treadle.seeds import preserved

log = logging.getLogger(__name__)


def _check_fit(saved: Mapping[str, Any], built: Mapping[str, Any]) -> None:
    before, now = ({n: list(getattr(w, "shape", ())) for n, w in each.items()} for each in (saved, built))
    if lines := list(differences(before, now).values()):
        raise InputError("The task no longer fits the run's weights. Undo the change:\n  " + listed(lines, 6, "\n  "))


def evaluate_weights(
    build: Build,
    settings: Settings,
    assets: dict[str, Any],
    weights: Mapping[str, Any] | None,
    step: int,
    recut: Recut | None,
) -> dict[str, float]:
    """Without `weights`, the task is taken as it is."""
    world, device = find_place(settings)

    def with_stand_in(settings: Settings, assets: dict[str, Any] | None) -> Job:
        """A job for evaluation may leave out its training data."""
        job = build(settings, assets)
        if isinstance(job, Job) and job.train is None:
            job.train = next(iter(job.val.values())) if isinstance(job.val, dict) else job.val
        return job

    with preserved(device), torch_switches(settings), ranks.joined(world, device) as world:
        inputs = Inputs.build(with_stand_in, settings, assets)
        if not inputs.validation:
            raise InputError("This job has no validation set. Give it one, as with data.val=FILE.")
        for note in inputs.job.notes if world.rank == 0 else ():
            log.warning("%s", note)
        inputs.initialise_lazy_layers()
        task, hardware = inputs.task, Hardware.of(device, world.local_size)
        if weights is not None:
            _check_fit(weights, weights_of(task))
        strategy = place(
            task, choose_strategy(settings.strategy, task, hardware, world), hardware, world, settings.seed
        )
        if weights is not None:
            assign(task, weights)
        task.current_step = step
        share = -(-settings.batch_size // world.size)
        limit = share if settings.micro_batch == "auto" else min(share, settings.micro_batch)
        metrics = Validation(inputs, Layout(limit, recut, hardware, world, strategy))(reference_precision(settings))
        world.close()
        return metrics
