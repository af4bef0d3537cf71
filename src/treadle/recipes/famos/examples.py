"""From an articulated mesh to one example: pose it, scan each state, and write down the answers."""

import math
from dataclasses import dataclass

import numpy as np

from treadle.recipes.famos.camera import OUTLIER, YAW, Scan, disturbed, looking, render
from treadle.recipes.famos.geometry import MAX_JOINTS, MIN_POINTS, STATIC, Articulated, Frame, resample

BINS = 4
IGNORED = -1
Example = dict[str, np.ndarray]


class UnseenError(Exception):
    """No ray met the object."""


def joint_values(thing: Articulated, states: int, rng: np.random.Generator) -> np.ndarray:
    """(joints, states): for each joint, values from different quarters of its range, in a random order."""
    limits = np.array([joint.limits for joint in thing.joints]).reshape(-1, 2)
    order, within = rng.random((2, len(limits), BINS))
    return (limits[:, :1] + (order.argsort(1) + within) / BINS * np.diff(limits))[:, :states]


def _in_proportion(labels: np.ndarray) -> np.ndarray:
    """An order of which every beginning holds the parts in proportion to their sizes, and one point of each first."""
    by_part, sizes = labels.argsort(kind="stable"), np.bincount(labels - IGNORED)
    rank = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return by_part[(rank / np.repeat(sizes, sizes)).argsort()]


@dataclass(frozen=True)
class Scanner:
    """Makes examples of `states` clouds of `cloud` points each, of which the first `points` become tokens.

    Only in `training` do the labels have any say in the views and in the choice of points.
    """

    states: int
    points: int
    cloud: int
    resolution: int
    training: bool
    noise: float = 0.0
    tries: int = 1

    def _scans(
        self, thing: Articulated, values: np.ndarray, parts: np.ndarray, rng: np.random.Generator
    ) -> tuple[Frame, list[Scan]]:
        """The first camera, and each state's scan in its frame."""
        drifts, noisy = rng.random() >= (0.6 if self.training else 0.9), rng.random() < self.noise
        low, high = np.array([YAW, thing.pitch]).T
        angles: np.ndarray | None = None
        cameras, scans = [], []
        for state in values.T:
            vertices, before = thing.posed(state), angles if drifts else None
            for attempt in range(1, self.tries + 1):
                step = rng.random(2)
                angles = low + step * (high - low) if before is None else np.clip(before + 20 * step - 10, low, high)
                camera = looking(*angles)
                scan = render(camera.points(vertices), thing.faces, self.resolution)
                enough = max(1, min(20, 0.002 * len(scan.faces)))
                if (
                    attempt == self.tries
                    or (np.bincount(parts[scan.faces], minlength=len(values) + 1)[1:] >= enough).all()
                ):
                    break
            if not len(scan.points):
                raise UnseenError
            scan = disturbed(scan, self.resolution, rng) if noisy else scan
            cameras.append(camera)
            scans.append(Scan(cameras[0].points(camera.inverse.points(scan.points)), scan.faces))
        return cameras[0], scans

    def __call__(self, thing: Articulated, rng: np.random.Generator) -> Example:
        """With S states, M points in a cloud, N tokens and P = 16 possible parts, all in the normalised frame:

        cloud (S, M, 3); distinct (S,), how many of a cloud's points come before the repeats; labels (S, N);
        kinds (P,), `IGNORED` for a part with no point; lines (P, 6); spans (P,), NaN where
        unknown; homes (P, 3), each part's centre at rest; and features (S, N, C) if the object has them.
        """
        fixed = None if self.training else thing.states
        values = joint_values(thing, self.states, rng) if fixed is None else fixed[:, : self.states]
        parts = np.append(thing.parts[thing.faces[:, 0]], IGNORED)  # An outlier's face is the last.
        camera, scans = self._scans(thing, values, parts, rng)
        distinct = np.array([min(len(scan.points), self.cloud) for scan in scans])
        clouds, faces = [], []
        for scan, count in zip(scans, distinct, strict=True):
            chosen = resample(len(scan.points), self.cloud, rng)
            if self.training:
                chosen[:count] = chosen[_in_proportion(parts[scan.faces[chosen[:count]]])]
            clouds.append(scan.points[chosen])
            faces.append(scan.faces[chosen[: self.points]])
        cloud, seen = np.stack(clouds), np.stack(faces)
        box = Frame.around(cloud.reshape(-1, 3))
        example = {"cloud": box.points(cloud).astype(np.float32), "distinct": distinct, "labels": parts[seen]}
        if thing.features is not None:
            example["features"] = thing.features[seen] * (seen != OUTLIER)[..., None]
        return example | _answers(thing, values, parts[seen], Frame(camera.centre + box.centre, box.size, camera.turn))


def _answers(thing: Articulated, values: np.ndarray, labels: np.ndarray, frame: Frame) -> Example:
    slots = MAX_JOINTS + 1
    kinds, spans = np.full(slots, IGNORED), np.full(slots, math.nan, np.float32)
    lines, homes = np.zeros((slots, 6), np.float32), np.zeros((slots, 3), np.float32)
    sizes = np.stack([np.bincount(state - IGNORED, minlength=slots + 1)[1:] for state in labels], 1)
    kinds[0] = STATIC if sizes[0].any() else IGNORED
    for part, (joint, own) in enumerate(zip(thing.joints, values, strict=True), 1):
        if not sizes[part].any():
            continue
        lines[part] = frame.joint(joint).line
        homes[part] = frame.points(Frame.around(thing.vertices[thing.parts == part]).centre)
        kinds[part] = joint.kind
        shown = frame.values(joint, own[sizes[part] >= MIN_POINTS])
        if len(shown) >= 2 and any(joint.limits):
            spans[part] = shown.max() - shown.min()
    return {"kinds": kinds, "lines": lines, "spans": spans, "homes": homes}
