"""The index of a manifest: where each row starts and how long its example is. Built once, then mapped."""

import array
import codecs
import contextlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import xxhash
from pydantic_core import from_json

from treadle.data.digest import fingerprint
from treadle.errors import InputError, suggest
from treadle.files import durable, writing

MAX_LINE = 1 << 28
_VERSION = 1


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle")
    return Path(os.environ.get("TREADLE_CACHE") or default)


def stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _blobs(kind: Any, path: list[str | None]) -> list[list[str | None]]:
    """The paths to binary values in a DuckDB type; None stands for each item of a list."""
    if kind.id == "struct":
        return [found for name, child in kind.children for found in _blobs(child, [*path, name])]
    if kind.id == "list":
        return _blobs(kind.children[0][1], [*path, None])
    return [path] if kind.id == "blob" else []


def _parquet_to_lines(source: Path, target: Path) -> list[list[str | None]]:
    """Parquet is compressed by blocks, so single rows can only be read quickly from a copy."""
    import glob

    import duckdb

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False, "memory_limit": "1GB"}) as database:
            database.execute("SET enable_progress_bar = false")
            table = database.read_parquet(glob.escape(str(source)), hive_partitioning=False)
            table.create_view("manifest")
            database.execute("COPY manifest TO ? (FORMAT json)", [str(target)])
            return [
                found for name, kind in zip(table.columns, table.types, strict=True) for found in _blobs(kind, [name])
            ]
    except duckdb.Error as error:
        raise InputError(f"Cannot read {source} as Parquet: {str(error).splitlines()[0]}") from None


def _length(row: dict[str, Any], key: str, where: str) -> int:
    if key not in row:
        raise InputError(f"{where}, has no '{key}'.{suggest(key, row)} Add it, or name another key as the length.")
    with contextlib.suppress(TypeError, ValueError):
        if (value := float(row[key])).is_integer() and 0 <= value < 2**53:
            return int(value)
    raise InputError(f"{where}: '{key}' is {row[key]!r}, but a length is a whole number, 0 or more.")


def _scan(lines: Path, name: Path, key: str | None, starts_file: BinaryIO, lengths_file: BinaryIO) -> int:
    """Check each row, append its start and length to the index, and return the number of rows."""
    starts, lengths, rows = array.array("q"), array.array("q"), 0

    def flush() -> None:
        for values, file in ((starts, starts_file), (lengths, lengths_file)):
            values.tofile(file)
            del values[:]

    with lines.open("rb") as file:
        place = file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
            start, place = place, place + len(line)
            if line.isspace():
                continue
            try:
                row = from_json(line)
            except ValueError as error:
                cause = "it is over 256 MiB" if len(line) == MAX_LINE else str(error).replace("line 1 ", "")
                row = None
            if not isinstance(row, dict):
                cause = cause if row is None and line.strip() != b"null" else "it holds another kind of value"
                raise InputError(
                    f"{name}, line {number}, is not a JSON object: {cause}. Write one on each line, in UTF-8."
                )
            starts.append(start)
            if key is not None:
                value = row.get(key)
                lengths.append(
                    value if type(value) is int and 0 <= value < 2**53 else _length(row, key, f"{name}, line {number}")
                )
            rows += 1
            if not rows & 0xFFFF:
                flush()
    flush()
    return rows


def _build(files: Sequence[Path], length: str | None, draft: Path) -> None:
    parts = []
    with durable(draft / "starts") as starts, durable(draft / "lengths") as lengths:
        for number, path in enumerate(files):
            copy = f"{number}.jsonl" if path.suffix.lower() == ".parquet" else None
            blobs = _parquet_to_lines(path, draft / copy) if copy else []
            rows = _scan(draft / copy if copy else path, path, length, starts, lengths)
            parts.append({"copy": copy, "blobs": blobs, "rows": rows, "stamp": stamp(path.stat())})
    with durable(draft / "index.json") as file:
        file.write(json.dumps({"parts": parts, "fingerprint": fingerprint(*files)}).encode())


def indexed(files: Sequence[Path], length: str | None) -> Path:
    """The folder of the index. One process builds it while the others wait, and a kill leaves no half of one."""
    home = cache_folder() / "manifests" / xxhash.xxh3_128_hexdigest(ascii([_VERSION, files, length]).encode())
    versions = [[*stamp(status), status.st_ctime_ns] for status in map(Path.stat, files)]
    folder = home / xxhash.xxh3_128_hexdigest(repr(versions).encode())
    if folder.is_dir():
        return folder
    with writing(home, "Make room there, or set TREADLE_CACHE to another folder."):
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home.with_suffix(".lock")):
            if not folder.is_dir():
                for stale in home.iterdir():
                    shutil.rmtree(stale, ignore_errors=True)
                (draft := home / "draft").mkdir()
                _build(files, length, draft)
                draft.rename(folder)
    return folder
