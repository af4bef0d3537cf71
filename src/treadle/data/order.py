"""Seeded permutations that are computed, not stored, so any place in any epoch is one call away."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from treadle.seeds import derive

Ids = NDArray[np.int64]
Order = Callable[[Ids], Ids]
"""Gives the example at each place of an endless stream."""

_ROUNDS = 4


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ values >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    values = (values ^ values >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return values ^ values >> np.uint64(32)


def permute(offsets: Ids, size: int, seed: int, epochs: Ids) -> Ids:
    """Item `offsets[i]` of the permutation of `range(size)` that `seed` and `epochs[i]` select.

    A Feistel network on a near-square grid. Items that land in the grid's spare cells go through again.
    """
    columns = np.uint64(max(4, math.isqrt(size - 1) + 1))
    rows = np.uint64(max(4, -(-size // int(columns))))
    keys = _mix(_mix(epochs.astype(np.uint64)) + np.uint64(seed % 2**64))
    items = offsets.astype(np.uint64)
    pending = np.arange(len(items))
    while len(pending):
        (row, column), key = np.divmod(items[pending], columns), keys[pending]
        for turn in range(_ROUNDS):
            row = (row + (_mix(column + key + np.uint64(2 * turn << 40)) >> np.uint64(1))) % rows
            column = (column + (_mix(row + key + np.uint64(2 * turn + 1 << 40)) >> np.uint64(1))) % columns
        items[pending] = row * columns + column
        pending = pending[items[pending] >= size]
    return items.astype(np.int64)


def shuffled(size: int, seed: int) -> Order:
    """One permutation of `range(size)` after another."""

    def order(places: Ids) -> Ids:
        epochs, offsets = np.divmod(places, size)
        return permute(offsets, size, seed, epochs)

    return order


def sample(size: int, count: int, purpose: str) -> Ids:
    """Up to `count` distinct ids, always the same ones for a purpose."""
    return shuffled(size, derive(purpose))(np.arange(min(size, count)))


class Source(Dataset):
    """A dataset that says in which order it is trained on, and may know its examples' lengths."""

    @property
    def lengths(self) -> Ids | None:
        return None

    def order(self, seed: int, batch_size: int | None) -> Order:
        """`batch_size` is None unless every step starts at a multiple of it."""
        raise NotImplementedError


def order_of(dataset: Any, seed: int, batch_size: int | None) -> Order:
    return dataset.order(seed, batch_size) if isinstance(dataset, Source) else shuffled(len(dataset), seed)
