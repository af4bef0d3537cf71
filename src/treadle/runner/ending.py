"""Choosing the weights that a stage ends with."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from treadle.checkpoint.reading import Checkpoint
from treadle.config.schema import Keep
from treadle.errors import TreadleError
from treadle.loop.ranking import Goal
from treadle.runner.versions import best_steps, validated_average, version
from treadle.tracking.display import show_metrics

log = logging.getLogger(__name__)

Metrics = dict[str, float]


def choose_final(
    checkpoint: Checkpoint,
    keep: Keep,
    goal: Goal | None,
    known: Metrics | None,
    judge: Callable[[Mapping[str, Any]], Metrics],
) -> tuple[str, Metrics]:
    """The name of a version of the weights, and its metrics. `known` are those of the last, if they are exact."""
    last = validated_average(checkpoint) or "last"
    scores = {last: judge(version(checkpoint, last)) if known is None else known}
    if goal is None:
        return last, scores[last]
    ranked = best_steps(checkpoint, "average")
    for name in ("best", "average")[: len(ranked)]:
        try:
            same = name == "best" and ranked[0] == checkpoint.step
            scores[name] = scores[last] if same else judge(version(checkpoint, name))
        except TreadleError as error:
            log.warning("The %s weights are left out: %s", name, error)
    wanted = "best" if keep.final == "average" and len(ranked) == 1 else keep.final
    chosen = (
        last if wanted == "last" else wanted if wanted in scores else min(scores, key=lambda n: goal.score(scores[n]))
    )
    for name, metrics in scores.items():
        steps = best_steps(checkpoint, name) if name != last else [checkpoint.step]
        log.info("%-8s (step %s)  %s", name, ", ".join(map(str, steps)), show_metrics(metrics))
    return chosen, scores[chosen]
