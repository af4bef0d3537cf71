"""A DuckDB connection that stays on this machine, and the quoting that keeps users' text out of SQL."""

import glob
from pathlib import Path

import duckdb


def connect() -> duckdb.DuckDBPyConnection:
    """An in-memory database that loads no extension, spills no file and ignores the local time zone."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": "",
        }
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def literal(text: str) -> str:
    """`text` as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def only_file(path: Path) -> str:
    """A file argument that means this one local file: DuckDB would expand `*`, `[1]`, `~` and URLs."""
    return glob.escape(str(path.absolute()))
