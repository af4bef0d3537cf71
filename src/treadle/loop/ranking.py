"""Ranking checkpoints by a validation metric, and stopping when it no longer improves."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.errors import InputError, suggest
from treadle.loop.progress import Progress

_LOWER = {"loss", "error", "err", "wer", "cer", "rmse", "mse", "mae", "nll", "perplexity", "ppl"}
_HIGHER = {"accuracy", "acc", "auc", "auroc", "f1", "precision", "recall", "iou", "map", "r2", "bleu", "psnr", "dice"}
_HIGHER |= {"r_value", "purity"}


@dataclass(frozen=True)
class Goal:
    metric: str
    sign: int
    """Makes a lower score a better one."""

    @classmethod
    def of(cls, metric: str, mode: str, setting: str) -> "Goal":
        metric = metric if metric.startswith("val/") else f"val/{metric}"
        if mode == "auto":
            words = set(re.findall(r"r_value|[a-z0-9]+", metric.lower()))
            if not words & (_LOWER | _HIGHER):
                raise InputError(f"Is a lower or a higher '{metric}' better? Set {setting}.mode to min or max.")
            mode = "min" if words & _LOWER else "max"
        return cls(metric, 1 if mode == "min" else -1)

    def score(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            raise InputError(
                f"Validation gives {', '.join(metrics)}, but not '{self.metric}'.{suggest(self.metric, metrics)} "
                "Set keep.metric or early_stopping.metric to one of them."
            )
        value = metrics[self.metric]
        return math.inf if math.isnan(value) else self.sign * value


@dataclass(frozen=True)
class Ranking:
    goal: Goal | None = None
    best: int = 0
    watched: Goal | None = None
    patience: int = 0
    min_delta: float = 0

    def update(self, progress: Progress, metrics: Mapping[str, float]) -> None:
        """Take in the validation of the current step. Of equal scores, the earlier ranks first."""
        score, watched = (goal.score(metrics) if goal else None for goal in (self.goal, self.watched))
        if score is not None and score < math.inf:
            progress.best = sorted([*progress.best, [score, progress.step]])[: self.best]
            progress.ranked += 1
        if watched is not None:
            if watched < (math.inf if progress.record_score is None else progress.record_score - self.min_delta):
                progress.record_score, progress.stale = watched, 0
            else:
                progress.stale += 1
            progress.stopped_early = progress.stale >= self.patience
