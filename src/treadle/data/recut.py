"""The re-cut: a step's examples, sorted by length, in the passes that cost least.

A pass costs its rows times its longest example, plus a fixed `pass_cost` in the same unit.
"""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from treadle.data.cut import Cut
from treadle.data.order import Ids, sample

_EXACT = 64
"""Up to this many examples, every border is tried. Beyond, those at which the length has fallen by 4%."""


@dataclass(frozen=True)
class Recut:
    pass_cost: float
    """What one more pass costs, in units of length."""
    pass_length: int
    """The most rows times length in a pass of several examples."""
    few_shapes: bool = False
    """Whether rows and lengths are rounded to a few values."""
    counted_as: Mapping[str, str] = field(default_factory=dict)
    """For each metric that has no count and proved not to be a mean over examples, the loss whose count it takes."""


def ladder(top: int, per_octave: int) -> Ids:
    """Whole numbers up to the first at or above `top`, evenly spaced within each doubling."""
    octaves = 2 ** np.arange(max(top, 1).bit_length() + 1)[:, None]
    rungs = np.unique(octaves * np.arange(per_octave, 2 * per_octave) // per_octave)
    return rungs[: rungs.searchsorted(top) + 1]


def longest_below_rungs(lengths: Ids) -> Ids:
    """The ids of a few examples, by rising length, whose lengths all others are rounded up to."""
    ids = np.append(sample(len(lengths), 8192, "rungs"), lengths.argmax())
    ids = ids[np.argsort(lengths[ids], kind="stable")]
    places = lengths[ids].searchsorted(ladder(int(lengths[ids[-1]]), 4), "right") - 1
    return ids[np.unique(places[places >= 0])]


def _round_sizes(rows: int, most: int) -> list[int]:
    """`rows` as a sum of rungs, of which `most` is the largest allowed."""
    sizes, rungs = [most] * (rows // most), ladder(most, 2)
    rows %= most
    while rows:
        sizes.append(int(rungs[rungs.searchsorted(rows, "right") - 1]))
        rows -= sizes[-1]
    return sizes


@functools.lru_cache(16)
def _terms(top: int) -> Ids:
    """How many rungs each number up to `top` is the sum of."""
    return np.array([len(_round_sizes(rows, 2 * top)) for rows in range(top + 1)])


@dataclass(frozen=True, kw_only=True)
class LengthCut(Cut):
    lengths: Ids
    recut: Recut
    lockstep: bool = False
    """The ranks wait for each other in every pass, so each pass must be balanced, and not just their sum."""
    rungs: Ids | None = None
    """From `longest_below_rungs`, if lengths are rounded."""

    def rung(self, ids: Ids) -> int | None:
        if self.rungs is None:
            return None
        longest = self.lengths[ids].max()
        rung = int(self.rungs[self.lengths[self.rungs].searchsorted(longest)])
        return rung if self.lengths[rung] > longest else None

    def passes(self, ids: Ids) -> list[Ids]:
        return self._of_rank(ids, self.rank)

    def most_passes(self, ids: Ids) -> int:
        return max(len(self._of_rank(ids, rank)) for rank in range(1 if self.lockstep else self.ranks))

    def _of_rank(self, ids: Ids, rank: int) -> list[Ids]:
        lengths = self.lengths[ids]
        order = np.argsort(-lengths, kind="stable")
        if self.rungs is not None:
            lengths = self.lengths[self.rungs][self.lengths[self.rungs].searchsorted(lengths)]
        lengths = np.maximum(lengths[order], 1)
        if self.lockstep:
            own, sizes = order[rank :: self.ranks], self._cheapest(lengths[:: self.ranks])
        else:
            share = self._share(lengths, rank)
            own, sizes = order[share], self._cheapest(lengths[share])
        borders = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [np.sort(own[start:end]) for start, end in borders if start < len(own)]

    def _share(self, lengths: Ids, rank: int) -> slice:
        """One of `ranks` stretches of about equal cost. Neighbours in length stay together, so they pad least."""
        if self.ranks == 1:
            return slice(None)
        sizes = np.array(self._cheapest(lengths))
        each = np.repeat(lengths[sizes.cumsum() - sizes], sizes)
        before = np.append(0, ((each + lengths) / 2).cumsum())  # A stretch pads less than the whole step would.
        start = end = 0
        for left in range(self.ranks, self.ranks - rank - 1, -1):
            nearest = int(np.abs(before - before[end] - (before[-1] - before[end]) / left).argmin())
            start, end = end, min(len(lengths), max(end + 1, min(nearest, len(lengths) - left + 1)))
        return slice(start, end)

    def _cheapest(self, lengths: Ids) -> list[int]:
        """The rows of each pass over falling lengths: a shortest path from the first border to the last."""
        if not len(lengths):
            return []
        starts = np.arange(len(lengths))
        if len(lengths) > _EXACT:
            starts = np.flatnonzero(np.diff(np.floor(16 * np.log2(lengths)), prepend=np.inf))
        most = np.clip(self.recut.pass_length // lengths[starts], 1, min(self.limit, 2 * len(lengths)))
        rows = np.append(starts[1:], len(lengths)) - starts[:, None]  # (from this start, to the end of that one)
        if self.recut.few_shapes:
            rungs = ladder(int(most.max()), 2)
            most = rungs[rungs.searchsorted(most, "right") - 1]
            passes = rows // most[:, None] + _terms(1 << len(lengths).bit_length())[rows.clip(0) % most[:, None]]
        else:
            passes = -(-rows // most[:, None])
        costs = np.where(rows > 0, rows * lengths[starts, None] + passes * self.recut.pass_cost, np.inf)
        best, came_from = np.zeros(len(starts) + 1), []
        for end in range(len(starts)):
            options = best[: end + 1] + costs[: end + 1, end]
            came_from.append(int(options.argmin()))
            best[end + 1] = options[came_from[-1]]
        sizes: list[int] = []
        end = len(starts) - 1
        while end >= 0:
            start = came_from[end]
            count, parts = int(rows[start, end]), int(passes[start, end])
            even = [count // parts + (part >= parts - count % parts) for part in range(parts)]
            sizes[:0] = _round_sizes(count, int(most[start])) if self.recut.few_shapes else even
            end = start - 1
        return sizes
