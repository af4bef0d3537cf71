"""Decode once: arrays made from users' files, kept on disk and mapped into memory.

Sources are stored in shards. A shard's folder is named by its files' paths, and the file in it by their sizes
and times, so an edit costs one shard. A shard appears whole or not at all, and each has a lock, so that
processes share the work and a kill loses only the shards under way.
"""

import functools
import json
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import numpy as np
import xxhash

from treadle.data.digest import fingerprint
from treadle.data.indexing import cache_folder, stamp
from treadle.errors import InputError, listed
from treadle.files import replacing, writing
from treadle.processes import usable_cores

log = logging.getLogger(__name__)

_VERSION = 1
_SHARD_SOURCES = 256
_SHARD_BYTES = 1 << 25
_REMEDY = "Make room there, or set TREADLE_CACHE to another folder."


class Source(NamedTuple):
    """The files that one array is made from."""

    files: Sequence[Path]
    where: str = ""
    """What named them, such as "train.jsonl, line 3", to begin a message with."""

    def blame(self, problem: object) -> str:
        return f"{self.where}: {problem}" if self.where else str(problem)


Decode = Callable[[Source], Iterable[np.ndarray]]


class _Shard(NamedTuple):
    path: Path
    sources: list[Source]


def _shards(kind: str, sources: Sequence[Source]) -> Iterator[_Shard]:
    """Borders fall by the hash of a path, so that adding or removing a source moves few of them."""
    root, missing = cache_folder() / "decoded", []
    group: list[Source] = []
    names, versions, size = xxhash.xxh3_128(), xxhash.xxh3_128(), 0
    for number, source in enumerate(sources, 1):
        name = ascii([_VERSION, kind, *map(os.path.abspath, source.files)]).encode()
        for file in source.files:
            try:
                status = file.stat()
            except (OSError, ValueError) as error:
                missing.append(source.blame(f"Cannot read {file}: {getattr(error, 'strerror', error)}."))
                continue
            versions.update(repr([*stamp(status), status.st_ctime_ns]).encode())
            size += status.st_size
        names.update(name)
        group.append(source)
        if number == len(sources) or size > _SHARD_BYTES or not xxhash.xxh3_64_intdigest(name) % _SHARD_SOURCES:
            yield _Shard(root / names.hexdigest() / versions.hexdigest(), group)
            group, names, versions, size = [], xxhash.xxh3_128(), xxhash.xxh3_128(), 0
    if missing:
        raise InputError(f"{listed(missing, separator=chr(10))}\nMend the paths, or remove those entries.")


def _append(file: BinaryIO, blocks: Iterable[np.ndarray], abandoned: threading.Event) -> list[Any]:
    """Write one array, and return its offset, rows, type and the shape of a row."""
    file.write(bytes(-file.tell() % 64))
    offset, rows, forms = file.tell(), 0, set()
    for block in blocks:
        if abandoned.is_set():
            raise InterruptedError
        file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        rows += len(block)
        forms.add((block.dtype.str, block.shape[1:]))
    if len(forms) != 1:
        raise ValueError(f"decode must yield blocks of one type and row shape, and at least one, not {forms}.")
    return [offset, rows, *forms.pop()]


def _fill(shard: _Shard, decode: Decode, abandoned: threading.Event, patience: float) -> None:
    """Write the shard, unless it exists or another process holds its lock for longer than `patience`."""
    folder = shard.path.parent
    with writing(folder, _REMEDY):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(folder.with_suffix(".lock")).acquire(patience)
        except filelock.Timeout:
            return
    with lock:
        if shard.path.exists():
            return
        for stale in folder.iterdir():
            stale.unlink()
        entries, problems = [], []
        with replacing(shard.path, _REMEDY) as file:
            for source in shard.sources:
                try:
                    entries.append([*_append(file, decode(source), abandoned), fingerprint(*source.files)])
                except InputError as error:
                    problems.append(source.blame(error))
            if problems:
                raise InputError(listed(problems, separator="\n"))
            index = json.dumps(entries).encode()
            file.write(index + len(index).to_bytes(8, "little"))


@functools.lru_cache(128)  # Each mapping holds a file descriptor.
def _mapped(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.memmap(path, np.uint8, "r"))
    except FileNotFoundError:
        raise InputError(
            f"{path} left the cache while in use: it was deleted, or its files changed. Run the command again."
        ) from None


class Arrays:
    """One read-only array for each source. It is cheap to hand to worker processes."""

    lengths: np.ndarray
    """The rows of each array."""
    fingerprint: str
    """A hash of the contents of the sources' files, in their order."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._shards, digest = list(shards), xxhash.xxh3_128()
        forms: dict[tuple[str, tuple[int, ...]], int] = {}
        places = [np.empty((0, 4), np.int64)]
        for number, path in enumerate(shards):
            data = _mapped(path)
            entries = json.loads(data[-8 - int.from_bytes(data[-8:].tobytes(), "little") : -8].tobytes())
            part = []
            for offset, rows, dtype, shape, contents in entries:
                part.append((number, offset, rows, forms.setdefault((dtype, tuple(shape)), len(forms))))
                digest.update(contents.encode())
            places.append(np.array(part, np.int64))
        self._places, self._forms = np.concatenate(places), list(forms)
        self.lengths, self.fingerprint = self._places[:, 2].copy(), digest.hexdigest()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> np.ndarray:
        shard, offset, rows, form = self._places[index].tolist()
        dtype, shape = self._forms[form]
        return np.ndarray((rows, *shape), dtype, _mapped(self._shards[shard]).data, offset)


def made_once(name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder in the cache, which `make` writes at the path that it is given unless it is there."""
    path = cache_folder() / name
    if not path.exists():
        with writing(path, _REMEDY):
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{path}.lock"):
                if not path.exists():
                    shutil.rmtree(drafts := Path(f"{path}.draft"), ignore_errors=True)
                    drafts.mkdir()
                    make(drafts / path.name)
                    (drafts / path.name).rename(path)
                    drafts.rmdir()
    return path


def cached(kind: str, sources: Sequence[Source], decode: Decode) -> Arrays:
    """What `decode` yields for each source, joined along the first axis.

    `kind` names the decoding, with every option that changes its result. `decode` runs on several threads,
    and an `InputError` from it gets the source's `where` put before it.
    """
    shards = list(_shards(kind, sources))
    if absent := [shard for shard in shards if not shard.path.exists()]:
        if (files := sum(len(source.files) for shard in absent for source in shard.sources)) > 100:
            log.info("Decoding %s files into %s.", f"{files:,}", cache_folder())
        abandoned, threads = threading.Event(), ThreadPoolExecutor(min(16, usable_cores()), "treadle-decode")
        try:
            patience = 0.0  # First take the shards that no other process is writing.
            while absent:
                list(
                    threads.map(functools.partial(_fill, decode=decode, abandoned=abandoned, patience=patience), absent)
                )
                absent, patience = [shard for shard in absent if not shard.path.exists()], 1.0
        finally:
            abandoned.set()
            threads.shutdown(cancel_futures=True)
    return Arrays([shard.path for shard in shards])
