"""A checkpoint's table of contents. It is written last, and vouches for itself and every other file."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from treadle.errors import CheckpointError, InputError

FORMAT = 1
MANIFEST = "manifest.json"
_FILE_NAME = re.compile(r"\w+(-\d+)?\.safetensors")


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def step_of(name: str) -> int | None:
    """The step of a checkpoint folder's name; None for any other name."""
    match = re.fullmatch(r"step-(\d{8,})", name)
    return int(match[1]) if match else None


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def dump(content: dict[str, Any]) -> bytes:
    content = json.loads(json.dumps({"format": FORMAT, **content}))
    return json.dumps({**content, "checksum": _checksum(content)}).encode()


def parse(text: bytes, where: str | Path) -> dict[str, Any]:
    """Raises `CheckpointError` for damage, and `InputError` for a format from the future."""
    try:
        content = dict(json.loads(text))
        newer = content["format"] > FORMAT
        intact = content.pop("checksum", None) == _checksum(content)
    except (ValueError, TypeError, KeyError):
        raise CheckpointError(f"{MANIFEST} is not a manifest") from None
    if newer:
        raise InputError(
            f"{where} is in checkpoint format {content['format']}, which is newer than the format {FORMAT} "
            "that this Treadle reads. Upgrade Treadle."
        )
    if not intact or not all(map(_FILE_NAME.fullmatch, content["files"])):
        raise CheckpointError(f"{MANIFEST} does not match its checksum")
    return content


def check_file(path: Path, expected: dict[str, Any]) -> None:
    """Raise `CheckpointError` unless the file has the size and hash of its entry in the manifest."""
    if not path.is_file():
        raise CheckpointError(f"{path.name} is missing")
    if path.stat().st_size != expected["bytes"]:
        raise CheckpointError(f"{path.name} has {path.stat().st_size} bytes instead of {expected['bytes']}")
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    if digest.hexdigest() != expected["xxh3"]:
        raise CheckpointError(f"{path.name} does not match its hash")
