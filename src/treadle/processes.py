"""What loader workers, ranks and the plan need to know of the operating system."""

import contextlib
import multiprocessing
import os
import signal
import stat
import sys
import threading
import time
from pathlib import Path

MEETING = "TREADLE_MEETING"
"""In the environment of a rank that Treadle started: the folder in which the ranks meet."""
STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, n)]


def heeded_signals() -> list[signal.Signals]:
    """The stop signals to install handlers for. Under nohup, SIGHUP stays ignored."""
    return [n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_daemon() -> bool:
    """Whether this process may have no children."""
    return multiprocessing.current_process().daemon


def die_with(parent: int) -> None:
    """End this process soon after its parent, however that ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="treadle-orphan", daemon=True).start()


def own_file_offsets() -> None:
    """After a fork, open the inherited files again, so that this process's seeks move no other's reads."""
    if sys.platform != "linux":
        return
    import fcntl

    for link in list(Path("/proc/self/fd").glob("*")):
        with contextlib.suppress(OSError):
            descriptor = int(link.name)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if (
                descriptor > 2
                and stat.S_ISREG(os.fstat(descriptor).st_mode)
                and not flags & (os.O_WRONLY | os.O_APPEND)
            ):
                fresh = os.open(link, flags & os.O_ACCMODE)
                os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(fresh, descriptor, inheritable=False)
                os.close(fresh)
