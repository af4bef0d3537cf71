"""Copying checkpoints between a run folder and its replica, in an order that a kill cannot spoil."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import xxhash

from treadle.checkpoint import manifest
from treadle.checkpoint.manifest import MANIFEST, folder_name
from treadle.checkpoint.remote import MissingError, Remote
from treadle.checkpoint.store import set_aside
from treadle.errors import CheckpointError, TreadleError
from treadle.files import durable, replacing, sync_folder
from treadle.layout import ABOUT_WEIGHTS, CONFIG, ENVIRONMENT, METRICS, WEIGHTS

log = logging.getLogger(__name__)

Manifest = dict[str, Any]
OTHER_JOB = "holds a run of another job, so nothing is copied either way. Give each run its own mirror."
_SIDE_FILES = (CONFIG, ENVIRONMENT, METRICS)
_RESULTS = (WEIGHTS, ABOUT_WEIGHTS)
_LAST = 2
"""The newest checkpoints that a replica keeps: one to resume from, and one in case that is damaged."""


class OccupiedError(Exception):
    """Writing would destroy work that is not this run's. The message continues "The mirror ..."."""


def folder_of(step: int) -> str:
    return f"checkpoints/{folder_name(step)}"


def job_of(content: Manifest) -> str | None:
    return content["record"].get("job")


def _steps_needed(content: Manifest) -> list[int]:
    """A checkpoint's step, after the earlier ones that the end of its run will read."""
    return sorted({content["step"], *(k for k in content["record"].get("keep", ()) if k < content["step"])})


