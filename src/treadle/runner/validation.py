"""A job's validation sets, re-cut by length when its training steps are."""

from dataclasses import replace
from typing import Any

import numpy as np

from treadle.data.cut import Cut
from treadle.data.examples import Examples, TensorExamples
from treadle.data.loader import Loader
from treadle.data.order import Ids, sample
from treadle.data.stream import Draw
from treadle.engine.evaluate import Evaluator, Fetch
from treadle.engine.tally import prefixed
from treadle.runner.inputs import Inputs, Layout
from treadle.trees import size_of


def _sizes(examples: list[Any]) -> list[int]:
    return list(map(size_of, examples))


class Validation:
    def __init__(self, inputs: Inputs, layout: Layout) -> None:
        self._inputs, self._layout = inputs, layout
        self._evaluators: dict[str, Evaluator] = {}

    def __call__(self, precision: str, fetch: Fetch = next) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, examples in self._inputs.validation.items():
            if name not in self._evaluators:
                self._evaluators[name] = self._evaluator(examples, fetch)
            metrics |= prefixed(name, self._evaluators[name](precision, fetch))
        return metrics

    def _evaluator(self, examples: Examples, fetch: Fetch) -> Evaluator:
        inputs, (_, recut, hardware, world, strategy) = self._inputs, self._layout
        settings, ids = inputs.settings, np.arange(len(examples))
        if settings.eval_batches:  # A sample, since the first examples of a sorted set are all alike.
            ids = np.sort(sample(len(examples), settings.eval_batches * settings.batch_size, "validation"))
        loader = inputs.loader(examples, self._layout)
        if recut and not isinstance(examples, TensorExamples):
            stated = np.asarray(getattr(examples.dataset, "lengths", None))
            if stated.shape == (len(examples),) and stated.dtype.kind in "iu":
                loader = loader.by_length(stated.astype(np.int64), recut)
            elif inputs.lengths is not None:
                loader = loader.by_length(self._measured(loader, ids, inputs.lengths, fetch), recut)
        share = -(-settings.batch_size // world.size)
        return Evaluator(inputs.task, loader, ids, hardware.device, world, strategy, settings.seed, share)

    def _measured(self, loader: Loader, ids: Ids, training_lengths: Ids, fetch: Fetch) -> Ids:
        """Lengths from the examples' sizes, scaled as those of some training examples are to theirs."""
        world, train, some = self._layout.world, self._inputs.train, sample(len(training_lengths), 16, "sizes")
        scale = training_lengths[some].sum() / max(1, sum(_sizes(train.read(some, some))))
        step, sizes = 64 * world.size, np.zeros(len(loader.examples))
        draws = [Draw(start, ids[start : start + step]) for start in range(0, len(ids), step)]
        reader = replace(loader, examples=loader.examples.collated_by(_sizes), pin_for=None, lockstep=False)
        found: list[tuple[list[int], list[int]]] = []
        with replace(reader, cut=Cut(64, world.rank, world.size)).open(draws) as batches:
            for draw in draws:
                found += [(draw.ids[piece.positions].tolist(), piece.batch) for piece in fetch(batches)[1]]
        for own, counted in (part for parts in world.gather(found) for part in parts):
            sizes[own] = counted
        return np.ceil(sizes * scale).astype(np.int64)
