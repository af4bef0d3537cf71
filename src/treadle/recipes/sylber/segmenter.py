"""The two-pass segmenter. A silent frame resets it, so all runs of speech in a batch advance side by side."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

_EPSILON = 1e-8


def _dots(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x[..., None, :] @ y[..., None])[..., 0, 0]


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
    centroids, inner = x[starts], np.zeros(len(x), bool)
    for seen, running in enumerate(np.searchsorted(-sizes, -np.arange(1, sizes[0])), 1):
        at, centroids = starts[:running] + seen, centroids[:running]
        frames = x[at]
        inner[at] = cut = _dots(centroids, frames) < merge * norms_of(centroids) * norms[at]
        # As published, the centroid's weight counts the whole run, and does not start again at a cut.
        centroids *= seen / (seen + 1)
        centroids += frames / (seen + 1)
        centroids[cut] = frames[cut]
    return np.flatnonzero(inner)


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
    """Pass 2: merge or move the n-th inner boundary of every run, for each n. Returns (segments, 2)."""
    runs = np.searchsorted(starts, inner) - 1
    ranks = np.arange(len(inner)) - np.searchsorted(runs, runs)
    following = np.minimum(np.append(inner[1:], len(x)), ends[runs])
    opened, closed = starts.copy(), []
    for rank in range(ranks.max(initial=-1) + 1):
        chosen = ranks == rank
        run, cut, end = runs[chosen], inner[chosen], following[chosen]
        start = opened[run]
        means = means_of(x, np.concatenate([start, cut]), np.concatenate([cut, end]))
        left, right = np.split(means / norms_of(means)[:, None], 2)
        if (apart := _dots(left, right) < merge).any():
            low = np.maximum(start, cut - np.maximum(1, (cut - start) // 2))
            high = np.minimum(end, cut + np.maximum(1, (end - cut) // 2))
            opened[run[apart]] = moved = _best_cuts(x, norms, (left - right)[apart], low[apart], high[apart])
            closed.append(np.stack([start[apart], moved], 1))
    spans = np.concatenate([*closed, np.stack([opened, ends], 1)])
    spans = spans[spans[:, 0] < spans[:, 1]]
    return spans[spans[:, 0].argsort()]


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
