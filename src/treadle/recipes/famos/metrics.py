"""The scores: which true parts were found, and how many of those with the right motion."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from treadle.recipes.famos.geometry import PRISMATIC, REVOLUTE, Joint, axis_error, origin_error

MIN_IOU = 0.5
MAX_AXIS_ERROR = 5.0
MAX_ORIGIN_ERROR = 0.05


def true_joints(kinds: np.ndarray, lines: np.ndarray) -> list[Joint]:
    """The joints of parts 1 and up, from an example's arrays."""
    pairs = zip(kinds[1:].tolist(), lines[1:].astype(float), strict=True)
    return [
        Joint.from_line(line, np.zeros(3)) if kind == REVOLUTE else Joint(PRISMATIC, line[:3], np.zeros(3))
        for kind, line in pairs
    ]


def tally(labels: np.ndarray, joints: Sequence[Joint], truth: np.ndarray, known: Sequence[Joint]) -> dict[str, float]:
    """Counts and sums for one object's scored points. Label i has joint i - 1; a part needs a point."""
    found, real = (np.unique(each[each > 0]) for each in (labels, truth))
    ours, theirs = (labels.ravel() == found[:, None]).astype(float), (truth.ravel() == real[:, None]).astype(float)
    shared = ours @ theirs.T
    overlap = shared / (ours.sum(1)[:, None] + theirs.sum(1) - shared)
    counts: Counter[str] = Counter(predicted=len(found), true=len(real))
    for row, column in zip(*linear_sum_assignment(overlap, maximize=True), strict=True):
        if overlap[row, column] < MIN_IOU:
            continue
        counts["part"] += 1
        joint, true = joints[found[row] - 1], known[real[column] - 1]
        if joint.kind == true.kind:
            hinge = true.kind == REVOLUTE
            degrees, distance = axis_error(joint, true), origin_error(joint, true) if hinge else 0.0
            aligned = degrees < MAX_AXIS_ERROR
            counts.update(m=1, ma=int(aligned), mao=int(aligned and distance < MAX_ORIGIN_ERROR), hinges=int(hinge))
            counts.update({"degrees": degrees, "distance": distance})
    return dict(counts)


def scores(tallies: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Counts are summed over the objects first. A mean error over no hits is left out."""
    total: Counter[str] = Counter()
    for each in tallies:
        total.update(each)
    result = {
        "part_precision": total["part"] / max(total["predicted"], 1),
        "part_recall": total["part"] / max(total["true"], 1),
    }
    for hit in ("part", "m", "ma", "mao"):
        result[f"{hit}_f1"] = 2 * total[hit] / max(total["predicted"] + total["true"], 1)
    for name, errors, count in (("axis_error", "degrees", "m"), ("origin_error", "distance", "hinges")):
        if total[count]:
            result[name] = total[errors] / total[count]
    return result
