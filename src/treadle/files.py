"""Files that appear whole or not at all."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from treadle.errors import CheckpointError

_REMEDY = "Earlier checkpoints are intact. Make room on that disk or mend it, and run the same command again."


def sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def writing(path: Path, remedy: str = _REMEDY) -> Iterator[None]:
    """Turn a failure to write `path` into an error that names the cause and the remedy."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, remedy: str = _REMEDY) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    draft = path.with_name(f".{path.name}.partial")
    with writing(path, remedy):
        try:
            with durable(draft) as file:
                yield file
            draft.replace(path)
            sync_folder(path.parent)
        finally:
            draft.unlink(missing_ok=True)
