import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

from treadle import InputError
from treadle.media.cache import Source, cached

from kit import start, status


def sources(count=900):
    for index in range(count):
        Path(f"{index}.bin").write_bytes(bytes([index % 256]) * (index % 7))
    return [Source([Path(f"{index}.bin")], f"line {index}") for index in range(count)]


def decode(source):
    with Path("decoded").open("a") as log:
        print(source.files[0], file=log)
    values = np.frombuffer(source.files[0].read_bytes(), np.uint8)
    return values[:2], values[2:]


def decoded():
    lines = Path("decoded").read_text().split()
    Path("decoded").write_text("")
    return lines


def assert_right(arrays, listed):
    assert [array.tobytes() for array in map(arrays.__getitem__, range(len(arrays)))] == [
        source.files[0].read_bytes() for source in listed
    ]


def test_files_are_decoded_once_and_again_when_they_change():
    first = cached("bytes", listed := sources(), decode)
    assert len(decoded()) == 900
    assert_right(pickle.loads(pickle.dumps(cached("bytes", listed, decode))), listed)
    assert not decoded()

    before = Path("5.bin").stat()
    Path("5.bin").write_bytes(b"other")  # With the same size and, as some tools leave it, the same time.
    os.utime("5.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    second = cached("bytes", listed, decode)
    assert_right(second, listed)
    assert "5.bin" in decoded()
    assert second.fingerprint != first.fingerprint


def test_processes_share_the_work():
    listed = sources()
    assert list(map(status, [start(cached, "bytes", listed, decode) for _ in range(3)])) == [0, 0, 0]
    assert_right(cached("bytes", listed, decode), listed)
    assert len(decoded()) == 900


def test_a_kill_loses_only_the_shards_under_way():
    listed = sources(4000)

    def fatal(source):
        return os.kill(os.getpid(), signal.SIGKILL) if source is listed[-1] else decode(source)

    assert status(start(cached, "bytes", listed, fatal)) == -signal.SIGKILL
    decoded()
    assert_right(cached("bytes", listed, decode), listed)
    assert 0 < len(decoded()) < 4000


def test_all_missing_files_are_counted_before_any_work():
    listed = sources(20)
    for source in listed[3:12]:
        source.files[0].unlink()
    with pytest.raises(InputError, match=r"(?s)line 3: Cannot read 3\.bin.*and 4 more"):
        cached("bytes", listed, decode)
    assert not Path("decoded").exists()
