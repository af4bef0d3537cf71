"""Validation: calibrate on the held-out normal footage, then score the test footage beside two trivial baselines."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.recipes.ipad.clips import Video
from treadle.recipes.ipad.scene import Scene
from treadle.recipes.ipad.scoring import Calibration, Reading, cues
from treadle.recipes.ipad.settings import Model


def auc(scores: np.ndarray, faulty: np.ndarray) -> float:
    """The chance that a faulty frame scores above a normal one, with ties as half."""
    if np.isnan(scores).any():
        return float("nan")
    normal = np.sort(scores[~faulty])
    below = normal.searchsorted(scores[faulty], "left") + normal.searchsorted(scores[faulty], "right")
    return float(below.mean() / 2 / len(normal))


class Trial(NamedTuple):
    """A test video."""

    video: Video
    faulty: np.ndarray
    """bool, (N,)"""
    kind: str | None = None
    """The kind of its fault, if kinds are to be reported apart."""


@dataclass
class Exam:
    model: Model
    scene: Scene
    held_out: Sequence[Video]
    trials: Sequence[Trial]
    calibration: Calibration | None = None
    """A stored one, in place of held-out footage."""

    @property
    def videos(self) -> list[Video]:
        return [*self.held_out, *(trial.video for trial in self.trials)]

    def grade(self, errors: np.ndarray, phases: np.ndarray) -> dict[str, float]:
        """The metrics, from the error and the phase of each frame of `videos`."""
        pieces = np.split(np.stack([errors, phases], 1), np.cumsum([len(video) for video in self.videos])[:-1])
        readings = ((Reading(*row) for row in piece.tolist()) for piece in pieces)
        both = np.array([each[:2] for video in readings for each in cues(video, self.model, self.scene.period)])
        normal, test = np.split(both, [sum(map(len, self.held_out))])
        calibration = self.calibration or Calibration.fit(normal[:, 0], normal[:, 1], self.model.false_alarms)
        if not self.trials:
            return calibration.metrics()
        scores = calibration.scores(*test.T)[0]
        faulty = np.concatenate([trial.faulty for trial in self.trials])
        metrics = {}
        if faulty.any() and not faulty.all():
            metrics = {"auc": auc(scores, faulty)}
            kinds = np.concatenate([np.full(len(trial.video), trial.kind) for trial in self.trials])
            for kind in sorted(filter(None, set(kinds))):
                chosen = ~faulty | (kinds == kind)
                metrics[f"auc_{kind}"] = auc(scores[chosen], faulty[chosen])
            metrics |= {f"{name}_auc": auc(baseline, faulty) for name, baseline in self._baselines.items()}
        for name, frames in (("recall", faulty), ("false_alarms", ~faulty)):
            if frames.any():
                metrics[name] = float((scores[frames] > calibration.threshold).mean())
        return metrics | calibration.metrics()

    @functools.cached_property
    def _baselines(self) -> dict[str, np.ndarray]:
        """Each test frame's mean squared distance from the frame before it, and from the mean training frame."""
        rows = []
        for trial in self.trials:
            frames = trial.video.frames
            for index, frame in enumerate(frames):
                others = frames[abs(index - 1)], self.scene.mean_frame
                rows.append([np.square(frame.astype(np.float32) - other).mean() for other in others])
        return dict(zip(("frame_difference", "mean_frame"), np.array(rows).T, strict=True))
