"""From ids to a collated batch, with each example's randomness seeded by its place."""

import copy
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from treadle.data.order import Ids
from treadle.errors import ExampleError, InputError, brief
from treadle.seeds import derive, seed_globals, watched
from treadle.trees import map_tensors, same_leaves, tensors_in


def check_dataset(dataset: Any, name: str) -> None:
    """Refuse what is not a map-style dataset with at least one example."""
    if isinstance(dataset, DataLoader):
        raise InputError(
            f"{name} is a DataLoader. Pass its dataset (loader.dataset), and give batch_size, collate and "
            "workers to fit."
        )
    arrays = isinstance(dataset, tuple) and dataset and all(np.ndim(x) if hasattr(x, "shape") else 0 for x in dataset)
    if arrays and len({len(array) for array in dataset}) == 1:
        raise InputError(f"{name} is a tuple of arrays. Wrap them: torch.utils.data.TensorDataset(inputs, targets).")
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    keyed = isinstance(dataset, Mapping) and 0 not in dataset
    if not indexable or keyed or isinstance(dataset, (IterableDataset, str, PurePath)):
        raise InputError(
            f"{name} is of type {type(dataset).__name__}, but it must be a map-style dataset, with __len__ and "
            "__getitem__(index): an exact resume seeks to its examples, which an iterable cannot do. "
            "A list of examples will do."
        )
    if len(dataset) == 0:
        raise InputError(f"{name} is empty. Check the path or the split that it came from.")


class Examples:
    """Reads a user's dataset. It uses the global generators, so only one thread may call it."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int, name: str) -> None:
        self.dataset, self.name = dataset, name
        self._collate, self._seed = collate, seed
        self._used: set[str] = set()
        self._rungs: dict[int, list[Any]] = {}
        self.on_read: Callable[[int], None] | None = None
        """Told each id just before it is read."""

    def __len__(self) -> int:
        return len(self.dataset)

    def collated_by(self, collate: Callable[[list[Any]], Any]) -> "Examples":
        return Examples(self.dataset, collate, self._seed, self.name)

    def read(self, ids: Ids, places: Ids) -> list[Any]:
        # Seeding three generators costs more than reading most examples. So seed only those that the
        # dataset has been seen to use, and read again in the rare case that it uses one more.
        while True:
            with watched(self._seed) as used:
                examples = self._read(ids.tolist(), places.tolist())
            if used <= self._used:
                return examples
            self._used |= used

    def _read(self, ids: list[int], places: list[int]) -> list[Any]:
        if not self._used and hasattr(self.dataset, "__getitems__") and not isinstance(self.dataset, Subset):
            try:
                return self.dataset.__getitems__(ids)
            except Exception:  # The reads below find the example to blame.
                pass
        examples = []
        for index, place in zip(ids, places, strict=True):
            if self._used:
                seed_globals(derive(self._seed, place), self._used)
            if self.on_read:
                self.on_read(index)
            try:
                examples.append(self.dataset[index])
            except InputError:
                raise
            except Exception as error:
                raise ExampleError(f"Example {index} of {self.name} cannot be read: {brief(error)}") from error
        return examples

    def collating_draws(self, ids: Ids) -> bool:
        """Whether `collate` draws random numbers, as masking and mixup do."""
        if self._collate is None:
            return False
        examples = self.read(ids, ids)
        with watched(self._seed) as used:
            self._collate(examples)
        return bool(used)

    def pads_like(self, ids: Ids, rung: int) -> bool:
        """Whether the batch that is padded to `rung` holds the plain one, and only more at the end of each row."""
        if self._collate is None:
            return False
        try:
            plain, padded = self.batch(ids, ids), self.batch(ids, ids, rung)
            corners = (tuple(map(slice, tensor.shape)) for tensor in tensors_in(plain))
            inner = map_tensors(lambda tensor: tensor[next(corners)], padded)
            rows = {len(tensor) for tensor in tensors_in([plain, padded])}
            return rows == {len(ids)} and same_leaves(plain, inner)
        except Exception:
            return False

    def batch(self, ids: Ids, places: Ids, rung: int | None = None) -> Any:
        """With a `rung`, padded as if that example were in it."""
        examples = self.read(ids, places)
        if rung is not None and rung not in self._rungs:
            self._rungs[rung] = self.read(np.array([rung]), np.array([rung]))
        if self._collate is not None:
            seed_globals(derive(self._seed, "collate", int(places[0])))
            if rung is None:
                return self._collate(examples)
            return map_tensors(lambda rows: rows[:-1], self._collate([*examples, *copy.deepcopy(self._rungs[rung])]))
        try:
            return default_collate(examples)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"Examples {ids[:8].tolist()} of {self.name} do not stack into a batch ({brief(error)}). "
                "Pass collate=, a function that pads or joins a list of examples."
            ) from None


class TensorExamples(Examples):
    """Reads a `TensorDataset`, or a subset of one, with one gather for each tensor. Safe on any thread."""

    def __init__(self, dataset: Any, tensors: list[Tensor], rows: Ids | None, name: str) -> None:
        super().__init__(dataset, None, 0, name)
        self.tensors, self.rows = tensors, rows

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def keep_on(self, device: torch.device) -> None:
        self.tensors = [tensor.to(device) for tensor in self.tensors]

    def batch(self, ids: Ids, places: Ids, rung: int | None = None) -> Any:
        index = torch.from_numpy(ids if self.rows is None else self.rows[ids])
        if not self.tensors[0].is_cpu:
            index = index.to(self.tensors[0].device, non_blocking=self.tensors[0].is_cuda)
        return [tensor.index_select(0, index) for tensor in self.tensors]


def examples_of(dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int, name: str) -> Examples:
    """The fastest reader that gives the batches a DataLoader would."""
    check_dataset(dataset, name)
    inner, rows = dataset, None
    while type(inner) is Subset:
        indices = np.asarray(inner.indices, dtype=np.int64)
        indices = np.where(indices < 0, indices + len(inner.dataset), indices)  # type: ignore[arg-type]
        inner, rows = inner.dataset, indices if rows is None else indices[rows]
    unchanged = type(inner).__getitem__ is TensorDataset.__getitem__ and not hasattr(inner, "__getitems__")
    if collate is None and unchanged and all(type(t) is Tensor and not t.is_sparse for t in inner.tensors):
        device = inner.tensors[0].device
        return TensorExamples(dataset, [tensor.detach().to(device) for tensor in inner.tensors], rows, name)
    return Examples(dataset, collate, seed, name)
