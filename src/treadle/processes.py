"""What loader workers, ranks and the plan need to know of the operating system."""

import multiprocessing
import os
import signal
import threading
import time

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, n)]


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
