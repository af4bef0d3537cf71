"""Draws in, batches out: inline, from worker processes, or a step ahead in pinned memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.data.cut import Cut
from treadle.data.examples import Examples, TensorExamples
from treadle.data.order import Ids
from treadle.data.recut import LengthCut, Recut
from treadle.data.stream import Draw
from treadle.data.workers import Request, Workers
from treadle.trees import map_tensors


class Piece(NamedTuple):
    """What one pass through the model takes."""

    batch: Any
    positions: Ids
    """Where its examples are in the draw. Empty for a filler, whose result must not count."""


class Sizes(NamedTuple):
    """Of one rank's passes in a step. All but `rows` are in units of length, and 0 without lengths."""

    rows: int
    """The most examples in a pass."""
    largest: int = 0
    """Rows times length, of the largest pass that has several examples."""
    real: int = 0
    padded: int = 0


Loaded = tuple[Draw, list[Piece]]


def _ahead(items: Iterator[Loaded], thread: ThreadPoolExecutor) -> Iterator[Loaded]:
    upcoming = thread.submit(next, items, None)
    while (item := upcoming.result()) is not None:
        upcoming = thread.submit(next, items, None)
        yield item


@dataclass(frozen=True)
class Loader:
    examples: Examples
    cut: Cut
    workers: int = 0
    pin_for: torch.device | None = None
    lockstep: bool = False
    """Add fillers until every rank makes the same number of passes, as sharded models need."""
    lengths: Ids | None = None

    def by_length(self, lengths: Ids, recut: Recut, rungs: Ids | None = None) -> "Loader":
        even = self.cut.limit, self.cut.rank, self.cut.ranks
        return replace(self, cut=LengthCut(*even, lengths=lengths, recut=recut, lockstep=self.lockstep, rungs=rungs))

    def sizes(self, draw: Draw, pieces: list[Piece]) -> Sizes:
        rows = max((len(piece.positions) for piece in pieces), default=0)
        if self.lengths is None:
            return Sizes(rows)
        real = padded = largest = 0
        for ids in (draw.ids[piece.positions] for piece in pieces if len(piece.positions)):
            lengths, rung = self.lengths[ids], self.cut.rung(ids)
            area = len(ids) * int(lengths.max() if rung is None else self.lengths[rung])
            real, padded, largest = real + int(lengths.sum()), padded + area, max(largest, area * (len(ids) > 1))
        return Sizes(rows, largest, real, padded)

    def _request(self, draw: Draw) -> tuple[tuple[Draw, list[Ids]], Request]:
        passes = self.cut.passes(draw.ids)
        parts = [draw.ids[positions] for positions in passes]
        request = [(ids, at + draw.start, self.cut.rung(ids)) for ids, at in zip(parts, passes, strict=True)]
        if self.lockstep:
            fillers = self.cut.most_passes(draw.ids) - len(passes)
            passes += [np.empty(0, np.int64)] * fillers
            ids = draw.ids[: min(2, self.cut.limit)]  # BatchNorm refuses a single example.
            request += [(ids, np.arange(len(ids)) + draw.start, None)] * fillers
        return (draw, passes), request

    def _pieces(self, label: tuple[Draw, list[Ids]], batches: list[Any]) -> Loaded:
        if self.pin_for is not None:
            with torch.cuda.device(self.pin_for):
                batches = map_tensors(lambda t: t.pin_memory() if t.is_cpu and not t.is_sparse else t, batches)
        return label[0], [Piece(*piece) for piece in zip(batches, label[1], strict=True)]

    @contextmanager
    def open(self, draws: Iterable[Draw]) -> Iterator[Iterator[Loaded]]:
        """This rank's pieces of each draw. Nothing is left running after the block."""
        with ExitStack() as stack:
            requests = map(self._request, draws)
            if self.workers:
                pool = Workers(self.examples, self.workers)
                stack.callback(pool.close)
                pool.start()
                answers = pool.map(requests)
            else:
                answers = ((label, [self.examples.batch(*part) for part in request]) for label, request in requests)
            loaded: Iterator[Loaded] = (self._pieces(*answer) for answer in answers)
            if self.pin_for is not None and (self.workers or isinstance(self.examples, TensorExamples)):
                thread = ThreadPoolExecutor(1, "treadle-loader")
                stack.callback(thread.shutdown, wait=False, cancel_futures=True)
                loaded = _ahead(loaded, thread)
            yield loaded
