"""What produced a run: versions, hardware, the git commit and the plan."""

import json
import platform
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

import treadle
from treadle.files import replacing
from treadle.layout import ENVIRONMENT


def _git() -> dict[str, Any] | None:
    try:
        command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
        lines = subprocess.run(command, capture_output=True, check=True, timeout=2).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": lines[0].split()[-1].decode(), "dirty": any(not line.startswith(b"#") for line in lines)}


def read_environment(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / ENVIRONMENT).read_bytes()))
    except (OSError, ValueError):
        return {}


def write_environment(folder: Path, **details: Any) -> str:
    """Returns the run's id, which stays the same across resumes."""
    libraries = {name: str(sys.modules[name].__version__) for name in ("torch", "numpy")}
    content = {
        "id": read_environment(folder).get("id") or uuid.uuid4().hex,
        "versions": {"treadle": treadle.__version__, "python": platform.python_version(), **libraries},
        "git": _git(),
        "directory": str(Path.cwd()),
        **details,
    }
    with replacing(folder / ENVIRONMENT) as file:
        file.write(json.dumps(content, indent=2).encode())
    return str(content["id"])
