"""What may leave the machine: settings without their secrets, and the source files that git tracks."""

import os
import re
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.urls import without_credentials

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|webhook|api[_-]?(key|token)"
    r"|(^|[^a-z])(auth|pwd|pass|dsn|headers|connection_string)$",
    re.IGNORECASE,
)
_SECRET_TEXT_NAME = re.compile(r"(token|key|key_?id)$", re.IGNORECASE)
_HARMLESS_NAME = re.compile(r"(pad|[be]os|unk|sep|cls|mask|blank)_token$|(sort|text|label|input|target)_key$")
_SECRET_TEXT = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|(gh[pousr]_|github_pat_|sk-|wandb_v1_)[\w-]{20,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?i:(?<=password=)|(?<=secret=)|(?<=token=)|(?<=api_key=)|(?<=bearer ))[^\s;&]+"
)
# No YAML, JSON or notebooks: those hold settings, data and outputs, and with them secrets.
_SOURCE_SUFFIXES = {".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".sh"}


def without_secrets(value: Any, name: str = "") -> Any:
    """`value` without what its name or its form marks as a secret, at any depth."""
    if _SECRET_NAME.search(name) and value is not None and not isinstance(value, bool):
        return HIDDEN
    if isinstance(value, Mapping):
        return {str(key): without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [without_secrets(item, name) for item in value]
    if value is None or isinstance(value, (int, float)):
        return value
    if _SECRET_TEXT_NAME.search(name) and not _HARMLESS_NAME.search(name):
        return HIDDEN
    return _SECRET_TEXT.sub(HIDDEN, without_credentials(str(value)))


def snapshot(folder: Path, archive: Path) -> Path:
    """Zip the tracked source files of the repository around `folder`, as they are now."""

    def git(where: Path, *arguments: str) -> str:
        done = subprocess.run(["git", *arguments], cwd=where, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise OSError(f"git cannot list {where}; start the run in a repository, or set code: false")
        return os.fsdecode(done.stdout)

    root = Path(git(folder, "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
        for name in sorted(set(git(root, "ls-files", "-z").split("\0"))):
            path = root / name
            # A tracked link may lead to a file that is not tracked.
            if path.suffix in _SOURCE_SUFFIXES and path.is_file() and path.resolve() == path:
                zipped.write(path, name)
    return archive
