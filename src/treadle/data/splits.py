"""Going through a large dataset one part at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.data.order import Ids, Order, Source, permute, shuffled
from treadle.errors import InputError
from treadle.seeds import derive


def in_groups(borders: Ids, seed: int) -> Order:
    """Each epoch takes the stretches between `borders` in a random order, and shuffles within each."""
    sizes, total = np.diff(borders), int(borders[-1])
    if len(sizes) == 1:
        return shuffled(total, seed)
    groups = np.arange(len(sizes))

    def order(places: Ids) -> Ids:
        epochs, offsets = np.divmod(places, total)
        ids = np.empty_like(places)
        for epoch in np.unique(epochs):
            start = 0
            for group in permute(groups, len(groups), seed, np.full_like(groups, epoch)).tolist():
                inside = (epochs == epoch) & (start <= offsets) & (offsets < start + sizes[group])
                if inside.any():
                    within = permute(offsets[inside] - start, int(sizes[group]), derive(seed, group), epochs[inside])
                    ids[inside] = borders[group] + within
                start += sizes[group]
        return ids

    return order


class Splits(Source):
    """`dataset`, trained on in consecutive parts of these `sizes`, so that one part's pages are in use at a time."""

    def __init__(self, dataset: Any, sizes: Sequence[int]) -> None:
        if sum(sizes) != len(dataset) or min(sizes) < 0:
            raise InputError(f"The splits' sizes must be 0 or more, and add up to the dataset's, {len(dataset)}.")
        self.dataset, self._borders = dataset, np.cumsum([0, *sizes])
        own = getattr(dataset, "fingerprint", None)
        self.fingerprint = repr([own if isinstance(own, str) else None, self._borders.tolist()])

    @property
    def lengths(self) -> Ids | None:
        return self.dataset.lengths if isinstance(self.dataset, Source) else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def order(self, seed: int, batch_size: int | None) -> Order:
        return in_groups(self._borders, seed)
