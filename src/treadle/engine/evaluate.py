"""One pass over a validation set, in which each example counts once."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.data.cut import Cut
from treadle.data.loader import Loaded, Loader, Piece
from treadle.data.order import Ids
from treadle.data.recut import LengthCut
from treadle.data.stream import Draw
from treadle.engine import tally
from treadle.engine.buffers import buffers_kept
from treadle.engine.hardware import autocast, is_out_of_memory
from treadle.engine.objective import Counts, Values, count, is_loss, named_outputs
from treadle.errors import InputError
from treadle.parallel.strategy import Solo
from treadle.seeds import derive, seed_globals
from treadle.task import Task
from treadle.trees import decode, encode, map_tensors, to_device
from treadle.world import World

Fetch = Callable[[Iterator[Loaded]], Loaded]
"""Takes the next item. It may raise instead, on all ranks alike, to abandon the evaluation."""
Records = list[tuple[list[int], dict[str, Any]]]
"""What passes returned for `summarize`, each with its examples' places."""
_SORTED_PASSES = 4
"""The full passes whose examples a re-cut sorts together. A pause waits for as many."""


def _for_numpy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize < 4 else tensor


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _joined(records: Records, recut: bool) -> dict[str, Any] | None:
    """In the order of the set. After a re-cut that takes one item for each example, and else this is None."""
    columns: dict[str, list[tuple[list[int], Any]]] = {}
    for places, record in sorted(records, key=lambda item: item[0]):
        for name, part in record.items():
            columns.setdefault(name, []).append((places, part))
    joined: dict[str, Any] = {}
    for name, column in columns.items():
        if all(_is_scalar(part) for _, part in column):
            continue
        column = [(places, part[None] if _is_scalar(part) else part) for places, part in column]
        parts = [part for _, part in column]
        stacks = all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
        items = joined[name] = torch.cat(parts) if stacks else [item for part in parts for item in part]
        if recut:
            if any(len(places) != len(part) for places, part in column):
                return None
            order = torch.tensor([place for places, _ in column for place in places]).argsort()
            joined[name] = items[order] if isinstance(items, Tensor) else [items[index] for index in order.tolist()]
    return joined


def _lacks_a_count(means: Values, counts: Counts) -> bool:
    """Beside a loss over tokens, a metric without a count may well be over tokens too, and sorting would skew it."""
    several = counts.examples > 1  # Else it may be a squeezed column.
    return several and bool(counts.named) and any(not is_loss(name) and name not in counts.named for name in means)


def _from_all_ranks(records: Records, world: World) -> Records:
    if world.size == 1:
        return records
    tensors: dict[str, Tensor] = {}
    text = json.dumps(encode(records, tensors, "evaluate()"))
    blobs = world.gather_bytes(safetensors.torch.save({n: t.contiguous().clone() for n, t in tensors.items()}))
    everyone = zip(world.gather(text), map(safetensors.torch.load, blobs), strict=True)
    return [record for text, tensors in everyone for record in decode(json.loads(text), tensors.__getitem__)]


@dataclass
class Evaluator:
    task: Task
    loader: Loader
    ids: Ids
    device: torch.device
    world: World
    strategy: Solo
    seed: int
    share: int
    """A rank's part of a training step."""

    def __call__(self, precision: str, fetch: Fetch = next) -> dict[str, float]:
        """The metrics, the same on every rank. It leaves the task in evaluation mode."""
        self.task.eval()
        while True:
            cut = self.loader.cut
            try:
                with torch.no_grad(), buffers_kept(self.task):
                    if (metrics := self._run(precision, fetch)) is not None:
                        return metrics
                cut = Cut(min(cut.limit, self.share), cut.rank, cut.ranks)
            except Exception as error:
                if cut.limit == 1 or self.world.size > 1 or not is_out_of_memory(error):
                    raise
                cut = replace(cut, limit=cut.limit // 2)
            finally:
                self.strategy.release()
            self.loader = replace(self.loader, cut=cut)

    def _run(self, precision: str, fetch: Fetch) -> dict[str, float] | None:
        """None if it was re-cut, and a result might differ for that."""
        recut = isinstance(self.loader.cut, LengthCut)
        size = min(self.loader.cut.limit, self.share) * self.world.size * (_SORTED_PASSES if recut else 1)
        draws = [Draw(start, self.ids[start : start + size]) for start in range(0, len(self.ids), size)]
        total: tally.Tally = {}
        pending: list[tally.Measured] = []
        records: Records = []
        doubtful = False
        with self.loader.open(draws) as batches:
            for draw in draws:
                for piece in fetch(batches)[1]:
                    place = draw.start + int(piece.positions[0]) if len(piece.positions) else -1
                    measured, record = self._batch(piece, place, precision)
                    doubtful |= recut and _lacks_a_count(*measured)
                    if place >= 0:
                        pending.append(measured)
                        records += [((draw.start + piece.positions).tolist(), record)] if record else []
                if len(pending) >= 256 or draw is draws[-1]:
                    tally.add(total, tally.tallies([pending], self.task.sums_losses)[0])
                    pending = []
        if recut and any(self.world.gather(doubtful)):
            return None
        metrics = tally.means(tally.over_ranks([total], self.world)[0])
        if self.task.overrides("summarize"):
            if (joined := _joined(_from_all_ranks(records, self.world), recut)) is None:
                return None
            metrics = {name: value for name, value in metrics.items() if name not in joined}
            metrics |= {name: float(value) for name, value in self.task.summarize(metrics | joined).items()}
        return metrics

    def _batch(self, piece: Piece, place: int, precision: str) -> tuple[tally.Measured, dict[str, Any]]:
        counts = count(self.task, piece.batch, len(piece.positions))
        seed_globals(derive(self.seed, "evaluate", place), device=self.device)
        self.strategy.gather()
        with autocast(self.device, precision):
            outputs = named_outputs(self.task.evaluate(to_device(piece.batch, self.device)), "evaluate")
        means, record = {}, {}
        for name, value in outputs.items():
            is_mean = isinstance(value, Tensor) and (value.ndim == 0 or not self.task.overrides("evaluate"))
            if is_mean and value.numel() == 1:
                means[name] = value.detach().reshape(())
                if len(piece.positions) == 1 and self.task.overrides("summarize"):  # It may be a squeezed column.
                    record[name] = _for_numpy(means[name])
            elif isinstance(value, Real):
                means[name] = float(value)
            elif self.task.overrides("summarize"):
                record[name] = map_tensors(_for_numpy, value)
            else:
                raise InputError(f"evaluate()'s '{name}' is not a scalar. Reduce it, or define summarize() to use it.")
        return (means, counts), record
