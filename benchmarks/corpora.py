"""AN4 and FSDD from TREADLE_DATA, as folders with `train.jsonl` and `test.jsonl`."""

import json
import os
import shutil
import tarfile
from pathlib import Path

from treadle.media.cache import made_once

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def _unpack(archive: str, folder: Path) -> Path:
    path = Path(os.environ["TREADLE_DATA"], archive)
    with tarfile.open(path) as file:
        file.extractall(folder, filter="data")
    return path.parent


def _an4(folder: Path) -> None:
    for manifest in _unpack("an4/wav.tar.gz", folder).glob("*.jsonl"):
        shutil.copy(manifest, folder)


def _fsdd(folder: Path) -> None:
    _unpack("fsdd/recordings.tar.gz", folder)
    for path in sorted(folder.glob("recordings/*.wav")):
        digit, _, take = path.stem.split("_")
        row = {"key": path.stem, "source": f"recordings/{path.name}", "target": DIGITS[int(digit)]}
        with (folder / ("test.jsonl" if int(take) < 5 else "train.jsonl")).open("a") as manifest:
            print(json.dumps(row), file=manifest)


def speech_corpus(name: str) -> Path:
    return made_once(f"benchmarks/{name}", {"an4": _an4, "fsdd": _fsdd}[name])
