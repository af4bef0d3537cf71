"""A folder behind an fsspec URL. No call hangs on a silent server, and no error shows a credential."""

import contextlib
import io
import logging
import re
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from treadle.checkpoint.address import Address
from treadle.errors import InputError
from treadle.files import replacing

log = logging.getLogger(__name__)

T = TypeVar("T")
Content = Mapping[str, Path | bytes]

PATIENCE = 20.0
"""Seconds of silence after which a server counts as unreachable."""
_SLOWEST = 20e3
"""Bytes a second below which a transfer counts as stuck, even though the server answers."""


class RemoteError(Exception):
    """A request failed. The message is safe to show."""


class MissingError(RemoteError):
    """The server answered that there is no such file."""


class SilenceError(RemoteError):
    """The server did not answer in time."""


def remote_at(address: Address) -> "Remote":
    return {"file": _Disk, "hf": _Hub}.get(address.protocol, Remote)(address)


def _size(source: Path | bytes) -> int:
    return len(source) if isinstance(source, bytes) else source.stat().st_size


class Remote:
    """Names are relative to the folder, with forward slashes. Nothing is contacted before the first call.

    A `size` is the bytes to expect at most, and only bounds the wait.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        self._connection: tuple[Any, str] | None = None
        self._closed = False

    def close(self) -> None:
        """Refuse further requests: once the run folder's lock is gone, another writer may be at work."""
        self._closed = True

    def names(self, folder: str = "") -> list[str]:
        """What a folder holds; nothing if it does not exist."""

        def listing() -> list[str]:
            self._fs.invalidate_cache()
            paths = (path.rstrip("/") for path in self._fs.ls(self._path(folder), detail=False))
            # A bucket lists a folder's marker object as the folder itself.
            return [path.rpartition("/")[2] for path in paths if path != self._path(folder)]

        try:
            return self._call(listing)
        except MissingError:
            return []

    def read(self, name: str, size: int = 1 << 20) -> bytes:
        return self._call(lambda: self._fs.cat_file(self._path(name)), size)

    def fetch(self, name: str, target: Path, size: int) -> None:
        self._call(lambda: self._fs.get_file(self._path(name), str(target)), size)

    def write(self, files: Content) -> None:
        """No file appears before those that precede it are whole."""
        for name, source in files.items():
            self._call(partial(self._put, name, source), _size(source))

    def delete(self, folder: str, names: Sequence[str]) -> None:
        """Delete files in order, and then their folder if that leaves it empty."""
        for name in names:
            with contextlib.suppress(MissingError):
                self._call(partial(self._remove, f"{folder}/{name}"))
        if not self._address.is_bucket and not self.names(folder):
            with contextlib.suppress(RemoteError):
                self._call(lambda: self._fs.rmdir(self._path(folder)))

    def _connect(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        # A cached instance may hold old credentials and old listings.
        return url_to_fs(self._address.location, skip_instance_cache=True, **self._address.options)

    def _connected(self) -> tuple[Any, str]:
        self._connection = self._connection or self._connect()
        return self._connection

    @property
    def _fs(self) -> Any:
        return self._connected()[0]

    def _path(self, name: str) -> str:
        return f"{self._connected()[1].rstrip('/')}/{name}".rstrip("/")

    def _put(self, name: str, source: Path | bytes) -> None:
        path = self._path(name)
        if not self._address.is_bucket:  # There, this would create a bucket whose name is a typo.
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(source, bytes):
            self._fs.pipe_file(path, source)
        else:
            self._fs.put_file(str(source), path)

    def _remove(self, name: str) -> None:
        self._fs.rm_file(self._path(name))

    def _call(self, request: Callable[[], T], size: int = 0) -> T:
        """Run `request` on a thread that can be abandoned, since clients' own timeouts add up to minutes."""
        if self._closed:
            raise RemoteError("the mirror is closed")
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(request())
            except Exception as error:
                kind = MissingError if isinstance(error, FileNotFoundError) else RemoteError
                future.set_exception(kind(self._address.describe(error)))

        deadline = time.monotonic() + size / _SLOWEST
        threading.Thread(target=run, name="treadle-remote", daemon=True).start()
        while not wait([future], PATIENCE).done:
            if time.monotonic() > deadline:
                raise SilenceError(f"no answer in {PATIENCE:g} seconds")
            # Few clients report progress, so a long transfer counts as alive while the server answers.
            self.names()
        return future.result()


class _Disk(Remote):
    def _put(self, name: str, source: Path | bytes) -> None:
        path = Path(self._path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        data = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        with data, replacing(path) as file:
            shutil.copyfileobj(data, file, 1 << 20)


class _Hub(Remote):
    """The Hub rations commits, so the files of one call to a repository go in one commit."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        match = re.fullmatch(r"hf://(?:(dataset|bucket|space)s/)?([^/@]+/[^/@]+).*", address.location)
        if not match or match[1] == "space":
            raise InputError(
                f"mirror: {address} is not a model repository, a dataset or a bucket. Write "
                "hf://OWNER/NAME, hf://datasets/OWNER/NAME or hf://buckets/OWNER/NAME."
            )
        self._kind, self._name = match[1] or "model", match[2]

    def write(self, files: Content) -> None:
        from huggingface_hub import CommitOperationAdd

        if self._kind == "bucket":
            return super().write(files)
        changes = {name: partial(CommitOperationAdd, path_or_fileobj=data) for name, data in files.items()}
        self._call(partial(self._commit, "Write", changes), sum(map(_size, files.values())) + (1 << 20))

    def delete(self, folder: str, names: Sequence[str]) -> None:
        from huggingface_hub import CommitOperationDelete

        if self._kind == "bucket":
            return super().delete(folder, names)
        changes = {f"{folder}/{name}": CommitOperationDelete for name in names}
        self._call(partial(self._commit, "Delete", changes))

    @cached_property
    def _api(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(endpoint=self._address.options.get("endpoint"), token=self._address.options.get("token"))

    def _connect(self) -> tuple[Any, str]:
        # Before any listing: without the right token, a private repository would pass for an empty mirror.
        if self._kind == "bucket":
            self._api.create_bucket(self._name, private=True, exist_ok=True)
            private = self._api.bucket_info(self._name).private
        else:
            self._api.create_repo(self._name, repo_type=self._kind, private=True, exist_ok=True)
            private = self._api.repo_info(self._name, repo_type=self._kind).private
        if not private:
            log.warning("The mirror %s is public: anyone can read this run's checkpoints.", self._address)
        return super()._connect()

    def _commit(self, verb: str, changes: Mapping[str, Callable[[str], Any]]) -> None:
        root = self._fs.resolve_path(self._path(""))
        self._api.create_commit(
            self._name,
            [change(f"{root.path_in_repo}/{name}".lstrip("/")) for name, change in changes.items()],
            repo_type=self._kind,
            revision=root.revision,
            commit_message=f"{verb} {list(changes)[-1]}",
        )
        self._fs.invalidate_cache()
