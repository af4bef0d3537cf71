"""Reasons to pause: signals, time limits and observers. A pause falls between two whole steps."""

import collections
import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from treadle.processes import heeded_signals

log = logging.getLogger(__name__)

TIME_LIMIT, JOB_END, OBSERVER = "the time limit", "the end of the SLURM job", "an observer"
_ECHO = 0.05  # A launcher may forward the Ctrl-C that the terminal also delivered.


class Paused(BaseException):
    """Not an `Exception`, so that no handler in a user's dataset swallows it."""


class Stop:
    def __init__(self, began: float, time_limit: float | None) -> None:
        """`began` is on the monotonic clock."""
        self.reason: str | None = None
        self.impatient = False
        """A second Ctrl-C came, so nothing more is to be waited for."""
        self.relay: Callable[[int], None] = lambda number: None
        self.reserve: Callable[[], float] = lambda: 0.0
        """The seconds that saving would take."""
        self.queued_steps = 0
        self.progressed = False
        """No limit applies until something was done, so even too short a lease gets a run to its end."""
        self.deadline, self._deadline_name = began + (time_limit or math.inf), TIME_LIMIT
        self._margin = min(2.0, 0.2 * (time_limit or 0))
        job_left = float(os.environ.get("SLURM_JOB_END_TIME") or 0) - time.time()
        if job_left > 0 and time.monotonic() + job_left < self.deadline:
            self.deadline, self._deadline_name = time.monotonic() + job_left, JOB_END
            self._margin = min(30.0, 0.2 * job_left)
        self._durations: collections.deque[float] = collections.deque(maxlen=64)
        self._warm = False
        self._open = False
        self._interrupted_at: float | None = None

    @property
    def signalled(self) -> bool:
        return self.reason is not None and self.reason.startswith("SIG")

    def request(self, reason: str) -> None:
        if self.reason in (None, OBSERVER, TIME_LIMIT):  # A signal must still end the process.
            self.reason = reason

    def timed(self, seconds: float) -> None:
        """Note how long a step took. The first one, which may compile, counts only until there is another."""
        if len(self._durations) == 1 and not self._warm:
            self._durations.clear()
            self._warm = True
        self._durations.append(seconds)
        self.progressed = True

    @property
    def steps_are_slow(self) -> bool:
        return not self._durations or self._durations[-1] > 2

    def vote(self) -> dict[str, int]:
        """This rank's wish, to be summed with the others'."""
        if self.reason is None and self.progressed and self.deadline < math.inf:
            needed = (1.5 + self.queued_steps) * max(self._durations, default=0) + self.reserve() + self._margin
            if time.monotonic() + needed > self.deadline:
                self.reason = self._deadline_name
        return {f"stop/{self.reason}": 1} if self.reason else {}

    def obey(self, votes: Mapping[str, Any]) -> None:
        """Raise `Paused` if any rank asked for it."""
        if reasons := sorted(name[5:] for name in votes if name.startswith("stop/")):
            self.reason = reasons[0]  # Signals sort first.
            raise Paused

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A signal raises `Paused` inside this block, which must be one whose work can be thrown away."""
        self._open = True
        try:
            if self.signalled:
                raise Paused
            yield
        finally:
            struck, self._open = not self._open, False
            if struck and not self.impatient:  # C code may have swallowed it, or made another error of it.
                raise Paused

    def _handle(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if self._interrupted_at is not None and time.monotonic() - self._interrupted_at > _ECHO:
                self.impatient = True
                raise KeyboardInterrupt
            self._interrupted_at = self._interrupted_at or time.monotonic()
        if self.reason is None:
            self.relay(signal.SIGTERM if number == signal.SIGINT else number)
        self.request(signal.Signals(number).name)
        if self._open:
            self._open = False
            raise Paused

    @contextmanager
    def listening(self) -> Iterator["Stop"]:
        """Only the main thread can take signals."""
        numbers = heeded_signals() if threading.current_thread() is threading.main_thread() else []
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def requeue(self) -> None:
        """Put a SLURM job whose time is up back in the queue. SIGTERM is not a reason: scancel sends it too."""
        if self.reason not in (JOB_END, "SIGUSR1") or "SLURM_JOB_ID" not in os.environ:
            return
        job = os.environ["SLURM_JOB_ID"]
        try:
            subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=20)
        except (OSError, subprocess.SubprocessError) as error:
            cause = getattr(error, "stderr", None) or error
            log.warning("Could not requeue job %s (%s). Submit it again to continue.", job, str(cause).strip())
        else:
            log.info("Requeued job %s.", job)
