"""Reading a run's JSON lines as columns. Torn lines and values of the wrong type are passed over."""

import contextlib
import glob
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from treadle.errors import InputError, brief

_NUMBERS_AT_ONCE = 30_000_000
_OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}


def _query(path: Path, sql: str, **parameters: Any) -> dict[str, Any]:
    try:
        with duckdb.connect(config=_OFFLINE) as connection:
            connection.execute("SET enable_progress_bar = false")
            # DuckDB would expand the `*` or `[1]` in a folder's name.
            return connection.execute(sql, {"file": glob.escape(str(path)), **parameters}).fetchnumpy()
    except duckdb.Error as error:
        raise InputError(f"Cannot read {path} ({brief(error)}). Leave that run out.") from None


def columns(path: Path, types: Mapping[str, str], select: str = "*", rest: str = "") -> list[np.ndarray]:
    """Run a query over some keys of each row. A missing number is NaN."""
    source = (
        "read_json($file, columns = $types, format = 'newline_delimited', records = true, "
        "ignore_errors = true, hive_partitioning = false)"
    )
    found = _query(path, f"SELECT {select} FROM {source} {rest}", types=dict(types))
    return [np.ma.filled(column, np.nan) for column in found.values()]


def series(path: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The name, steps and values of each key, over the rows that are not events."""
    sql = """SELECT key, count(*) AS rows FROM (SELECT unnest(json_keys(json)) AS key
        FROM read_ndjson_objects($file, ignore_errors = true, hive_partitioning = false)) GROUP BY key"""
    keys = _query(path, sql)
    names = sorted(key for key in keys["key"] if key.lower() not in ("", "step", "event", "stage"))
    width = max(1, _NUMBERS_AT_ONCE // max(keys["rows"], default=1))
    while names:
        # DuckDB's columns ignore case, so `f1` and `F1` go in separate passes.
        batch = list({name.lower(): name for name in names}.values())[:width]
        names = [name for name in names if name not in batch]
        types = {"event": "VARCHAR", **dict.fromkeys(["step", *batch], "DOUBLE")}
        steps, *values = columns(path, types, "* EXCLUDE (event)", "WHERE event IS NULL")
        yield from ((name, steps, column) for name, column in zip(batch, values, strict=True))


def events(path: Path) -> Iterator[dict[str, Any]]:
    """The rows that have an event and a step, without parsing the others."""
    with path.open("rb") as file:
        while block := file.read(1 << 16) + file.readline():
            for line in block.splitlines() if b'"event"' in block else ():
                if b'"event"' in line:
                    with contextlib.suppress(ValueError, KeyError, TypeError):
                        if (row := json.loads(line))["event"] and isinstance(row["step"], int):
                            yield row


def mentions(path: Path, key: str) -> bool:
    """Whether the first or the last rows have this key."""
    with path.open("rb") as file:
        opening = file.read(1 << 16)
        file.seek(max(0, path.stat().st_size - (1 << 16)))
        return f'"{key}"'.encode() in opening + file.read()
