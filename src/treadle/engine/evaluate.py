"""One pass over a validation set, in which each example counts once."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from treadle.data.loader import Loaded, Loader, Piece
from treadle.data.order import Ids
from treadle.data.stream import Draw
from treadle.engine import tally
from treadle.engine.buffers import buffers_kept
from treadle.engine.hardware import autocast, is_out_of_memory
from treadle.engine.objective import count, named_outputs
from treadle.errors import InputError
from treadle.parallel.strategy import Solo
from treadle.seeds import derive, seed_globals
from treadle.task import Task
from treadle.trees import decode, encode, map_tensors, to_device
from treadle.world import World

Fetch = Callable[[Iterator[Loaded]], Loaded]
"""Takes the next item. It may raise instead, on all ranks alike, to abandon the evaluation."""
Records = list[tuple[int, dict[str, Any]]]


def _for_numpy(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize < 4 else tensor


def _joined(records: Records) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {}
    for _, record in sorted(records, key=lambda item: item[0]):
        for name, part in record.items():
            columns.setdefault(name, []).append(part)
    return {
        name: torch.cat(parts)
        if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
        else [item for part in parts for item in part]
        for name, parts in columns.items()
    }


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

    def __call__(self, precision: str, fetch: Fetch = next) -> dict[str, float]:
        """The metrics, the same on every rank. It leaves the task in evaluation mode."""
        self.task.eval()
        while True:
            try:
                with torch.no_grad(), buffers_kept(self.task):
                    return self._run(precision, fetch)
            except Exception as error:
                if self.loader.cut.limit == 1 or self.world.size > 1 or not is_out_of_memory(error):
                    raise
            finally:
                self.strategy.release()
            self.loader = replace(self.loader, cut=replace(self.loader.cut, limit=self.loader.cut.limit // 2))

    def _run(self, precision: str, fetch: Fetch) -> dict[str, float]:
        size = self.loader.cut.limit * self.world.size
        draws = [Draw(start, self.ids[start : start + size]) for start in range(0, len(self.ids), size)]
        total: tally.Tally = {}
        pending: list[tally.Measured] = []
        records: Records = []
        with self.loader.open(draws) as batches:
            for draw in draws:
                for piece in fetch(batches)[1]:
                    place = draw.start + int(piece.positions[0]) if len(piece.positions) else -1
                    measured, record = self._batch(piece, place, precision)
                    if place >= 0:
                        pending.append(measured)
                        records += [(place, record)] if record else []
                if len(pending) >= 256 or draw is draws[-1]:
                    tally.add(total, tally.tallies([pending], self.task.sums_losses)[0])
                    pending = []
        metrics = tally.means(tally.over_ranks([total], self.world)[0])
        if self.task.overrides("summarize"):
            results = {**metrics, **_joined(_from_all_ranks(records, self.world))}
            metrics |= {name: float(value) for name, value in self.task.summarize(results).items()}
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
            elif isinstance(value, Real):
                means[name] = float(value)
            elif self.task.overrides("summarize"):
                record[name] = map_tensors(_for_numpy, value)
            else:
                raise InputError(f"evaluate()'s '{name}' is not a scalar. Reduce it, or define summarize() to use it.")
        return (means, counts), record
