"""Sweeps: one run for each combination of values, one after another, ending in a ranked table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.api import job_name, train_composed, with_run_dir
from treadle.config.compose import compose
from treadle.config.overrides import sweep
from treadle.config.schema import Settings
from treadle.config.trajectory import short_hash
from treadle.errors import PAUSED, DivergedError
from treadle.result import Result


@dataclass(frozen=True)
class Outcome:
    table: str
    status: int

    def __str__(self) -> str:
        return self.table


def _folder_name(words: Sequence[str]) -> str:
    """The swept values, if they make a safe name as they are; else with a hash that keeps them apart."""
    text = ",".join(words) or "run"
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:100]
    return safe if safe == text else f"{safe}-{short_hash(text)}"


def _table(settings: Settings, results: dict[str, Result | None]) -> str:
    from treadle.loop.ranking import Goal
    from treadle.tracking.display import show_metrics

    done = {name: result.metrics for name, result in results.items() if result is not None}
    goal = Goal.of(settings.keep.metric, settings.keep.mode, "keep")
    if not all(goal.metric in metrics for metrics in done.values()):
        goal = Goal("train/loss", 1)
    width = max(map(len, results))
    lines = [f"Ranked by {goal.metric}:"]
    for rank, name in enumerate(sorted(done, key=lambda name: goal.score(done[name])), 1):
        shown = {key: value for key, value in done[name].items() if key.startswith(goal.metric.partition("/")[0])}
        lines.append(f"{rank:>3}  {name:<{width}}  {show_metrics(shown)}")
    return "\n".join([*lines, *(f"  -  {name:<{width}}  diverged" for name in results if name not in done)])


def run_sweep(path: Path, words: Sequence[str], began: float) -> Outcome:
    """The same call continues the sweep. Every run's settings are checked before the first one starts."""
    combinations = sweep(words)
    swept = [index for index in range(len(words)) if len({run[index] for run in combinations}) > 1]
    runs = {_folder_name([run[index] for index in swept]): compose(path, run) for run in combinations}
    results: dict[str, Result | None] = {}
    for number, (name, settings) in enumerate(runs.items(), 1):
        if settings.run_dir is None:
            folder = Path(
                "runs", f"{job_name(path)}-sweep", f"{name}-{str(with_run_dir(settings, path).run_dir)[-10:]}"
            )
        else:
            folder = settings.run_dir / name
        mirror = settings.mirror and re.sub(r"/*(\?|$)", rf"/{name}\1", settings.mirror, count=1)
        try:
            results[name] = result = train_composed(
                settings.model_copy(update={"run_dir": folder, "mirror": mirror}), path, began
            )
        except DivergedError:
            results[name] = None
            continue
        if not result.finished:
            return Outcome(f"The sweep paused in run {number} of {len(runs)}.", PAUSED)
    return Outcome(_table(settings, results), 0 if any(results.values()) else 1)
