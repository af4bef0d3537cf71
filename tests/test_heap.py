import platform
import threading

import psutil
import pytest
import torch

from treadle.heap import large_blocks_kept

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
MB = 1 << 20


def resident():
    return psutil.Process().memory_info().rss


def test_freed_blocks_are_kept_until_the_end():
    with large_blocks_kept(1e10):
        block = torch.ones(300 * MB, dtype=torch.uint8)
        full = resident()
        del block
        assert resident() > full - 100 * MB
    assert resident() < full - 200 * MB


def test_reuse_stops_when_the_process_outgrows_its_room():
    with large_blocks_kept(100 * MB):
        held = torch.ones(400 * MB, dtype=torch.uint8)
        for thread in threading.enumerate():
            if thread.name == "treadle-heap":
                thread.join(60)
        block = torch.ones(300 * MB, dtype=torch.uint8)
        full = resident()
        del block
        assert resident() < full - 200 * MB
    del held
