"""The ranks of a run, and what they tell each other on the host.

Messages are JSON or tensors over gloo, so they neither unpickle nor wait for an accelerator.
Every rank must make each call, in the same order.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle import errors

T = TypeVar("T")


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    group: Any = None
    _names: list[str] = field(default_factory=list)

    def channel(self) -> "World":
        """The same ranks on a line of their own, for another thread or another kind of message."""
        return replace(self, _names=[], group=dist.new_group(backend="gloo") if self.size > 1 else None)

    def close(self) -> None:
        """Wait for all ranks, and end this channel's threads: one that is still busy as Python exits aborts it."""
        if self.size > 1:
            self.gather(None)
            dist.destroy_process_group(self.group)
            self.group = None  # Dropping the last reference joins them.

    def gather_bytes(self, message: bytes) -> list[bytes]:
        if self.size == 1:
            return [message]
        sizes = torch.zeros(self.size, dtype=torch.int64)
        sizes[self.rank] = len(message)
        dist.all_reduce(sizes, group=self.group)
        mine = torch.frombuffer(bytearray(message.ljust(int(sizes.max()) + 1)), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, group=self.group)
        return [data[:size].numpy().tobytes() for data, size in zip(everyone, sizes.tolist(), strict=True)]

    def gather(self, value: T) -> list[T]:
        """Each rank's JSON value, on every rank."""
        if self.size == 1:
            return [value]
        return [json.loads(message) for message in self.gather_bytes(json.dumps(value).encode())]

    def each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank. All get all its JSON results, or the first of our own errors."""
        if self.size == 1:
            return [action()]
        outcome: dict[str, Any]
        try:
            outcome = {"value": action()}
        except errors.TreadleError as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if "error" in outcome:
                raise getattr(errors, outcome["error"], errors.TreadleError)(outcome["message"])
        return [outcome["value"] for outcome in outcomes]

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. All get its JSON result, or its error."""
        result: Any = self.each(lambda: action() if self.rank == 0 else None)[0]
        return result

    def sum(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add up named numbers. One collective, unless a rank brings a name that is new.

        The result has the names that at least one rank gave.
        """
        if self.size == 1:
            return values
        while True:
            numbers = [float(values.get(name, 0)) for name in self._names]
            given = [float(name in values) for name in self._names]
            totals = torch.tensor([*numbers, *given, len(values) - sum(given)], dtype=torch.float64)
            dist.all_reduce(totals, group=self.group)
            *sums, unknown = totals.tolist()
            if not unknown:
                return {name: sums[i] for i, name in enumerate(self._names) if sums[len(numbers) + i]}
            self._names = list(dict.fromkeys(name for names in self.gather(list(values)) for name in names))


def is_sharded(tensor: Tensor) -> bool:
    # By its attribute, since importing DTensor takes longer than a short run.
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or the whole of any other."""
    return getattr(tensor, "_local_tensor", tensor)


def local_rows(tensor: Any) -> slice:
    """The rows of a sharded tensor that this rank holds."""
    mesh = tensor.device_mesh
    start = min(-(-tensor.shape[0] // mesh.size()) * mesh.get_local_rank(), tensor.shape[0])
    return slice(start, start + len(local(tensor)))
