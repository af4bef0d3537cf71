"""The only code that may leave the machine: the source files that git tracks."""

import os
import subprocess
import zipfile
from pathlib import Path

# No YAML, JSON or notebooks: those hold settings, data and outputs, and with them secrets.
_SOURCE_SUFFIXES = {".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".sh"}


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
