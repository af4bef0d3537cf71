"""The trainer's end of a tracker's process.

A client in the trainer's own process could hang it at exit, hold its GIL, draw from its seeded `random`,
or hold a lock while loader workers fork.
"""

import contextlib
import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

log = logging.getLogger(__name__)

BACKLOG = 100_000
"""The most messages that wait for a process that has stopped reading."""
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from treadle.tracking.trackers.worker import main; main()"
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


class Link:
    """Starts a tracker's process, sends it lines of JSON, and logs what it answers."""

    def __init__(self, name: str, folder: Path, start: dict[str, Any]) -> None:
        self._name, self._log_file = name, folder / "client.log"
        self._messages: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._messages.put(("start", start))
        folder.mkdir(parents=True, exist_ok=True)
        with self._log_file.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                bufsize=0,  # A buffer's lock would be copied, held, into forked loader workers.
                env={**os.environ, **_NO_TELEMETRY, "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the trainer, which then closes its trackers.
            )
        self._listener = threading.Thread(target=self._listen, args=[self.process.stdout], daemon=True)
        self._listener.start()
        threading.Thread(target=self._write, args=[self.process.stdin], daemon=True).start()

    def send(self, *message: Any) -> None:
        if self._messages.qsize() > BACKLOG:
            self.process.kill()
        if self._listener.is_alive() or message[0] == "close":
            self._messages.put(message)

    def wait(self, deadline: float) -> None:
        self._listener.join(max(0, deadline - time.monotonic()))
        if self._listener.is_alive():
            log.warning("%s has not caught up, and goes on in the background for a while.", self._name)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # The listener reports a process that has died.
            kind = None
            while kind != "close":
                kind, *_ = message = self._messages.get()
                data = json.dumps(message, default=float).encode() + b"\n"
                while data:
                    data = data[pipe.write(data) :]

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(ValueError, TypeError):  # Python's start-up may print too.
                    level, text = json.loads(line)
                    log.log(level, "%s: %s", self._name, text)
        if status := self.process.wait():
            log.warning(
                "%s stopped with status %d; training is not affected. See %s.", self._name, status, self._log_file
            )
