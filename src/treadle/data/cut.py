"""How a step's examples are shared among ranks and cut into passes."""

import functools
from dataclasses import dataclass

import numpy as np

from treadle.data.order import Ids


def _even(start: int, size: int, parts: int, index: int) -> tuple[int, int]:
    """The start and size of one of `parts` near-equal stretches; the longer ones come first."""
    each, spare = divmod(size, parts)
    return start + index * each + min(index, spare), each + (index < spare)


@functools.lru_cache(64)
def _stretches(examples: int, limit: int, rank: int, ranks: int) -> tuple[Ids, ...]:
    start, size = _even(0, examples, ranks, rank)
    parts = -(-size // limit)
    stretches = (_even(start, size, parts, index) for index in range(parts))
    return tuple(np.arange(first, first + count) for first, count in stretches)


@dataclass(frozen=True)
class Cut:
    limit: int
    """The most examples in a pass."""
    rank: int = 0
    ranks: int = 1

    def passes(self, ids: Ids) -> list[Ids]:
        """This rank's passes, as positions in `ids`. There are none if its share is empty."""
        return list(_stretches(len(ids), self.limit, self.rank, self.ranks))

    def rung(self, ids: Ids) -> int | None:
        """The id of a longer example to pad a pass to, if any."""
        return None

    def most_passes(self, ids: Ids) -> int:
        """The number of passes on the rank that has most."""
        return -(-len(ids) // (self.ranks * self.limit))
