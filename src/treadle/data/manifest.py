"""A dataset over JSONL or Parquet files of any size."""

import codecs
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from treadle.data.indexing import indexed, stamp
from treadle.data.order import Ids, Order, Source
from treadle.data.splits import in_groups
from treadle.errors import InputError

_TABLES = (".jsonl", ".ndjson", ".json", ".parquet")
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        found = sorted(p for p in path.iterdir() if p.suffix.lower() in (".jsonl", ".parquet") and p.name[0] != ".")
        yield from found
    elif not path.is_file():
        raise InputError(f"The manifest {path} does not exist. Check the path.")
    elif path.suffix.lower() in _TABLES:
        yield path
    else:
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise InputError(f"{path} is not named .jsonl or .parquet, and is no UTF-8 list of such files.") from None
        for number, line in enumerate(lines, 1):
            if (name := line.strip().strip('"')) and not name.startswith("#"):
                listed = path.parent / os.path.expanduser(name)  # noqa: PTH111 - leaves an unknown ~name alone
                if listed.suffix.lower() not in _TABLES or not listed.is_file():
                    raise InputError(
                        f"{path}, line {number}: '{name[:200]}' is not a .jsonl or .parquet file in {path.parent}. "
                        "List one file on each line or, if these lines are the rows, name the file .jsonl."
                    )
                yield listed


def _with_bytes(value: Any, path: Sequence[str | None]) -> Any:
    if value is None:
        return None
    if not path:
        return value.encode().decode("unicode_escape").encode("latin-1")
    if path[0] is None:
        return [_with_bytes(item, path[1:]) for item in value]
    return value | {path[0]: _with_bytes(value[path[0]], path[1:])}


class Manifest(Source):
    """The rows of JSONL or Parquet files, as dicts or as what `transform` makes of them.

    `paths` are files, folders of them, or text files that list one on each line. `length` names the key that
    holds each example's length. With `splits=K`, an epoch goes through the files in K groups, in a random
    order and shuffled within each, so only one group's pages are in use at a time.
    """

    def __init__(
        self,
        paths: Paths,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        length: str | None = None,
        splits: int = 1,
    ) -> None:
        named = [paths] if isinstance(paths, (str, os.PathLike)) else paths
        self.files = [file for path in named for file in _files(Path(path).expanduser().absolute())]
        self._transform, self._splits, self._has_lengths = transform, splits, length is not None
        self._folder = indexed(self.files, length)
        index = json.loads((self._folder / "index.json").read_bytes())
        self._parts = index["parts"]
        self._firsts = np.cumsum([0, *(part["rows"] for part in self._parts)])
        if not len(self):
            raise InputError(f"The manifest {', '.join(map(str, named))} has no rows. Check the path.")
        if not 1 <= splits <= len(self.files):
            raise InputError(f"splits={splits} needs from 1 to as many groups as there are files, {len(self.files)}.")
        self.fingerprint = f"{index['fingerprint']}, {splits} splits"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_starts"}

    def _mapped(self, name: str) -> Ids:
        return np.asarray(np.memmap(self._folder / name, np.int64, "r"))

    @functools.cached_property
    def _starts(self) -> Ids:
        return self._mapped("starts")

    @property
    def lengths(self) -> Ids | None:
        return self._mapped("lengths") if self._has_lengths else None

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = int(self._firsts.searchsorted(index, "right")) - 1
        part = self._parts[number]
        # Read, not mapped: random rows of a mapped file would soon make all of it this process's memory.
        with (self._folder / part["copy"] if part["copy"] else self.files[number]).open("rb", buffering=2048) as file:
            if not part["copy"] and stamp(os.fstat(file.fileno())) != part["stamp"]:
                raise InputError(f"{self.files[number]} changed while it was in use. Restore it, or start a new run.")
            file.seek(self._starts[index])
            row = functools.reduce(_with_bytes, part["blobs"], from_json(file.readline()))
        return row if self._transform is None else self._transform(row)

    def rows(self) -> Iterator[tuple[Path, int, dict[str, Any]]]:
        """Each row with its file and its line there, in order and without `transform`."""
        for path, part in zip(self.files, self._parts, strict=True):
            with (self._folder / part["copy"] if part["copy"] else path).open("rb") as file:
                for number, line in enumerate(file, 1):
                    if text := line.removeprefix(codecs.BOM_UTF8).strip():
                        yield path, number, functools.reduce(_with_bytes, part["blobs"], from_json(text))

    def order(self, seed: int, batch_size: int | None) -> Order:
        return in_groups(self._firsts[np.arange(self._splits + 1) * len(self.files) // self._splits], seed)
