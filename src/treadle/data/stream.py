"""The stream: which examples each step takes, as a function of the seed and a cursor."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from treadle.data.order import Ids, Order

_BLOCK = 8192


class Draw(NamedTuple):
    """The examples of one step. The first is at place `start` in the stream."""

    start: int
    ids: Ids

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Stream:
    """Cuts an endless order of examples into steps, across epoch borders.

    A step has `batch_size` examples or, with a `budget`, as many of those as have lengths that sum to no
    more than it, and at least one.
    """

    def __init__(self, order: Order, batch_size: int, lengths: Ids | None = None, budget: int | None = None) -> None:
        self._order, self._batch_size, self._lengths, self._budget = order, batch_size, lengths, budget
        self._block = Draw(0, np.empty(0, np.int64))

    def draw(self, cursor: int) -> Draw:
        if not self._block.start <= cursor <= self._block.end - self._batch_size:
            self._block = Draw(cursor, self._order(np.arange(cursor, cursor + _BLOCK + self._batch_size)))
        ids = self._block.ids[cursor - self._block.start :][: self._batch_size]
        if self._budget is not None and self._lengths is not None:
            ids = ids[: max(1, int(self._lengths[ids].cumsum().searchsorted(self._budget, "right")))]
        return Draw(cursor, ids)

    def draws(self, cursor: int, steps: int, passed: Mapping[int, int] | None = None) -> Iterator[Draw]:
        """The next `steps` draws. `passed` maps the starts of stretches to jump over to their ends."""
        for _ in range(steps):
            while passed and cursor in passed:
                cursor = passed[cursor]
            draw = self.draw(cursor)
            cursor = draw.end
            yield draw

    def steps_between(self, cursor: int, end: int) -> int:
        """The steps that it takes to reach or pass the place `end`."""
        if self._budget is None:
            return -((cursor - end) // self._batch_size)
        steps = 0
        while cursor < end:
            cursor, steps = self.draw(cursor).end, steps + 1
        return steps
