"""Starting further ranks on this machine. The calling process is rank 0, and the others run its command again."""

import atexit
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from treadle.errors import PAUSED, InputError, TreadleError
from treadle.processes import MEETING

PARENT = "TREADLE_PARENT"
_GRACE = 5


def leave_note(error: BaseException) -> None:
    """In a rank that was started here, record its error for rank 0 to report."""
    text = str(error) if isinstance(error, TreadleError) else "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError):
        Path(os.environ[MEETING], f"error-{os.environ['RANK']}").write_text(text, encoding="utf-8")


class Launcher:
    def __init__(self, size: int) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

        if not hasattr(sys.modules["__main__"], "__file__") and sys.argv[:1] != ["-c"]:
            raise InputError(
                f"devices={size} runs the script again for each further rank, and a notebook or prompt has no "
                "script. Put the code in a file and run `python train.py`, or use devices=1."
            )
        self.meeting = Path(tempfile.mkdtemp(prefix="treadle-"))
        self.should_restart: Callable[[], bool] = lambda: False
        """Asked when a rank fails. If it agrees, the whole command starts again."""
        self.watching = False
        self._patience: float | None = None
        self._closing = threading.Lock()
        shared = {MEETING: str(self.meeting), PARENT: str(os.getpid()), "WORLD_SIZE": str(size)}
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        context = start_processes(
            "treadle",
            sys.executable,
            args={index: tuple(sys.orig_argv[1:]) for index in range(size - 1)},
            envs={i: shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(i + 1)) for i in range(size - 1)},
            logs_specs=DefaultLogsSpecs(str(self.meeting)),
        )
        for number, handler in handlers.items():  # It installs handlers that raise at any line.
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
        self._ranks = {i + 1: h.proc for i, h in context.subprocess_handlers.items()}  # type: ignore[attr-defined]
        atexit.register(self._at_exit, os.getpid())
        threading.Thread(target=self._watch, name="treadle-launcher", daemon=True).start()

    def relay(self, number: int) -> None:
        for process in self._ranks.values():
            process.send_signal(number)

    def failure(self, wait: float = 0) -> str | None:
        """What went wrong first in another rank, if anything did."""
        deadline = time.monotonic() + wait
        while True:
            notes = {int(note.name[6:]): note for note in self.meeting.glob("error-*")}
            for rank, process in self._ranks.items():
                if (code := process.poll()) not in (None, PAUSED) and rank not in notes:
                    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                    return f"Rank {rank} {how}. Run the same command again to continue from the last checkpoint."
            if notes:
                rank = min(notes, key=lambda rank: notes[rank].stat().st_mtime_ns)
                return f"Rank {rank} failed: {notes[rank].read_text(encoding='utf-8')}"
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.05)

    def begin(self) -> None:
        for note in self.meeting.glob("error-*"):
            note.unlink()
        self.watching, self._patience = True, None

    def expect_exit(self) -> None:
        """The ranks are ending early. Any that is still there soon after this process ends is killed."""
        self._patience = _GRACE

    def close(self) -> None:
        with self._closing:
            for process in self._ranks.values():
                process.kill()
                process.wait()
            shutil.rmtree(self.meeting, ignore_errors=True)
            if self.should_restart():
                sys.stdout.flush()
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    def _watch(self) -> None:
        """End the job if a rank has died and this one is stuck: NCCL and the first meeting never notice."""
        while True:
            time.sleep(0.5)
            if (
                self.watching
                and any(p.poll() is not None for p in self._ranks.values())
                and (failure := self.failure())
            ):
                time.sleep(_GRACE)
                if self.watching:
                    print(failure, file=sys.stderr, flush=True)
                    self.close()
                    os._exit(1)

    def _at_exit(self, pid: int) -> None:
        if os.getpid() != pid:
            return
        crashed = hasattr(sys, "last_value")
        deadline = time.monotonic() + (self._patience or (_GRACE if crashed else 600))
        while time.monotonic() < deadline and any(process.poll() is None for process in self._ranks.values()):
            time.sleep(0.02)
        self.should_restart = lambda: False
        self.close()
