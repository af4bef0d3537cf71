"""A tracker's process: it takes the trainer's messages on its input and drives one client."""

import contextlib
import importlib
import json
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from treadle.errors import brief
from treadle.redaction import without_secrets
from treadle.tracking.trackers.client import Client, Row, Start
from treadle.tracking.trackers.snapshot import snapshot

LINGER_SECONDS = 120
"""How long the process may outlive its run's last message."""


def _receive(messages: "queue.SimpleQueue[list[Any]]") -> None:
    """Keeps the pipe empty whatever the client does, and ends a process whose client hangs."""
    with open(0, "rb", closefd=False) as pipe:  # Not sys.stdin, where a client may look for a user.
        for line in pipe:
            if line.endswith(b"\n"):
                messages.put(message := json.loads(line))
                if message[0] == "close":
                    break
    messages.put(["close", False])  # Reached only if the trainer was killed.
    time.sleep(LINGER_SECONDS)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler signals every process; the run still saves.
    if hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)
    messages: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=[messages], daemon=True).start()
    failed: set[str] = set()

    def tell(level: int, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(answers, json.dumps([level, without_secrets(text)]).encode() + b"\n")

    @contextlib.contextmanager
    def trying(action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in failed:
                failed.add(action)
                print(without_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
                tell(logging.WARNING, f"cannot {action} ({brief(error)}). metrics.jsonl has every value.")

    kind, given = messages.get()
    if kind != "start":
        return
    options, folder = given["spec"], Path(given["folder"])
    name, code = options.pop("name"), options.pop("code", False)
    start = Start(folder, given["id"], given["settings"], given["step"], options, tell)
    # The process of an earlier start may still be sending; the lock is released when this one ends.
    lock = FileLock(folder / ".lock")
    with contextlib.suppress(OSError, NotImplementedError):
        lock.acquire(timeout=LINGER_SECONDS)
    with trying("start"):
        client: Client = importlib.import_module(f"{__package__}.{name}").Tracker(start)
    if failed:
        return
    if code:
        with trying("send the code"):
            client.send_code(snapshot(Path.cwd(), folder / f"code-{start.step:08}.zip"))
    while kind != "close":
        rows: list[Row] = []
        kind, *content = messages.get()
        while kind == "log":  # A slow server gets all that has gathered in one request.
            rows.append((content[0], {key: value for key, value in content[1].items() if value is not None}))
            if messages.empty():
                break
            kind, *content = messages.get()
        if rows:
            with trying("log"):
                client.log(rows)
        if kind != "log":
            with trying(kind):
                getattr(client, kind)(*content)
