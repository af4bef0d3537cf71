"""A run folder, held by one writer."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import yaml

from treadle.checkpoint.reading import Checkpoint, newest
from treadle.checkpoint.store import Store
from treadle.config.schema import Settings
from treadle.config.trajectory import as_json
from treadle.errors import InputError
from treadle.files import replacing
from treadle.layout import ABOUT_WEIGHTS, CONFIG, ENVIRONMENT, METRICS, WEIGHTS
from treadle.parallel.ranks import shares_script
from treadle.world import World

_HEADER = b"# The resolved settings of this Treadle run.\n"


def new_folder(name: str) -> str:
    stem = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for path in itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2))):
        try:
            Path(path).mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"Cannot make the run folder {path}: {error.strerror}. Set run_dir.") from None
    return path


class RunFolder:
    """Every rank makes each call. Rank 0 holds the lock and the mirror."""

    def __init__(self, path: Path, mirror: str | None, world: World) -> None:
        self.path, self._world, self._url = path.expanduser().absolute(), world, mirror
        self.mirror: Any = None
        self.store = Store(
            self.path / "checkpoints",
            world,
            on_commit=lambda checkpoint: self.mirror and self.mirror.push(checkpoint),
            in_use=lambda: self.mirror.in_use() if self.mirror else (),
        )
        self._lock = filelock.FileLock(self.path / ".lock")
        self._created = False

    def _acquire(self) -> None:
        if self._url:
            from treadle.checkpoint.mirror import Mirror

            self.mirror = Mirror(self._url, self.path)
        try:
            self._created = not self.path.exists() or not any(self.path.iterdir())
            self.path.mkdir(parents=True, exist_ok=True)
            # The loader workers of a killed run hold its lock for a moment. And ranks that share a script
            # all reach its single-device runs, where they take turns.
            self._lock.acquire(timeout=-1 if shares_script() and self._world.size == 1 else 1.5)
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {self.path} and holds its lock. Wait for it, stop it, or "
                "choose another run_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as run_dir: {error.strerror}. Choose another.") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator["RunFolder"]:
        try:
            self._world.first(self._acquire)
            if not all(self._world.gather(self.path.is_dir())):
                raise InputError(f"Not every rank can see {self.path}. Put run_dir on a shared file system.")
            yield self
        finally:
            unused = self._lock.is_locked and self._created and [p.name for p in self.path.iterdir()] == [".lock"]
            self._lock.release()
            if unused:  # Bad input leaves nothing behind.
                with contextlib.suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.path.rmdir()

    def newest(self) -> Checkpoint | None:
        return newest(self.store.folder, self._world)

    def starting_point(self) -> Checkpoint | None:
        """The checkpoint to resume from, here or in the mirror; None if starting afresh destroys nothing."""
        self._world.first(lambda: self.mirror and self.mirror.restore() and None)
        checkpoint = self.newest()
        if checkpoint is None:
            self._world.first(self._check_vacant)
        return checkpoint

    def _check_vacant(self) -> None:
        config = self.path / CONFIG
        ours = config.is_file() and config.read_bytes().startswith(_HEADER)
        for name in (WEIGHTS,) if ours else (WEIGHTS, ABOUT_WEIGHTS, CONFIG, METRICS, ENVIRONMENT):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} has a {name} but no checkpoint to resume from, and a new run would overwrite "
                    "it. Choose another run_dir, or move that file away."
                )

    def write_config(self, settings: Settings) -> None:
        text = yaml.safe_dump(as_json(settings), sort_keys=False, allow_unicode=True, encoding="utf-8")
        with replacing(self.path / CONFIG) as file:
            file.write(_HEADER + text)

    def write_json(self, name: str, content: Any) -> None:
        with replacing(self.path / name) as file:
            file.write(json.dumps(content).encode())
