"""A copy of the run elsewhere: resuming from it, and keeping it up to date without ever stopping training."""

import logging
import threading
import time
from collections.abc import Collection
from pathlib import Path

from treadle.checkpoint import manifest
from treadle.checkpoint.address import Address
from treadle.checkpoint.reading import steps_in
from treadle.checkpoint.remote import PATIENCE, RemoteError, SilenceError, remote_at
from treadle.checkpoint.replica import OTHER_JOB, OccupiedError, Replica, job_of
from treadle.errors import CheckpointError, InputError
from treadle.files import writing

log = logging.getLogger(__name__)

BACKOFF = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0)
"""Seconds before each retry. The last one repeats."""
_TRIES = 3
"""Failures in a row after which nobody is kept waiting any longer."""
_REMINDER = 600.0
"""Seconds before a lasting fault is reported again."""
_RETRYING = "Training and local checkpoints go on, and so do the retries."


class Mirror:
    """`url` is a remote run folder, laid out like `run_dir`. For rank 0, while it holds the folder's lock."""

    def __init__(self, url: str, run_dir: Path) -> None:
        self._address = Address(url)
        if self._address.location == str(run_dir.resolve()):
            raise InputError(f"mirror: {self._address} is the run folder itself. Give a place on another disk.")
        self._run_dir = run_dir
        self._remote = remote_at(self._address)
        self._replica = Replica(self._remote, run_dir, str(self._address))
        self.seconds = 0.0
        """How long the last checkpoint took to upload."""

        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._step: int | None = None
        self._files: list[Path] = []
        self._catching_up = False
        self._reading: Collection[int] = ()
        # Requests are numbered, so that one that arrives during an upload is not taken as served by it.
        self._asked = self._served = self._owed = 0
        self._closing = self._closed = False
        self._fault: str | None = None
        self._told = 0.0

    def restore(self) -> None:
        """Fetch the mirror's newest whole checkpoint if it is past the local ones, or else start to catch up.

        Raises `CheckpointError` only if the mirror has checkpoints and neither side can give a whole one.
        """
        faults: dict[int, str] = {}
        seen: list[int] = []
        deadline = time.monotonic() + PATIENCE
        for attempt in range(1, _TRIES + 1):
            try:
                seen = self._replica.steps()
                with writing(self._run_dir):
                    step = self._fetch_newest(seen, faults)
                break
            except RemoteError as error:
                late = not seen and time.monotonic() > deadline
                if late or attempt == _TRIES or isinstance(error, SilenceError):
                    step = self._without_mirror(error, bool(seen))
                    break
                time.sleep(BACKOFF[attempt - 1])
        lines = [f"{self._address}/checkpoints/{manifest.folder_name(k)}: {why}" for k, why in faults.items()]
        if step is None and faults:
            raise CheckpointError(
                "No checkpoint in the mirror is readable:\n  " + "\n  ".join(lines) + "\n"
                "Restore one from a copy or, to start afresh, choose another mirror."
            )
        for line in lines:
            log.warning("Passing over the damaged checkpoint %s.", line)
        if step is not None:
            self._catching_up = True
            self._request(step)

    def push(self, checkpoint: Path) -> None:
        """Copy a committed checkpoint, in place of any whose upload has not begun. Returns at once."""
        self._request(manifest.step_of(checkpoint.name))

    def push_file(self, path: Path) -> None:
        """Copy a file at the top of the run folder, along with the newest checkpoint. Returns at once."""
        with self._changed:
            self._files.append(path)
            self._request(max(steps_in(self._run_dir / "checkpoints"), default=None))

    def in_use(self) -> Collection[int]:
        """The local steps that are being read."""
        return self._reading

    def close(self, timeout: float | None = None) -> bool:
        """Wait for uploads, for `timeout` seconds or a few failures at most. False if any are left."""
        with self._changed:
            if self._closing or self._step is None:
                return self._served >= self._owed
            self._closing, self._owed = True, self._asked
            self._request(self._step)  # The log may have grown since the last checkpoint.
            try:
                self._changed.wait_for(lambda: self._closed, timeout)
            finally:
                self._closed = True
                self._remote.close()
                self._changed.notify_all()
                if self._served < self._owed:
                    log.warning(
                        "The mirror %s is behind: it %s The run up to step %d is safe in %s.",
                        self._address,
                        self._fault or "was still being written when time ran out.",
                        self._step,
                        self._run_dir,
                    )
            return self._served >= self._owed

    def _fetch_newest(self, remote: list[int], faults: dict[int, str]) -> int | None:
        """The newest step that is whole here, fetched if need be. `faults` gets those passed over."""
        local = steps_in(self._run_dir / "checkpoints")
        own = next(filter(None, map(self._replica.ours, reversed(local))), None)
        for step in sorted({*remote, *local}, reverse=True):
            if self._replica.is_whole_here(step):
                return step
            try:
                content = self._replica.theirs(step) if step in remote else None
            except CheckpointError as error:
                faults[step] = str(error)
                continue
            if content is None:
                if step in remote:
                    log.info("Passing over the mirror's unfinished upload of step %d.", step)
            elif own and job_of(own) != job_of(content):
                self._report(OTHER_JOB)
                return self._fetch_newest([], faults)
            elif fault := self._replica.download(content):
                faults[step] = fault
            else:
                log.info("Fetched step %d from the mirror %s.", step, self._address)
                return step
        return None

    def _without_mirror(self, error: RemoteError, has_checkpoints: bool) -> int | None:
        step = self._fetch_newest([], {})
        if step is None and has_checkpoints:
            raise CheckpointError(
                f"The mirror {self._address} holds checkpoints, but they cannot be fetched ({error}). "
                "Run the same command again when it is back or, to start afresh, choose another mirror."
            ) from None
        start = "the beginning" if step is None else f"step {step}"
        self._report(
            f"cannot be reached ({error}). Starting from {start} without it; "
            "any later checkpoints there are left alone until this run is past them."
        )
        return step

    def _report(self, fault: str, known: bool = False) -> None:
        """Warn of a fault, unless the user heard of it lately."""
        if not (known or fault == self._fault) or time.monotonic() > self._told + _REMINDER:
            log.warning("The mirror %s %s", self._address, fault)
            self._told = time.monotonic()
        self._fault = fault

    def _request(self, step: int | None) -> None:
        with self._changed:
            if self._closed or step is None:
                return
            self._step = step
            self._asked += 1
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="treadle-mirror", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        failures = refused = 0
        while True:
            with self._changed:
                while not self._closed and self._asked <= max(self._served, refused):
                    self._changed.wait()
                if self._closed or self._step is None:
                    return
                request, step, files, closing = self._asked, self._step, self._files[:], self._closing
                self._reading = (step,)
            failure = None
            try:
                self._upload(step, files)
            except Exception as error:
                failure = error
            with self._changed:
                self._reading = ()
                if self._closed:
                    return
                if failure is None:
                    if self._fault:
                        log.info("The mirror %s has caught up, at step %d.", self._address, step)
                    self._served, self._fault, failures = request, None, 0
                    del self._files[: len(files)]
                elif isinstance(failure, OccupiedError):
                    self._report(str(failure))
                    refused, failures = request, 0
                else:
                    cause = failure if isinstance(failure, RemoteError) else self._address.describe(failure)
                    self._report(f"cannot be written ({cause}). {_RETRYING}", known=failures > 0)
                    self._fault = f"cannot be written ({cause}). Run the same command again to copy the rest."
                    failures += 1
                if closing and not 0 < failures < _TRIES:
                    self._closed = True
                    self._changed.notify_all()
                elif failures:
                    self._pause(BACKOFF[min(failures, len(BACKOFF)) - 1], closing)

    def _pause(self, seconds: float, closing: bool) -> None:
        """New checkpoints do not cut the back-off short, but the start of `close` does."""
        self._changed.wait_for(lambda: self._closed or self._closing != closing, seconds)

    def _upload(self, step: int, files: list[Path]) -> None:
        def hold(steps: Collection[int]) -> None:
            self._reading = steps

        began = time.monotonic()
        if self._catching_up:
            files = [*self._replica.unsent_results(step), *files]
        if self._replica.upload(step, files, hold):
            self.seconds = time.monotonic() - began
        self._catching_up = False
