"""Writing checkpoints: copy to a reused buffer, write on a thread, sync, rename, and only then prune."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.checkpoint import manifest
from treadle.checkpoint.reading import file_name, steps_in
from treadle.checkpoint.tensors import write_tensors
from treadle.errors import TreadleError
from treadle.files import durable, replacing, sync_folder, writing
from treadle.trees import encode
from treadle.world import World, is_sharded, local

Parts = Mapping[str, Mapping[str, Any]]
"""Mappings of tensors and plain data, such as `{"model": state_dict}`. Each becomes a file."""
Files = dict[str, dict[str, Tensor]]


def set_aside(checkpoint: Path) -> None:
    """Free a damaged checkpoint's name, without deleting what may still be of use."""
    checkpoint.rename(checkpoint.with_name(f"damaged-{checkpoint.name}-{time.time_ns()}"))


def _host_buffer(like: Tensor) -> Tensor:
    if like.is_cuda or like.nbytes < 1 << 22:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
    # NumPy asks for huge pages, which makes the first copy several times faster.
    return torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)


class Store:
    """The checkpoints in one folder. Every rank makes each call; a rank writes only its own shards.

    `on_commit` is called on rank 0's writer thread with each finished checkpoint, and `in_use` there
    gives the steps that something else is still reading.
    """

    def __init__(
        self,
        folder: Path,
        world: World | None = None,
        on_commit: Callable[[Path], None] = lambda path: None,
        in_use: Callable[[], Collection[int]] = frozenset,
    ) -> None:
        self.folder = folder
        self._world = (world or World()).channel()
        self._on_commit, self._in_use = on_commit, in_use
        self._staging: dict[tuple[str, str], Tensor] = {}
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self.write_seconds = 0.0
        """How long the last checkpoint took to write."""

    def path(self, step: int) -> Path:
        return self.folder / manifest.folder_name(step)

    def tidy(self, step: int) -> None:
        """Before training on from `step`: drop what a killed writer left, and set later checkpoints aside."""
        if self._world.rank > 0:
            return
        for leftover in (*self.folder.glob(".step-*.partial"), *self.folder.glob(".step-*.pruned")):
            shutil.rmtree(leftover)
        for path in (self.path(later) for later in steps_in(self.folder) if later > step):
            set_aside(path)

    def save(
        self, step: int, parts: Parts, record: Any, last: int = 3, keep: Collection[int] = (), wait: bool = False
    ) -> None:
        """Save `parts` and the JSON `record`; then prune all but the `last` newest and the steps in `keep`.

        Unless told to `wait`, this returns once the tensors are copied. A later call raises what the
        writer met.
        """
        self.wait()
        files, contents = self._split(parts)
        if not wait:
            files = self._stage(files)
        content = {"step": step, "record": record, "parts": contents}
        self._thread = threading.Thread(
            target=self._write, args=(step, files, content, last, set(keep)), name="treadle-store", daemon=True
        )
        self._thread.start()
        if wait:
            self.wait()

    def amend(self, step: int, record: Any) -> None:
        """Replace the record of a checkpoint whose tensors still hold."""
        self.wait()

        def rewrite() -> None:
            path = self.path(step) / manifest.MANIFEST
            content = manifest.parse(path.read_bytes(), path)
            with replacing(path) as file:
                file.write(manifest.dump(content | {"record": record}))
            self._on_commit(path.parent)

        self._world.first(rewrite)

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def check(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def _split(self, parts: Parts) -> tuple[Files, dict[str, Any]]:
        """This rank's files, and the manifest's description of all parts."""
        files: Files = {}
        contents = {}
        for part, mapping in parts.items():
            tensors: dict[str, Tensor] = {}
            values = {name: encode(value, tensors, name) for name, value in mapping.items()}
            described = {}
            for name, tensor in tensors.items():
                shards = self._world.size if is_sharded(tensor) else 0
                described[name] = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), shards]
                if shards or self._world.rank == 0:
                    files.setdefault(file_name(part, self._world.rank if shards else None), {})[name] = local(tensor)
            contents[part] = {"values": values, "tensors": described}
        return files, contents

    def _stage(self, files: Files) -> Files:
        previous, self._staging = self._staging, {}
        for file, tensors in files.items():
            for name, tensor in tensors.items():
                copy = previous.pop((file, name), None)
                if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                    copy = _host_buffer(tensor)
                self._staging[file, name] = copy.copy_(tensor, non_blocking=tensor.is_cuda)
        for device in {tensor.device for tensors in files.values() for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return {file: {name: self._staging[file, name] for name in tensors} for file, tensors in files.items()}

    def _write(self, step: int, files: Files, content: dict[str, Any], last: int, keep: set[int]) -> None:
        began, final = time.monotonic(), self.path(step)
        draft = final.with_name(f".{final.name}.partial")
        entries: dict[str, Any] = {}

        def write_own() -> dict[str, Any]:
            own = {}
            with writing(final):
                draft.mkdir(parents=True, exist_ok=True)
                for name, tensors in files.items():
                    with durable(draft / name) as file:
                        own[name] = write_tensors(file, tensors)
            return own

        def commit() -> None:
            with writing(final):
                with durable(draft / manifest.MANIFEST) as file:
                    file.write(manifest.dump(content | {"files": entries}))
                sync_folder(draft)
                draft.rename(final)
                sync_folder(self.folder)
            self._on_commit(final)
            for old in steps_in(self.folder)[:-last]:
                if old not in keep and old not in self._in_use():
                    self._prune(self.path(old))

        try:
            for own in self._world.each(write_own):
                entries |= own
            self._world.first(commit)
        except BaseException as error:
            if self._world.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
            self._error = error
        self.write_seconds = time.monotonic() - began

    @staticmethod
    def _prune(path: Path) -> None:
        """Delete a checkpoint, unless it holds anything that the store did not write."""
        with contextlib.suppress(OSError, TreadleError):
            ours = {*manifest.parse((path / manifest.MANIFEST).read_bytes(), path)["files"], manifest.MANIFEST}
            ours |= {f".{manifest.MANIFEST}.partial", ".DS_Store"}
            if not path.is_symlink() and all(file.name in ours for file in path.iterdir()):
                shutil.rmtree(path.rename(path.with_name(f".{path.name}.pruned")))
