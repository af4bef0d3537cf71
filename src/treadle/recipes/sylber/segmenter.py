"""The two-pass segmenter. A silent frame resets it, so all runs of speech in a batch advance side by side."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

_EPSILON = 1e-8
_VALUES_AT_ONCE = 1 << 16
"""Pass 2 takes as many boundaries at a time as keep its arrays in the processor's cache."""


def _dots(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", x, y)


def norms_of(x: np.ndarray) -> np.ndarray:
    return np.sqrt(_dots(x, x) + _EPSILON)


def _ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of all [start, end) in a row, and where each range begins among them, with the total last."""
    borders = np.concatenate([[0], np.cumsum(ends - starts)])
    return np.arange(borders[-1]) + np.repeat(starts - borders[:-1], ends - starts), borders


def means_of(x: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The mean of (frames, width) over each [start, end), as (ranges, width)."""
    frames, borders = _ranges(starts, ends)
    members = sparse.csr_array((np.ones(len(frames), x.dtype), frames, borders), (len(starts), len(x)))
    return members @ x / np.maximum(ends - starts, 1)[:, None].astype(x.dtype)


def _greedy(x: np.ndarray, norms: np.ndarray, starts: np.ndarray, ends: np.ndarray, merge: float) -> np.ndarray:
    """Pass 1 over runs of speech: the frames that are unlike the running centroid, in order."""
    order = np.argsort(starts - ends, kind="stable")
    starts, sizes = starts[order], (ends - starts)[order]
    places = np.minimum(np.arange(sizes[0])[:, None] + starts, len(x) - 1)
    limits, cuts = merge * norms[places], np.zeros(places.shape, bool)
    totals = x[starts]  # Each run's centroid, times the frames seen.
    for seen, running in enumerate(np.searchsorted(-sizes, -np.arange(1, sizes[0])).tolist(), 1):
        frames, totals, cut = x.take(places[seen, :running], 0), totals[:running], cuts[seen, :running]
        np.less(
            _dots(totals, frames), limits[seen, :running] * np.sqrt(_dots(totals, totals) + _EPSILON * seen**2), cut
        )
        totals += frames
        # As published, the count does not start again at a cut, so a centroid leans on its first frame.
        np.multiply(frames, seen + 1, totals, where=cut[:, None])
    return np.sort(places[cuts])


def _best_cuts(x: np.ndarray, norms: np.ndarray, contrast: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The first cut in each [low, high) with the most agreement of both sides.

    A frame that changes sides trades its cosine with the right mean for that with the left one, so the
    difference of those means' directions, `contrast`, is all that is needed.
    """
    sizes = high - low
    inside = np.arange(sizes.max()) < sizes[:, None]
    frames, _ = _ranges(low, high)
    gains = np.zeros(inside.shape)
    gains[inside] = _dots(x[frames], np.repeat(contrast, sizes, 0)) / norms[frames]
    return low + np.where(inside, gains.cumsum(1) - gains, -np.inf).argmax(1)


def _refine(
    x: np.ndarray, norms: np.ndarray, starts: np.ndarray, ends: np.ndarray, inner: np.ndarray, merge: float
) -> np.ndarray:
    """Pass 2: merge or move each inner boundary. Returns (segments, 2).

    A boundary depends on the one before only through where its left segment starts. So all are settled at once,
    and again where that start then proves to be another, which ends with what going from left to right gives.
    """
    runs = np.searchsorted(starts, inner) - 1
    opened = np.maximum(np.append(0, inner[:-1]), starts[runs])
    closed = np.minimum(np.append(inner[1:], len(x)), ends[runs])
    settled, stale, followed = inner.copy(), np.ones(len(inner), bool), closed < ends[runs]
    while len(chosen := np.flatnonzero(stale)[: 1 + _VALUES_AT_ONCE // x.shape[1]]):
        start, cut, end = opened[chosen], inner[chosen], closed[chosen]
        means = means_of(x, np.append(start, cut), np.append(cut, end))
        left, right = (means / norms_of(means)[:, None]).reshape(2, len(chosen), -1)
        low = np.maximum(start, cut - np.maximum(1, (cut - start) // 2))
        high = np.minimum(end, cut + np.maximum(1, (end - cut) // 2))
        moved = np.where(_dots(left, right) < merge, _best_cuts(x, norms, left - right, low, high), start)
        changed = chosen[(moved != settled[chosen]) & followed[chosen]]
        settled[chosen], stale[chosen] = moved, False
        opened[changed + 1], stale[changed + 1] = settled[changed], True
    spans = np.sort([np.append(starts, settled), np.append(ends, settled)]).T
    return spans[spans[:, 0] < spans[:, 1]]  # A merge leaves an empty segment behind.


def segment(features: np.ndarray, frames: Sequence[int], norm: float, merge: float) -> list[np.ndarray]:
    """Cut (batch, time, width) features, of which each row has `frames` real ones, into syllables.

    Each row gets a (segments, 2) array of [start, end) in frames. `norm` and `merge` are the thresholds.
    """
    rows, time, width = features.shape
    x = features.reshape(rows * time, width)
    norms = norms_of(x)
    speech = ((norms >= norm) & np.isfinite(norms)).reshape(rows, time) & (np.arange(time) < np.c_[frames])
    row, edges = np.nonzero(np.diff(speech, axis=1, prepend=False, append=False))
    starts, ends = (row * time + edges).reshape(-1, 2).T
    if not len(starts):
        return [np.empty((0, 2), np.int64) for _ in range(rows)]
    spans = _refine(x, norms, starts, ends, _greedy(x, norms, starts, ends, merge), merge)
    parts = np.split(spans, np.searchsorted(spans[:, 0], time * np.arange(1, rows)))
    return [part - time * number for number, part in enumerate(parts)]
