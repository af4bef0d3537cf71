"""From the network's output for one object to its movable parts."""

from typing import NamedTuple

import numpy as np

from treadle.recipes.famos.geometry import PRISMATIC, REVOLUTE, STATIC, Joint
from treadle.recipes.famos.model import Output


class Parts(NamedTuple):
    labels: np.ndarray
    """(S, N): 0 for the base, and i for the part that `joints[i - 1]` moves."""
    joints: list[Joint]
    confidences: list[float]
    spans: list[float]


def decode(output: Output, points: np.ndarray, min_confidence: float) -> list[Parts]:
    """For each object of a batch with points (B, S, N, 3).

    A query becomes a part if it is not static, and owns points with a mean probability of `min_confidence`.
    """
    chances, owners = output.logits.softmax(-1).max(-1)
    tensors = chances, owners, output.kinds.argmax(-1), output.lines, output.directions, output.spans
    decoded = []
    for at, chance, owner, kinds, lines, directions, spans in zip(
        points, *(t.cpu().numpy() for t in tensors), strict=True
    ):
        parts = Parts(np.zeros_like(owner), [], [], [])
        for query in np.unique(owner):
            own = owner == query
            if kinds[query] == STATIC or chance[own].mean() < min_confidence:
                continue
            centroid = at[own].mean(0, dtype=float)
            if kinds[query] == REVOLUTE:
                parts.joints.append(Joint.from_line(lines[query].astype(float), centroid))
            else:
                parts.joints.append(Joint(PRISMATIC, directions[query].astype(float), centroid))
            parts.labels[own] = len(parts.joints)
            parts.confidences.append(float(chance[own].mean()))
            parts.spans.append(float(spans[query]))
        decoded.append(parts)
    return decoded
