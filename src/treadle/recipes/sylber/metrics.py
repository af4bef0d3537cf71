"""Scoring segments against true syllables, as SD-HuBERT's evaluation does. Times are in seconds."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

Syllable = tuple[float, float, str]
Spans = Sequence[Sequence[float]]

TOLERANCE = 0.05
OFFSETS = [milliseconds / 1000 for milliseconds in range(-50, 50, 5)]


def _hits(found: Sequence[float], true: Sequence[float], offset: float) -> int:
    hits = i = j = 0
    while i < len(found) and j < len(true):
        gap = found[i] - true[j] - offset
        hit = abs(gap) <= TOLERANCE + 1e-9  # Times on a grid often lie exactly at the limit.
        hits, i, j = hits + hit, i + (hit or gap < 0), j + (hit or gap > 0)
    return hits


def boundary_scores(
    segments: Sequence[Spans], syllables: Sequence[Sequence[Syllable]], offset: float | None = None
) -> dict[str, float]:
    """The starts of each utterance's segments against the starts and ends of its syllables.

    `offset` is added to the true times. Without it, the one with the best R-value is taken.
    """
    found = [[start for start, _ in spans] for spans in segments]
    true = [sorted({round(time, 6) for start, end, _ in each for time in (start, end)}) for each in syllables]
    found_count, true_count = sum(map(len, found)), max(1, sum(map(len, true)))

    def scores(offset: float) -> dict[str, float]:
        hits = sum(_hits(*pair, offset) for pair in zip(found, true, strict=True))
        recall, excess = hits / true_count, found_count / true_count - 1
        return {
            "precision": hits / max(1, found_count),
            "recall": recall,
            "f1": 2 * hits / (found_count + true_count),
            "r_value": 1 - (math.hypot(1 - recall, excess) + abs(recall - 1 - excess) / math.sqrt(2)) / 2,
            "offset": offset,
        }

    return max(map(scores, sorted(OFFSETS, key=abs) if offset is None else [offset]), key=lambda each: each["r_value"])


def _overlapping(spans: Spans, syllables: Sequence[Syllable]) -> list[tuple[int, int]]:
    """The pairs of a segment and a syllable with the largest sum of intersection over union."""
    found, true = np.reshape(spans, (-1, 1, 2)), np.reshape([each[:2] for each in syllables], (1, -1, 2))
    later, earlier = np.maximum(found, true), np.minimum(found, true)
    overlap = (earlier[..., 1] - later[..., 0]).clip(min=0) / (later[..., 1] - earlier[..., 0])
    return [pair for pair in zip(*linear_sum_assignment(overlap, maximize=True), strict=True) if overlap[pair] > 0]


def purities(
    segments: Sequence[Spans], syllables: Sequence[Sequence[Syllable]], clusters: Sequence[int]
) -> dict[str, float]:
    """`clusters` has an entry for each segment of all utterances. Stress digits in the labels do not count."""
    pairs: Counter[tuple[int, str]] = Counter()
    first = 0
    for spans, true in zip(segments, syllables, strict=True):
        pairs.update(
            (clusters[first + i], re.sub(r"(?<=[^\W\d])\d", "", true[j][2])) for i, j in _overlapping(spans, true)
        )
        first += len(spans)

    def purity(side: int) -> float:
        commonest = {pair[side]: count for pair, count in reversed(pairs.most_common())}
        return sum(commonest.values()) / max(1, pairs.total())

    return {"syllable_purity": purity(0), "cluster_purity": purity(1)}
