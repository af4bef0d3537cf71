"""How far each predicted joint stands in each state. The network does not say, so the scans are asked."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from treadle.recipes.famos.geometry import MIN_POINTS, PRISMATIC, Joint

SAMPLE = 400
FAR = 0.05
"""Beyond this share of the object's size, a point has no partner: the other scan did not see it."""


class Motion(NamedTuple):
    reference: int
    """The first state that shows the part. The joint's value is 0 there."""
    values: list[float | None]
    """For each state; None where the part is not seen."""
    limits: tuple[float, float]
    """The range of the values or, for a part seen only once, a nominal range to show the motion."""


def fit_value(joint: Joint, before: np.ndarray, after: np.ndarray) -> float:
    """The value that best moves a part's points `before` onto those `after`, in a normalised frame."""
    before, after = (points[:: math.ceil(len(points) / SAMPLE)] for points in (before, after))
    old, new = KDTree(before), KDTree(after)

    def misfit(value: float) -> float:
        both = new.query(joint.move(before, value))[0], old.query(joint.move(after, -value))[0]
        return sum(float(np.mean(distances / (distances + FAR))) for distances in both)

    best, reach = 0.0, 1.0 if joint.kind == PRISMATIC else math.pi
    for count in (40, 8, 8):
        best = min(best + np.linspace(-reach, reach, 2 * count + 1), key=misfit)
        reach /= count
    return float(best)


def follow(joint: Joint, states: list[np.ndarray]) -> Motion:
    """From the part's points in each state, in a normalised frame."""
    enough = min(MIN_POINTS, max(map(len, states)))
    first, *later = (number for number, points in enumerate(states) if len(points) >= enough)
    values = {first: 0.0} | {number: fit_value(joint, states[first], states[number]) for number in later}
    nominal = 0.1 if joint.kind == PRISMATIC else math.pi / 6
    limits = (min(values.values()), max(values.values())) if later else (-nominal, nominal)
    return Motion(first, [values.get(number) for number in range(len(states))], limits)
