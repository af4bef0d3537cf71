"""How glibc's allocator treats the large blocks that tensors take. With another C library, nothing changes."""

import contextlib
import ctypes
import platform
import threading
from collections.abc import Iterator

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BLOCK = 1 << 25
"""From this size, glibc always takes fresh pages for a block, and gives them back when it is freed."""
_USUAL = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: _LARGE_BLOCK, _M_TRIM_THRESHOLD: 2 * _LARGE_BLOCK}
"""The limits that glibc reaches by itself in a process that uses large tensors."""


def _own_bytes() -> int:
    usage = psutil.Process().memory_info()
    return usage.rss - usage.shared


@contextlib.contextmanager
def large_blocks_kept(room: float) -> Iterator[None]:
    """Reuse freed blocks of any size, which spares a page fault for every 4 KiB of each new one.

    Small blocks that outlive a pass can split the free ones until none fits, so the heap could grow without end.
    Reuse therefore stops once the process has grown by `room` bytes.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, over, limit = ctypes.CDLL(None), threading.Event(), _own_bytes() + room

    def watch() -> None:
        while not over.wait(0.1) and _own_bytes() < limit:
            pass
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)

    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    watcher = threading.Thread(target=watch, name="treadle-heap", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def return_large_blocks() -> None:
    """Make glibc hand each freed block of over 1 MiB back at once, for the rest of this process's life."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
