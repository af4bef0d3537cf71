"""Where a stage starts, and whether it may start there."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.checkpoint.reading import Checkpoint
from treadle.config.schema import Settings
from treadle.data.stream import Stream
from treadle.errors import InputError
from treadle.loop.progress import Progress
from treadle.loop.ranking import Goal, Ranking
from treadle.runner import identity as identities
from treadle.runner.identity import Identity
from treadle.runner.planning import precision_changes

log = logging.getLogger(__name__)


@dataclass
class Start:
    progress: Progress = field(default_factory=Progress)
    checkpoint: Checkpoint | None = None
    """One of this stage, to continue from."""
    branches: bool = False
    """Whether that checkpoint belongs to another run."""
    weights: dict[str, Any] | None = None
    """Those that the stage before ended with."""
    assets: dict[str, Any] | None = None
    earlier: list[Identity | None] = field(default_factory=list)
    """The identity of each stage before; None for those that a branch did not run."""
    source: str | None = None
    """The `resume_from` that the run began with."""

    @classmethod
    def resuming(cls, checkpoint: Checkpoint) -> "Start":
        record = checkpoint.record
        progress = Progress(**record["progress"])
        inherited = record["assets"] if progress.stage or record["source"] else None
        return cls(progress, checkpoint, assets=inherited, earlier=record["earlier"], source=record["source"])

    @classmethod
    def branching(cls, checkpoint: Checkpoint, stages: int, source: Path) -> "Start":
        old = Progress(**checkpoint.record["progress"])
        stage = min(old.stage, stages - 1)
        progress = Progress(old.step, old.cursor, old.cursor, stage, old.first_step, [old.step, old.cursor], old.step)
        progress.rollbacks, progress.recent_losses = old.rollbacks, old.recent_losses
        return cls(progress, checkpoint, True, None, checkpoint.record["assets"], [None] * stage, str(source))

    def next_stage(self, identity: Identity, weights: dict[str, Any], assets: dict[str, Any]) -> "Start":
        step = self.progress.step
        progress = Progress(step, stage=self.progress.stage + 1, first_step=step, origin=[step, 0], reported=step)
        progress.permanent = sorted({*self.progress.permanent, step})
        return Start(progress, None, False, weights, assets, [*self.earlier, identity], self.source)


def total_steps(settings: Settings, progress: Progress, stream: Stream, size: int) -> int:
    """The step at which the stage ends. Epochs are rounded up to whole steps."""
    if settings.steps is not None:
        return progress.first_step + settings.steps
    step, cursor = progress.origin
    return step + stream.steps_between(cursor, math.ceil(round((settings.epochs or 1) * size, 6)))


def ranking_of(settings: Settings) -> Ranking:
    keep, early = settings.keep, settings.early_stopping
    goal = Goal.of(keep.metric, keep.mode, "keep") if keep.best else None
    if early is None:
        return Ranking(goal, keep.best)
    mode = keep.mode if early.metric is None and early.mode == "auto" else early.mode
    watched = Goal.of(early.metric or keep.metric, mode, "early_stopping")
    return Ranking(goal, keep.best, watched, early.patience, early.min_delta)


def check_start(start: Start, settings: Settings, identity: Identity, total: int, folder: Path, device: str) -> None:
    """Refuse a checkpoint that this job could not have reached."""
    if (checkpoint := start.checkpoint) is None:
        return
    record = checkpoint.record
    if start.branches:
        identities.check_branch(record["identity"], identity, checkpoint.path)
        if total <= checkpoint.step:
            raise InputError(
                f"resume_from is at step {checkpoint.step} and this run ends at step {total}, so there is nothing to "
                "train. Steps and epochs count from the source's start: raise them, or use init_from."
            )
        return
    lines = identities.changes(record["identity"], identity, any_length=True)
    lines += precision_changes(record["plan"], settings, device)
    length = f"the length (steps or epochs): {record['total']} steps -> {total}"
    if not lines and total != record["total"] and settings.schedule.depends_on_length:
        lines.append(f"{length}, on which the '{settings.schedule.name}' schedule's rates so far depend")
    elif not lines and total < checkpoint.step:
        lines.append(f"{length}, but the run is already at step {checkpoint.step}")
    if lines:
        raise identities.refusal(folder, checkpoint.path, lines)


def adopt_ranking(start: Start, ranking: Ranking) -> None:
    """Bring the stored ranking in line with the settings, as far as the kept checkpoints allow."""
    progress = start.progress
    if start.checkpoint is None or start.branches:
        return
    stored = start.checkpoint.record["identity"]["settings"]
    was = ranking_of(Settings(keep=stored["keep"], early_stopping=stored["early_stopping"]))
    if ranking.goal and progress.best:
        lost = ranking.best > was.best and progress.ranked > len(progress.best)
        if lost or ranking.goal != was.goal:
            raise InputError(
                f"This run has kept only the best {was.best} by {stored['keep']['metric']}, so the best {ranking.best} "
                f"by {ranking.goal.metric} cannot be had. Leave keep as it was, or branch with resume_from."
            )
    elif ranking.goal and progress.validated >= 0:
        log.warning("keep.best ranks only the checkpoints from here on.")
    progress.best = progress.best[: ranking.best]
    if ranking.watched != was.watched:
        progress.record_score, progress.stale = None, 0
    progress.stopped_early = ranking.watched is not None and progress.stale >= ranking.patience
