"""Several datasets drawn by weight."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from treadle.data.examples import check_dataset
from treadle.data.order import Ids, Order, Source, order_of, permute
from treadle.errors import InputError
from treadle.seeds import derive

_CYCLE = 1 << 14


class Mixture(Source):
    """Draws each example, or each whole batch, from one of `sources` in proportion to `weights`.

    Each source goes through its own epochs, so none of its examples repeats before all were seen. The ids
    are those of the sources joined end to end, and their number is what counts as one epoch.
    """

    def __init__(
        self, sources: Sequence[Any], weights: Sequence[float], per: Literal["example", "batch"] = "example"
    ) -> None:
        if len(sources) != len(weights) or not sum(weights) > 0 or not all(0 <= w < math.inf for w in weights):
            raise InputError(
                f"A mixture needs one weight of 0 or more for each of its {len(sources)} sources, not all 0."
            )
        if per not in ("example", "batch"):
            raise InputError(f"A mixture is drawn per 'example' or per 'batch', not per {per!r}.")
        for number, source in enumerate(sources):
            check_dataset(source, f"Source {number} of the mixture")
        self.sources, self._per = list(sources), per
        self._quotas = np.array([max(round(_CYCLE * w / sum(weights)), int(w > 0)) for w in weights])
        self._firsts = np.cumsum([0, *map(len, sources)])
        own = [getattr(source, "fingerprint", None) for source in sources]
        self.fingerprint = repr(
            [per, self._quotas.tolist(), self._firsts.tolist(), [f for f in own if isinstance(f, str)]]
        )

    @property
    def lengths(self) -> Ids | None:
        own = [source.lengths for source in self.sources if isinstance(source, Source)]
        known = [lengths for lengths in own if lengths is not None]
        return np.concatenate(known) if len(known) == len(self.sources) else None

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = int(self._firsts.searchsorted(index, "right")) - 1
        return self.sources[number][index - int(self._firsts[number])]

    def order(self, seed: int, batch_size: int | None) -> Order:
        if self._per == "batch" and batch_size is None:
            raise InputError(
                "A mixture that is drawn per batch needs steps of one size from the start, so neither batch_length "
                "nor a branch to another batch_size. Draw it per example."
            )
        run = batch_size if self._per == "batch" and batch_size else 1
        orders = [
            order_of(s, derive(seed, n), batch_size if self._per == "batch" else None)
            for n, s in enumerate(self.sources)
        ]
        labels = np.repeat(np.arange(len(orders)), self._quotas)

        def order(places: Ids) -> Ids:
            # Each cycle of draws is a shuffle of exact quotas, so a source's place in its own stream is
            # known without going through the cycles before.
            draws, within = np.divmod(places, run)
            cycles, slots = np.divmod(draws, len(labels))
            ids = np.empty_like(places)
            for cycle in np.unique(cycles):
                drawn = labels[permute(np.arange(len(labels)), len(labels), seed, np.full_like(labels, cycle))]
                for number, own in enumerate(orders):
                    if (mine := (cycles == cycle) & (drawn[slots] == number)).any():
                        before = cycle * self._quotas[number] + np.cumsum(drawn == number)[slots[mine]] - 1
                        ids[mine] = self._firsts[number] + own(before * run + within[mine])
            return ids

        return order
