"""Draws in, batches out: inline, from worker processes, or a step ahead in pinned memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.data.cut import Cut
from treadle.data.examples import Examples, TensorExamples
from treadle.data.order import Ids
from treadle.data.stream import Draw
from treadle.data.workers import Request, Workers
from treadle.trees import map_tensors


class Piece(NamedTuple):
    """What one pass through the model takes."""

    batch: Any
    positions: Ids
    """Where its examples are in the draw. Empty for a filler, whose result must not count."""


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

    def _request(self, draw: Draw) -> tuple[tuple[Draw, list[Ids]], Request]:
        passes = self.cut.passes(draw.ids)
        request = [(draw.ids[positions], positions + draw.start) for positions in passes]
        if self.lockstep:
            fillers = self.cut.most_passes(draw.ids) - len(passes)
            passes += [np.empty(0, np.int64)] * fillers
            ids = draw.ids[: min(2, self.cut.limit)]  # BatchNorm refuses a single example.
            request += [(ids, np.arange(len(ids)) + draw.start)] * fillers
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
