"""From the scans of one object to its parts, with a label for every point."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from treadle.recipes.famos.clouds import Clouds
from treadle.recipes.famos.geometry import Frame, Joint, resample
from treadle.recipes.famos.motion import follow
from treadle.recipes.famos.parts import decode
from treadle.recipes.famos.settings import Data
from treadle.recipes.famos.task import Famos


class Part(NamedTuple):
    joint: Joint
    confidence: float
    span: float
    """The network's own estimate of how far the joint moved."""
    reference: int
    values: list[float | None]
    """See `motion.Motion`."""


@dataclass(frozen=True)
class Prediction:
    """In the input's units. Label 0 is the base, and label i is `parts[i - 1]`."""

    states: list[np.ndarray]
    labels: list[np.ndarray]
    parts: list[Part]
    frame: Frame
    """Into the unit box."""

    def points(self, label: int) -> np.ndarray:
        """A part's points with its joint at 0, or the base's from all states."""
        own = [points[labels == label] for points, labels in zip(self.states, self.labels, strict=True)]
        return own[self.parts[label - 1].reference] if label else np.concatenate(own)


def infer(task: Famos, clouds: Clouds, data: Data, device: torch.device) -> Prediction:
    """The network sees a sample of each scan, and every point takes the label of the nearest sampled one."""
    frame, rng, tokens = Frame.around(np.concatenate(clouds.states)), np.random.default_rng(0), data.val_points
    states = [frame.points(points) for points in clouds.states]
    chosen = [resample(len(points), data.cloud, rng) for points in states]
    arrays = {
        "cloud": np.stack([points[own] for points, own in zip(states, chosen, strict=True)]).astype(np.float32),
        "distinct": np.array([min(len(points), data.cloud) for points in states]),
    }
    if clouds.features:
        arrays["features"] = np.stack([each[own[:tokens]] for each, own in zip(clouds.features, chosen, strict=True)])
    with torch.inference_mode():
        output = task.infer({key: torch.from_numpy(array)[None].to(device) for key, array in arrays.items()}, tokens)
    sample = arrays["cloud"][:, :tokens]
    (found,) = decode(output, sample[None], task.shape.min_confidence)
    labels = [own[KDTree(at).query(points)[1]] for own, at, points in zip(found.labels, sample, states, strict=True)]
    parts, back = [], frame.inverse
    for label, (joint, confidence, span) in enumerate(zip(*found[1:], strict=True), 1):
        motion = follow(joint, [points[own == label] for points, own in zip(states, labels, strict=True)])
        unit = float(back.values(joint, np.ones(())))
        values = [None if value is None else value * unit for value in motion.values]
        joint = back.joint(replace(joint, limits=motion.limits))
        parts.append(Part(joint, confidence, span * unit, motion.reference, values))
    return Prediction(clouds.states, labels, parts, frame)