class Replica:
    """For one thread at a time. A call that raised `RemoteError` can simply be made again."""

    def __init__(self, remote: Remote, run_dir: Path, name: str) -> None:
        self._remote, self._run_dir, self._name = remote, run_dir, name
        self._manifests: dict[int, Manifest] = {}
        self._damaged: set[int] = set()
        self._uploaded: set[int] = set()
        self._side_hashes: dict[str, int] = {}

    def steps(self) -> list[int]:
        """The steps that have a folder there, whole or not, oldest first."""
        steps = map(manifest.step_of, self._remote.names("checkpoints"))
        return sorted(step for step in steps if step is not None)

    def theirs(self, step: int) -> Manifest | None:
        """The manifest there; None after an unfinished upload. Raises `CheckpointError` for damage."""
        if step not in self._manifests:
            name = f"{folder_of(step)}/{MANIFEST}"
            try:
                self._manifests[step] = manifest.parse(self._remote.read(name), f"{self._name}/{name}")
            except MissingError:
                return None
        return self._manifests[step]

    def ours(self, step: int) -> Manifest | None:
        """The manifest here, if it is readable."""
        path = self._run_dir / folder_of(step) / MANIFEST
        with contextlib.suppress(OSError):
            return manifest.parse(path.read_bytes(), path)
        return None

    def download(self, content: Manifest) -> str | None:
        """Fetch a checkpoint and all that a resume from it needs, or else return how it is damaged."""
        *earlier, step = _steps_needed(content)
        drafts = {k: self._run_dir / "checkpoints" / f".{folder_name(k)}.partial" for k in (*earlier, step)}
        try:
            if fault := self._fetch(step, drafts[step]):
                return fault
            for kept in earlier:
                if not self.is_whole_here(kept) and (fault := self._fetch(kept, drafts[kept])):
                    log.warning("The run keeps step %d, but its copy in %s is lost: %s.", kept, self._name, fault)
            self._fetch_side_files(content["record"].get("log_bytes", 0))
            # Oldest first: once the newest is here, the next start has no reason to fetch anything.
            for draft, final in ((d, self._run_dir / folder_of(k)) for k, d in drafts.items() if d.exists()):
                if final.exists():
                    set_aside(final)
                draft.rename(final)
                sync_folder(final.parent)
        finally:
            for draft in drafts.values():
                shutil.rmtree(draft, ignore_errors=True)
        return None

    def is_whole_here(self, step: int) -> bool:
        if (content := self.ours(step)) is None:
            return False
        try:
            for name, entry in content["files"].items():
                manifest.check_file(self._run_dir / folder_of(step) / name, entry)
        except OSError:
            return False
        return True

    def upload(self, step: int, files: Collection[Path], hold: Callable[[Collection[int]], None]) -> bool:
        """Bring the replica up to `step`, with `files`, and prune it. True if a checkpoint's tensors moved.

        `hold` is told which local steps will be read. Raises `OccupiedError` before it changes anything.
        """
        if (content := self.ours(step)) is None:
            raise CheckpointError(f"the manifest of the local {folder_name(step)} cannot be read")
        needed = _steps_needed(content)
        hold(needed)
        steps = self.steps()
        there = self._survey(steps, content)
        moved = False
        for each in needed:
            ours, theirs, folder = self.ours(each), there.get(each), folder_of(each)
            if ours is None or (each < step and ours != theirs and not self.is_whole_here(each)):
                continue
            batch: dict[str, Path | bytes] = {}
            if theirs is None or theirs["files"] != ours["files"]:
                if each in steps and MANIFEST in self._remote.names(folder):
                    self._manifests.pop(each, None)
                    self._remote.delete(folder, [MANIFEST])
                batch |= {f"{folder}/{name}": self._run_dir / folder / name for name in ours["files"]}
                moved = True
            side_files = self._changed_side_files()
            batch |= side_files
            if each == step:
                batch |= {path.name: path for path in files}
            if ours != theirs:
                batch[f"{folder}/{MANIFEST}"] = manifest.dump(ours)
                self._uploaded.add(each)
            if batch:
                self._remote.write(batch)
            self._side_hashes |= {name: xxhash.xxh3_64_intdigest(data) for name, data in side_files.items()}
            self._manifests[each] = there[each] = ours
            self._damaged.discard(each)
        stay = {*needed, *sorted(k for k in there if k <= step)[-_LAST:]}
        for old in steps:
            rolled_back = old in self._uploaded and self.ours(old) is None
            if old not in stay and (old < step or rolled_back):
                self._prune(old, content)
        return moved

    def unsent_results(self, step: int) -> list[Path]:
        """The final files of a run that ended at `step`, unless they are known to be there."""
        results = [path for name in _RESULTS if (path := self._run_dir / name).is_file()]
        # Older files are from an earlier end, past which the run was extended.
        saved = min(path.stat().st_mtime for path in (self._run_dir / folder_of(step)).iterdir())
        results = [path for path in results if path.stat().st_mtime >= saved]
        there = self._remote.names() if results and self._intact(step) == self.ours(step) else ()
        return [path for path in results if path.name not in there]

    def _intact(self, step: int) -> Manifest | None:
        with contextlib.suppress(CheckpointError):
            return None if step in self._damaged else self.theirs(step)
        return None

    def _survey(self, steps: list[int], content: Manifest) -> dict[int, Manifest]:
        """The checkpoints there that are whole as far as we know, provided that `content` may join them."""
        try:
            there = {step: theirs for step in steps if (theirs := self._intact(step))}
        except TreadleError as error:
            raise OccupiedError(f"is left as it is: {error}") from None
        if any(job_of(self._manifests[k]) != job_of(content) for k in steps if k in self._manifests):
            raise OccupiedError(OTHER_JOB)
        for step in sorted(there.keys() - self._uploaded, reverse=True):
            if step > content["step"] or (step == content["step"] and there[step]["files"] != content["files"]):
                advice = " To go on from there, run the same command again." if step > content["step"] else ""
                raise OccupiedError(f"already holds this job at step {step}, and is left alone until passed.{advice}")
        return there

    def _prune(self, step: int, newest: Manifest) -> None:
        """Delete a checkpoint or an unfinished upload, unless it holds a file that is not Treadle's."""
        written = {*self._manifests.get(step, newest)["files"], MANIFEST}
        written |= {f".{name}.partial" for name in written}
        names = self._remote.names(folder_of(step))
        if names and written.issuperset(names):
            # The manifest goes last, so that an interrupted deletion can be finished.
            self._remote.delete(folder_of(step), sorted(names, key=MANIFEST.__eq__))
            self._manifests.pop(step, None)

    def _changed_side_files(self) -> dict[str, bytes]:
        found = {name: path.read_bytes() for name in _SIDE_FILES if (path := self._run_dir / name).is_file()}
        if METRICS in found:  # A line may be half written.
            found[METRICS] = found[METRICS][: found[METRICS].rfind(b"\n") + 1]
        return {k: data for k, data in found.items() if xxhash.xxh3_64_intdigest(data) != self._side_hashes.get(k)}

    def _fetch(self, step: int, draft: Path) -> str | None:
        """Fill `draft`, or else return how the checkpoint is damaged."""
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            if (content := self.theirs(step)) is None:
                raise CheckpointError(f"{MANIFEST} is missing")
            for name, entry in content["files"].items():
                with contextlib.suppress(MissingError):
                    self._remote.fetch(f"{folder_of(step)}/{name}", draft / name, entry["bytes"])
                manifest.check_file(draft / name, entry)
                with (draft / name).open("r+b") as file:
                    os.fsync(file.fileno())
        except CheckpointError as error:
            self._damaged.add(step)
            shutil.rmtree(draft)
            return str(error)
        with durable(draft / MANIFEST) as file:
            file.write(manifest.dump(content))
        sync_folder(draft)
        return None

    def _fetch_side_files(self, log_bytes: int) -> None:
        for name in _SIDE_FILES:
            with contextlib.suppress(MissingError):
                data = self._remote.read(name, size=1 << 28)
                with replacing(self._run_dir / name) as file:
                    file.write(data)
                self._side_hashes[name] = xxhash.xxh3_64_intdigest(data)
        path = self._run_dir / METRICS
        if log_bytes > (path.stat().st_size if path.exists() else 0):
            log.warning("%s in %s is incomplete, so the log will have a gap.", METRICS, self._name)
