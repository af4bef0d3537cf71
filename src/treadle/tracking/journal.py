"""Append-only JSON lines that can be wound back to where a checkpoint left them."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.files import writing


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            self._file = path.open("a+b", buffering=0)
        self.size = self._file.seek(0, os.SEEK_END)
        self.rewind(self.size)

    def rewind(self, size: int) -> None:
        """Keep only the whole lines among the first `size` bytes."""
        size = min(size, self.size)
        while size:
            start = self._file.seek(max(0, size - 4096))
            size = start + self._file.read(size - start).rfind(b"\n") + 1
            if size > start:
                break
        if size != self.size:
            self._file.truncate(size)
        self.size = size

    def write(self, row: Mapping[str, Any]) -> None:
        """JSON has no NaN or infinity, so those become null."""
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        line = json.dumps(finite).encode() + b"\n"
        with writing(self.path):
            written = 0
            try:
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                self._file.truncate(self.size)
                raise
        self.size += written

    def close(self) -> None:
        self._file.close()
