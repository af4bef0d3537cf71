"""Finding the newest whole checkpoint, and reading it."""

import functools
import logging
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from treadle.checkpoint import manifest
from treadle.checkpoint.tensors import Lazy
from treadle.errors import CheckpointError, InputError
from treadle.trees import decode
from treadle.world import World

log = logging.getLogger(__name__)


def file_name(part: str, shard: int | None = None) -> str:
    return f"{part}.safetensors" if shard is None else f"{part}-{shard:05}.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path, world: World | None = None, parts: Collection[str] | None = None) -> "Checkpoint":
        """Check the files, or those of some `parts`. Ranks share the work and agree on the result."""
        ranks = world or World()
        found: dict[str, Any] = {}

        def check() -> None:
            try:
                found.update(manifest.parse((path / manifest.MANIFEST).read_bytes(), path))
            except FileNotFoundError:
                raise CheckpointError(f"{manifest.MANIFEST} is missing") from None
            names = [name for name in found["files"] if parts is None or name.split(".")[0].split("-")[0] in parts]
            for name in names[ranks.rank :: ranks.size]:
                manifest.check_file(path / name, found["files"][name])

        ranks.each(check)
        return cls(path, found)

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def record(self) -> dict[str, Any]:
        """The JSON data that was saved beside the tensors."""
        return dict(self.manifest["record"])

    def part(self, part: str) -> dict[str, Any]:
        """One of the saved mappings, with a `Lazy` for each tensor; empty if there is no such part."""
        content = self.manifest["parts"].get(part, {"values": {}})

        def lazy(name: str) -> Any:
            dtype, shape, shards = content["tensors"][name]
            return Lazy(getattr(torch, dtype), tuple(shape), functools.partial(self._read, part, name, shape, shards))

        return {name: decode(data, lazy) for name, data in content["values"].items()}

    def _read(self, part: str, name: str, shape: list[int], shards: int, rows: slice | None) -> Tensor:
        def read(shard: int | None, rows: slice | None) -> Tensor:
            with safe_open(self.path / file_name(part, shard), "pt") as file:
                tensor = file.get_tensor(name)
                return (tensor if rows is None else tensor[rows]).clone()  # Lets go of the mapped file.

        if not shards:
            return read(None, rows)
        start, stop, _ = (rows or slice(None)).indices(shape[0])
        if start == stop:
            return read(0, slice(0))
        each = -(-shape[0] // shards)
        holders = range(start // each, (stop - 1) // each + 1)
        return torch.cat([read(k, slice(max(start - k * each, 0), stop - k * each)) for k in holders])


def steps_in(folder: Path) -> list[int]:
    """The steps of the checkpoints in a folder, whole or not, oldest first."""
    steps = (manifest.step_of(path.name) for path in folder.glob("step-*"))
    return sorted(step for step in steps if step is not None)


def newest(folder: Path, world: World | None = None, parts: Collection[str] | None = None) -> Checkpoint | None:
    """The newest whole checkpoint; None only if there is none at all, whole or damaged."""
    faults = []
    for step in reversed((world or World()).first(lambda: steps_in(folder))):
        path = folder / manifest.folder_name(step)
        try:
            checkpoint = Checkpoint.open(path, world, parts)
        except CheckpointError as error:
            faults.append(f"{path}: {error}")
            continue
        for fault in faults:
            log.warning("Passing over the damaged checkpoint %s. Using %s instead.", fault, path.name)
        return checkpoint
    if faults:
        raise CheckpointError(
            "No checkpoint of this run is readable:\n  " + "\n  ".join(faults) + "\n"
            "Restore one from a copy or, to start afresh, choose another run_dir."
        )
    return None


def locate(
    path: str | os.PathLike[str], world: World | None = None, parts: Collection[str] | None = None
) -> Checkpoint:
    """The checkpoint at `path`, or the newest one of the run folder there."""
    path = Path(path).expanduser()
    if (path / manifest.MANIFEST).is_file():
        try:
            return Checkpoint.open(path, world, parts)
        except CheckpointError as error:
            raise CheckpointError(f"The checkpoint {path} is damaged: {error}. Choose another.") from None
    if checkpoint := newest(path / "checkpoints", world, parts):
        return checkpoint
    others = ", ".join(map(manifest.folder_name, steps_in(path.parent)))
    raise InputError(
        f"{path} {'holds no checkpoint' if path.exists() else 'does not exist'}. Give a run folder, or one of "
        f"its checkpoints{f': {others}' if others else ' such as checkpoints/step-00000100'}."
        + " To start from the weights in a file, use init_from."
        * path.is_file()
    )
